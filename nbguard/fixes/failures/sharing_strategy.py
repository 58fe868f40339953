"""Having torch send tensors between processes by file name."""

from __future__ import annotations

from ...diagnosis.facts import Cause
from ...trace.records import Birth, Identity
from ..examples import Examples
from ..rule import Fix, Rank, Rule, Safety
from ..run_facts import RunFacts
from .resources import may_have_loaders


@Rule(
    "sharing-strategy",
    evidence="Descriptors ran out beside DataLoader workers",
    causes=[Cause.TOO_MANY_FILES],
    rank=Rank.FIRST,
    safety=Safety.SETTING,
    text="Share tensors by file name: by default each one that a worker sends holds a descriptor while it lives.",
    cost="A killed run can leave files in /dev/shm.",
    example='import torch.multiprocessing\ntorch.multiprocessing.set_sharing_strategy("file_system")',
    examples=[
        Examples(
            cause=Cause.TOO_MANY_FILES,
            pattern=None,
            records=[Birth(pid=2, ppid=1), Identity(pid=2, role="loader")],
            edits={"DataLoader(rows, num_workers=2)": '("file_system")'},
        )
    ],
)
def sharing_strategy(run: RunFacts) -> Fix | None:
    return Fix(run_first=True) if may_have_loaders(run) and not run.program.has("set_sharing_strategy") else None
