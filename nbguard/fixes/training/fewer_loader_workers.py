"""Loading batches with fewer DataLoader workers, or with none."""

from __future__ import annotations

from ...diagnosis.facts import Cause, Pattern
from ...source.settings import with_setting
from ..examples import Examples
from ..rule import Fix, Rule, Safety
from ..run_facts import RunFacts
from .loaders import loaders_hold_it, loaders_of

FEW_WORKERS = 2
_NEED_WORKERS = ("prefetch_factor", "persistent_workers", "timeout", "multiprocessing_context")
# With these the count may decide which rows are read, and how often.
_COUNTS_ON_THEM = (
    "IterableDataset",
    "worker_init_fn",
    "get_worker_info",
    "streaming",
    "to_iterable_dataset",
    "__iter__",
)
_READ = "\nfor batch in loader:  # here\n    step(batch)"


@Rule(
    "fewer-loader-workers",
    evidence="DataLoader workers hold the memory, fill /dev/shm, use up descriptors, or hang after a fork",
    causes=[Cause.HOST_OOM, Cause.SHM_FULL, Cause.TOO_MANY_FILES, Cause.HANG],
    safety=Safety.TRADE,
    text="Set {argument}={count}: {why}.",
    condition="the dataset does not count on its workers, as an iterable one may",
    cost="A dataset that draws random numbers draws others, and loading is slower.",
    examples=[
        Examples(
            pattern=Pattern.QUEUED_BATCHES,
            edits={
                f"class Config:\n    workers = 12\nloader = DataLoader(rows, num_workers=Config.workers){_READ}": (
                    "    workers = 2"
                ),
                f"N = 12\nparts = split(N)\nloader = DataLoader(rows, num_workers=N){_READ}": "num_workers=2",
            },
            recipes={f"loader = DataLoader(rows, num_workers=12, worker_init_fn=shard){_READ}": "num_workers=2"},
        ),
        Examples(
            cause=Cause.SHM_FULL,
            pattern=None,
            edits={f"loader = DataLoader(rows, num_workers=4, prefetch_factor=2){_READ}": "(rows, num_workers=0)"},
        ),
    ],
)
def fewer_loader_workers(run: RunFacts) -> Fix | None:
    calls, prefix, workers, _ = loaders_of(run)
    name, saves_bytes, count = f"{prefix}num_workers", None, 0
    if run.diagnosis.cause is Cause.HANG:
        locked = [wait.process.role for wait in run.diagnosis.waits if wait.after_fork]
        is_theirs, why = set(locked) == {"loader"}, "a forked worker inherits locks that nothing is left to release"
    elif run.diagnosis.cause in (Cause.SHM_FULL, Cause.TOO_MANY_FILES):
        is_theirs = bool(calls) or run.timeline is None or any(each.role == "loader" for each in run.processes)
        why = "the training process then makes its own batches, and none is sent between processes"
    else:
        is_theirs, why = loaders_hold_it(run), "each worker holds the batches that it has made, and its own copies"
        workers = workers or len(run.involved)
        is_shared = run.finding.pattern is Pattern.COPY_ON_WRITE
        count = FEW_WORKERS if workers > FEW_WORKERS and not is_shared else 0
        saves_bytes = run.finding.bytes * (workers - count) // workers if workers else None
    if not is_theirs:
        return None
    fix = Fix({"argument": name, "count": count, "why": why}, saves_bytes=saves_bytes)
    for call in () if run.program.has(*_COUNTS_ON_THEM) else calls:
        refused = [prefix + option for option in _NEED_WORKERS if count == 0 and call.argument(prefix + option)]
        if refused:
            fix.changes += call.with_keywords(**{name: "0", **dict.fromkeys(refused)})
        else:
            fix.changes += with_setting(run.program, call, name, count)
    return fix
