"""Recipes for a full /dev/shm, a full disk, and too many open files."""

from __future__ import annotations

from ...diagnosis.facts import Cause
from ...trace.records import Limit, Sample
from ...units import GIB, MIB, format_size
from ..examples import Examples
from ..rule import Fix, Rank, Rule
from ..run_facts import RunFacts


def _shm_bytes(run: RunFacts) -> int | None:
    return run.timeline.limit.shm_bytes if run.timeline and run.timeline.limit else None


def _shm_was_full_before(run: RunFacts) -> Fix | None:
    size_bytes, first = _shm_bytes(run), run.timeline.first if run.timeline else None
    if not (size_bytes and first and first.shm_bytes > size_bytes / 2):
        return None
    return Fix({"held_bytes": first.shm_bytes, "command": run.in_shell("ls -lhS /dev/shm")})


def _shm_is_small(run: RunFacts) -> Fix:
    size_bytes = _shm_bytes(run)
    return Fix({"size": f" from {format_size(size_bytes)}" if size_bytes else ""})


def _keeps_every_checkpoint(run: RunFacts) -> Fix | None:
    is_saving = run.uses("transformers") and run.program.has("TrainingArguments", "Seq2SeqTrainingArguments")
    return Fix() if is_saving and not run.program.has("save_total_limit") else None


def may_have_loaders(run: RunFacts) -> bool:
    return run.timeline is None or any(process.role == "loader" for process in run.processes)


def _given(cause: Cause, code: str, words: str) -> list[Examples]:
    return [Examples(cause=cause, pattern=None, recipes={code: words})]


RULES = [
    Rule(
        "shm-leftovers",
        evidence="/dev/shm was half full before the run",
        find=_shm_was_full_before,
        causes=[Cause.SHM_FULL],
        rank=Rank.FIRST,
        text="/dev/shm held {held_bytes} before the run. Remove what dead runs left.",
        condition="nothing is using those files",
        example="{command}",
        examples=[
            Examples(
                cause=Cause.SHM_FULL,
                pattern=None,
                records=[Limit(bytes=4 * GIB, shm_bytes=64 * MIB), Sample(used=MIB, shm=60 * MIB)],
                recipes={"train()": "held 60 MiB"},
            )
        ],
    ),
    Rule(
        "share-a-file",
        evidence="The code itself fills /dev/shm",
        find=lambda run: Fix() if run.find(r"SharedMemory|share_memory_?") else None,
        causes=[Cause.SHM_FULL],
        text="Share the data through a mapped file on disk instead, with np.memmap.",
        examples=_given(Cause.SHM_FULL, "rows.share_memory_()", "np.memmap"),
    ),
    Rule(
        "larger-shm",
        evidence="/dev/shm is full",
        find=_shm_is_small,
        causes=[Cause.SHM_FULL],
        rank=Rank.LOOK,
        text="Enlarge /dev/shm{size}, if you start the container yourself.",
        cost="What is put there counts as host RAM.",
        example="docker run --shm-size=8g ...",
        examples=_given(Cause.SHM_FULL, "train()", "--shm-size"),
    ),
    Rule(
        "fewer-checkpoints",
        evidence="The disk is full, and Trainer keeps every checkpoint",
        find=_keeps_every_checkpoint,
        causes=[Cause.DISK_FULL],
        changes_results=True,
        text="Keep only the latest checkpoint, with save_total_limit=1 in TrainingArguments.",
        condition="you need none of the earlier checkpoints in its folder",
        cost="Older ones are deleted.",
        examples=_given(Cause.DISK_FULL, "import transformers\nTrainingArguments('out')", "save_total_limit=1"),
    ),
    Rule(
        "find-large-files",
        evidence="The disk is full",
        find=lambda run: Fix({"command": run.in_shell("df -h . /tmp; du -xh -d 2 . ~/.cache /tmp | sort -h | tail")}),
        causes=[Cause.DISK_FULL],
        rank=Rank.LOOK,
        text="Find what fills the disk; download caches and checkpoints often do.",
        example="{command}",
        examples=_given(Cause.DISK_FULL, "save()", "!df -h"),
    ),
    Rule(
        "close-files",
        evidence="Descriptors ran out without DataLoader workers",
        find=lambda run: None if may_have_loaders(run) else Fix(),
        causes=[Cause.TOO_MANY_FILES],
        rank=Rank.FIRST,
        text="Close each file when done with it, as `with open(...)` does.",
        examples=_given(Cause.TOO_MANY_FILES, "files.append(open(path))", "with open"),
    ),
]
