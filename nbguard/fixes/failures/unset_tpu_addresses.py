"""Removing the one worker address that Kaggle's image sets."""

from __future__ import annotations

from ...diagnosis.causes.tpu_start import WorkerAddresses
from ...diagnosis.facts import Cause
from ...source.environment import sets_variable, unsets_variable
from ..examples import Examples
from ..rule import Fix, Rule, Safety
from ..run_facts import RunFacts

VARIABLE = "TPU_PROCESS_ADDRESSES"
TOO_FEW = (
    "RuntimeError: TPU initialization failed: Invalid --2a886c8_slice_builder_worker_addresses specified. "
    "Expected 8 worker addresses, got {}."
)


@Rule(
    "unset-tpu-addresses",
    evidence="The TPU expects an address for each rank, and gets one",
    causes=[Cause.EXCEPTION],
    safety=Safety.SETTING,
    text=f"Remove {VARIABLE} before the ranks start. Kaggle sets it to `local`, for one process, and torch_xla lists "
    "its own ranks only where it is not set.",
    example=f'import os\nos.environ.pop("{VARIABLE}", None)\nos.environ.pop("CLOUD_TPU_TASK_ID", None)',
    examples=[Examples(is_log=True, edits={TOO_FEW.format(1): f'pop("{VARIABLE}"'}, silent=[TOO_FEW.format(4)])],
)
def unset_tpu_addresses(run: RunFacts) -> Fix | None:
    if not removing_it_would_help(run):
        return None
    return Fix(run_first=not sets_variable(run.program, VARIABLE))  # or their own line would set it again


def removing_it_would_help(run: RunFacts) -> bool:
    addresses = run.diagnosis.evidence_of(WorkerAddresses)
    is_jaxs = run.printed("Unable to initialize backend|Jax|jaxlib") and not run.xla_spawned
    return bool(addresses and addresses.given == 1) and not (is_jaxs or unsets_variable(run.program, VARIABLE))
