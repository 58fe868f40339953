"""Leaving out a count of processes that torch_xla refuses."""

from __future__ import annotations

from ...diagnosis.facts import Cause
from ..examples import Examples
from ..rule import Fix, Rule, Safety
from ..run_facts import RunFacts


@Rule(
    "nprocs-none",
    evidence="torch_xla refuses `nprocs`",
    causes=[Cause.EXCEPTION],
    safety=Safety.TRADE,
    text="Leave nprocs at None for all chips, or 1 for one. TPU_NUM_DEVICES, which the error suggests, is not read.",
    cost="The number of ranks is not the one that you asked for.",
    examples=[
        Examples(
            cause=Cause.EXCEPTION,
            pattern=None,
            message="ValueError: Unsupported nprocs (8).",
            edits={"xmp.spawn(train, nprocs=8)": "nprocs=None"},
        )
    ],
)
def nprocs_none(run: RunFacts) -> Fix | None:
    if not run.printed("Unsupported nprocs"):
        return None
    call = run.only_call("spawn")
    return Fix(changes=call.with_argument("nprocs", 2, "None") if call else [])
