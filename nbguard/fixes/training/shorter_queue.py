"""Keeping fewer finished batches waiting."""

from __future__ import annotations

from ...diagnosis.facts import Cause, Pattern
from ...source.settings import whole_number, with_setting
from ..evidence import feeding, is_inside_call
from ..examples import Examples
from ..rule import Fix, Rank, Rule, Safety
from ..run_facts import RunFacts
from .loaders import loaders_of

SMALL_BUFFER = 8  # of tf.data; one with so few elements is not worth changing
_QUEUED = {"loader.workers": 4, "loader.prefetch": 8}
_READ = "\nfor batch in loader:  # here\n    step(batch)"


@Rule(
    "shorter-queue",
    evidence="Prefetched batches wait in a DataLoader or a tf.data pipeline",
    causes=[Cause.HOST_OOM, Cause.SHM_FULL],
    rank=Rank.FIRST,
    safety=Safety.SETTING,
    text="Set {argument}=1: up to {batches:#batch} wait in memory{why}.",
    cost="A slow batch is less well hidden.",
    examples=[
        Examples(
            pattern=Pattern.QUEUED_BATCHES,
            settings=_QUEUED,
            edits={
                f"loader = DataLoader(rows, num_workers=4, prefetch_factor=8){_READ}": "prefetch_factor=1)",
                f"DEPTH = 8\nloader = DataLoader(rows, num_workers=4, prefetch_factor=DEPTH){_READ}": "DEPTH = 1",
                "args = TrainingArguments('out', dataloader_num_workers=4)\ntrain()": "dataloader_prefetch_factor=1",
            },
            recipes={f"loader = make_loader(){_READ}": "32 batches"},
        ),
        Examples(edits={f"import tensorflow as tf\nloader = files.map(decode).prefetch(500){_READ}": "prefetch(1)"}),
    ],
)
def shorter_queue(run: RunFacts) -> Fix | None:
    is_full = run.diagnosis.cause is Cause.SHM_FULL and run.number("loader.workers")
    if not (is_full or run.finding.pattern is Pattern.QUEUED_BATCHES):
        return _in_tf_data(run)
    calls, prefix, workers, depth = loaders_of(run)
    if depth < 2:
        return None
    name = f"{prefix}prefetch_factor"
    fix = Fix({"argument": name, "batches": max(1, workers) * depth, "why": ", num_workers times that setting"})
    fix.saves_bytes = run.finding.bytes * (depth - 1) // depth or None
    if not (prefix and run.older("transformers", 4, 38)):
        fix.changes = [change for call in calls for change in with_setting(run.program, call, name, 1)]
    return fix


def _in_tf_data(run: RunFacts) -> Fix | None:
    for call in feeding(run, "prefetch") if run.uses("tensorflow") and is_inside_call(run) else ():
        size = whole_number(run.program, call.argument("buffer_size", 0)) or 0
        if size > SMALL_BUFFER:
            facts = {"argument": "prefetch()'s buffer_size", "batches": size, "why": ""}
            return Fix(facts, with_setting(run.program, call, "buffer_size", 1, 0))
    return None
