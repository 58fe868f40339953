"""Running one process under xmp.spawn, which otherwise starts one for each chip."""

from __future__ import annotations

from ...diagnosis.facts import Pattern
from ...source.calls import method
from ...source.process_count import with_count
from ...source.settings import setting_value
from ..examples import Examples
from ..rule import Fix, Rank, Rule, Safety, only
from ..run_facts import RunFacts
from .rank_sizes import RankSizes, saved_by_fewer
from .share_before_fork import SPMD

_XMP = "import torch_xla.distributed.xla_multiprocessing as xmp\n"


@Rule(
    "one-process",
    evidence="Each rank of `xmp.spawn` holds a copy",
    patterns=only(Pattern.PER_RANK_COPY, Pattern.OFFLOAD),
    rank=Rank.LATER,
    safety=Safety.TRADE,
    text="Run one process instead of {ranks}, with nprocs=1: on PJRT it can only be 1 or None. "
    f"{SPMD}, but the training loop has to be rewritten for it.",
    condition="a sampler's num_replicas, and any other split of the work, follows",
    cost="It uses one chip of {ranks}, with a smaller global batch. It runs in this process, so restart before "
    "spawning several again.",
    examples=[
        Examples(
            pattern=Pattern.PER_RANK_COPY,
            workers="fork",
            edits={f"{_XMP}xmp.spawn(train)": "xmp.spawn(train, nprocs=1)"},
            recipes={f"{_XMP}part = rows[rank::4]\nxmp.spawn(train)": "nprocs=1"},
        )
    ],
)
def one_process(run: RunFacts) -> Fix | None:
    if not run.xla_spawned or run.ranks < 2:
        return None
    fix = Fix({"ranks": run.ranks}, saves_bytes=saved_by_fewer(run, 1, run.ranks), always_shown=True)
    launches, changes = run.find(r"spawn|torch_xla\.launch"), with_count(run.program, run.ranks, 1)
    if not launches or changes is None:
        return fix
    for call in launches:
        if method(call.node) == "launch":
            changes += call.with_argument("debug_single_process", 3, "True")
        elif not (given := call.argument("nprocs", 2)) or setting_value(run.program, given) != run.ranks:
            changes += call.with_argument("nprocs", 2, "1")
    fix.changes, fix.predicted_peak_bytes = changes, RankSizes(run).with_ranks(1)
    return fix
