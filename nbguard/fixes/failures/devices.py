"""Recipes for a device that would not start, or that was started before the workers were forked."""

from __future__ import annotations

from ...diagnosis.causes.tpu_start import TpuBusy, WorkerAddresses
from ...diagnosis.facts import Cause
from ...timeline.process import Process
from ..evidence import shown
from ..examples import Examples
from ..rule import Fix, Rank, Rule
from ..run_facts import RunFacts
from .unset_tpu_addresses import TOO_FEW, removing_it_would_help

_STARTS_XLA = r"xla_device|torch_xla\.device|world_size|get_xla_supported_devices|global_runtime_device_count"
_STARTS_OTHERS = (
    r"jax\.(?:local_)?device(?:s|_count)|jax\.default_backend|list_devices|initialize_tpu_system|TPUStrategy"
)
_LIST_USERS = "ls -l /proc/[0-9]*/fd/* 2>/dev/null | grep -E '/dev/(vfio/[0-9]|accel)'"
_BUSY = "RuntimeError: TPU initialization failed: open(/dev/vfio/0): Device or resource busy"


def _first_touch(run: RunFacts, calls: str) -> str:
    """Names the first call that starts the device outside any function."""
    first = min((call for call in run.find(calls) if call.function is None), key=run.program.position, default=None)
    return f" {shown(first)} takes it, in {first.script.label}, line {first.node.lineno}." if first else ""


def forks_on_xla(run: RunFacts) -> bool:
    is_named = run.printed(r"XLA|xmp|Runtime is already|ComputationClient|replicate") or run.on_tpu
    return is_named or (run.on_xla and not run.printed("CUDA"))


def _tpu_is_taken(run: RunFacts) -> Fix | None:
    if (busy := run.diagnosis.evidence_of(TpuBusy)) is None:
        return None
    own = [each for each in busy.holders if isinstance(each, Process) and not _is_left_over(each)]
    others = ", ".join(str(each.pid) for each in busy.holders if each not in own)
    if any(each.is_root for each in own):
        owner = "the kernel, after a restart" if run.in_notebook else "the script"
        how = f"Use it only in {owner}, or only in the processes that it starts."
        how += _first_touch(run, f"{_STARTS_XLA}|{_STARTS_OTHERS}")
    elif own:
        how = "Let only one of the run's processes start it, or give each its own chip with TPU_VISIBLE_CHIPS."
    elif others:
        how = f"Stop what has it (PID {others}), if its unsaved work can be lost. If that is this kernel, restart it."
    else:
        how = "End the one that has it. That is often the notebook's own kernel, after one call such as jax.devices()."
    return Fix({"how": how, "command": run.in_shell(_LIST_USERS) if run.timeline else _LIST_USERS})


def _is_left_over(process: Process) -> bool:
    return not process.is_root and process.birth is not None and process.birth.before


def _addresses_do_not_match(run: RunFacts) -> Fix | None:
    addresses = run.diagnosis.evidence_of(WorkerAddresses)
    return Fix({"count": addresses.expected}) if addresses and not removing_it_would_help(run) else None


RULES = [
    Rule(
        "device-in-worker",
        evidence="The device was started before the fork",
        find=lambda run: Fix({"where": _first_touch(run, _STARTS_XLA if forks_on_xla(run) else r"cuda|cuda\.\w+")}),
        causes=[Cause.INIT_BEFORE_FORK],
        rank=Rank.FIRST,
        text="Restart the kernel, and touch the device only inside the function that the workers run.{where}",
        examples=[
            Examples(
                cause=Cause.INIT_BEFORE_FORK,
                pattern=None,
                recipes={
                    "torch.cuda.is_available()\nlaunch()": "torch.cuda.is_available() takes it, in cell 2, line 1"
                },
            )
        ],
    ),
    Rule(
        "free-the-tpu",
        evidence="Another process has the TPU",
        find=_tpu_is_taken,
        causes=[Cause.EXCEPTION],
        text="A TPU chip serves one process at a time. {how}",
        cost="A restart loses all variables.",
        example="{command}",
        examples=[Examples(is_log=True, recipes={_BUSY: "End the one that has it"})],
    ),
    Rule(
        "match-tpu-addresses",
        evidence="The TPU gets another number of addresses than it expects",
        find=_addresses_do_not_match,
        causes=[Cause.EXCEPTION],
        text="Make TPU_PROCESS_ADDRESSES list {count} addresses, one for each process in TPU_PROCESS_BOUNDS, or remove "
        "both before the TPU starts. Across hosts, TPU_WORKER_HOSTNAMES must name them all.",
        examples=[Examples(is_log=True, recipes={TOO_FEW.format(4): "list 8 addresses"})],
    ),
]
