"""The usual guesses that the evidence rules out."""

from __future__ import annotations

from collections.abc import Iterator

from ..diagnosis.causes.host_oom import PinnedBufferFull
from ..diagnosis.facts import Cause, Pattern, WhyConfidence
from .run_facts import RunFacts

_BATCH_SIZES = ("batch_size", "per_device_train_batch_size", "per_device_eval_batch_size")


def ruled_out(run: RunFacts, cause: Cause | None) -> Iterator[str]:
    pattern, why = run.diagnosis.pattern, run.diagnosis.why
    if cause is Cause.DEVICE_OOM:
        yield "More host RAM, or fewer DataLoader workers: it is the accelerator's own memory that is full."
    if cause is Cause.SHM_FULL:
        yield "Restarting the kernel: what dead processes left in /dev/shm stays there."
    if cause is not Cause.HOST_OOM or run.diagnosis.evidence_of(PinnedBufferFull):
        return
    if run.program.has(*_BATCH_SIZES) and _is_not_the_batch(run):
        yield f"A smaller batch size: `{why.leading[0].holder.name}` keeps its items from one batch to the next."
    if pattern is Pattern.EVAL_ACCUMULATION and run.uses_trainer:
        yield "eval_accumulation_steps: it moves predictions into host RAM, so it only saves device memory."
    alive = why.confidence is WhyConfidence.MEASURED and all(each.holder.kind != "garbage" for each in why.keepers)
    if pattern in (Pattern.LEAK, Pattern.HELD_BEFORE_CELL) and alive:
        yield "gc.collect() by itself: it frees nothing that a variable, Out or the last traceback still refers to."
    in_each_rank = pattern is Pattern.PER_RANK_COPY or (pattern is Pattern.PINNED_BUFFER and run.ranks > 1)
    if in_each_rank and run.xla_spawned and not run.older("torch_xla", 2, 1):
        fate = "is ignored" if run.older("torch_xla", 2, 6) else "raises ValueError"
        yield f"nprocs=2 or 4: on this torch_xla anything but 1 or None {fate}. TPU_NUM_DEVICES is not read either."
    if pattern is Pattern.PER_RANK_COPY and run.on_xla and not run.older("torch_xla", 2, 1):
        yield "XLA_USE_BF16=1 for the model on the CPU: it halves only the copy that is sent to the device."
    known = "version.transformers" in run.settings
    if pattern in (Pattern.PER_RANK_COPY, Pattern.LOAD_SPIKE) and known and not run.older("transformers", 4, 51):
        yield "low_cpu_mem_usage=True: transformers ignores it from 4.51."


def _is_not_the_batch(run: RunFacts) -> bool:
    """Whether nearly all of the growth was measured in a variable of the user's that outlasts many batches."""
    for keeper in run.diagnosis.why.leading[:1]:
        outlasts = keeper.growing and keeper.gained_items >= 16 and keeper.holder.kind == "variable"
        first = run.timeline.first if run.timeline else None
        return bool(outlasts and first and keeper.gained_bytes >= 0.7 * (run.peak_bytes - first.used_bytes))
    return False
