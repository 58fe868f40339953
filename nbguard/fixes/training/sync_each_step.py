"""Ending each step of a torch_xla loop that never does."""

from __future__ import annotations

from ...diagnosis.facts import Cause
from ...source.settings import passed
from ...trace.frames import MODEL
from ..examples import Examples
from ..frameworks import device_stack, failed_phase
from ..rule import Fix, Rank, Rule, Safety
from ..run_facts import RunFacts

# Each of these has torch_xla run what it has recorded, once a step.
_ENDS_A_STEP = (
    "mark_step",
    "sync",
    "MpDeviceLoader",
    "ParallelLoader",
    "Trainer",
    "Accelerator",
    "Fabric",
    "eager_mode",
)
_LOOP = "import torch_xla\ndevice = torch_xla.device()\nfor x in loader:\n    model(x).backward()\n"


@Rule(
    "sync-each-step",
    evidence="A torch_xla training loop never ends a step, and fills the device",
    causes=[Cause.DEVICE_OOM],
    rank=Rank.FIRST,
    safety=Safety.FREES,
    text="End each step with a sync. Until one comes, torch_xla records step after step into one graph.",
    example="{sync}",
    examples=[
        Examples(
            cause=Cause.DEVICE_OOM,
            pattern=None,
            edits={f"{_LOOP}    xm.optimizer_step(optimizer)": "optimizer_step(optimizer, barrier=True)"},
            recipes={f"{_LOOP}    optimizer.step()": "torch_xla.sync()"},
            silent=[f"{_LOOP}    torch_xla.sync()"],
        )
    ],
)
def sync_each_step(run: RunFacts) -> Fix | None:
    program = run.program
    if device_stack(run) != "xla" or failed_phase(run) == MODEL or not any(call.loops for call in run.find("backward")):
        return None
    if (
        program.has(*_ENDS_A_STEP)
        or program.calls(r"torch_xla\.(?:step|compile)")
        or True in passed(program, "barrier")
    ):
        return None
    changes = [change for call in run.find("optimizer_step") for change in call.with_argument("barrier", 1, "True")]
    return Fix({"sync": "xm.mark_step()" if run.older("torch_xla", 2, 4) else "torch_xla.sync()"}, changes)
