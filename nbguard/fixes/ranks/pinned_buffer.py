"""The size of the buffer that libtpu pins in host RAM, where it takes too much or has too little room."""

from __future__ import annotations

from ...diagnosis.causes.host_oom import PinnedBufferFull
from ...diagnosis.facts import Outcome, Pattern
from ...diagnosis.patterns.pinned_buffer import PinnedBuffer
from ...diagnosis.pinned import uses_tpu
from ...source.environment import sets_variable, value_given_to
from ...timeline.tpu import PINNED_BYTES
from ...trace.records import Limit
from ...units import GIB, MIB
from ..examples import Examples
from ..rule import ANY_PATTERN, Fix, Rank, Rule, Safety, only
from ..run_facts import RunFacts

VARIABLE = "TPU_PREMAPPED_BUFFER_SIZE"
SMALL_BYTES = 256 * MIB  # a batch, or one large weight, should still fit
_FULL = (
    "RuntimeError: Allocating buffer from premmaped region failed with: RESOURCE_EXHAUSTED: "
    "Attempting to allocate 5.00G. That was not possible. There are 3.50G free."
)
_BUFFERS = PinnedBuffer(Pattern.PINNED_BUFFER, 3 * GIB, count=4, fills_limit=True)


def _is_limit_an_option(run: RunFacts) -> bool:
    return bool(run.timeline and run.timeline.limit and run.timeline.limit.source == "option")


@Rule(
    "pinned-buffer",
    evidence="libtpu's pinned buffers fill the memory, or one of them is full",
    patterns=ANY_PATTERN,
    safety=Safety.SETTING,
    text=f"Have libtpu pin {{size_bytes}} in each process, with {VARIABLE}.",
    cost="{cost} It is read as the TPU starts: restart a kernel that has used it.",
    example=f'import os\nos.environ["{VARIABLE}"] = "{{size}}"',
    examples=[
        Examples(
            pattern=Pattern.PINNED_BUFFER,
            finding=_BUFFERS,
            tpu="v4",
            edits={"train()": f'["{VARIABLE}"] = "', f'os.environ["{VARIABLE}"] = "1"\ntrain()': '] = "2'},
            recipes={f"%env {VARIABLE}=1\ntrain()": VARIABLE},
        ),
        Examples(is_log=True, edits={_FULL: VARIABLE}),
    ],
)
def pinned_buffer(run: RunFacts) -> Fix | None:
    if full := run.diagnosis.evidence_of(PinnedBufferFull):
        return _larger(run, full)
    finding = run.finding
    if not (isinstance(finding, PinnedBuffer) and run.tpu and run.limit_bytes):
        return None
    old_bytes = run.tpu.pinned_bytes
    # Half of the room is left for the work that the run did not reach.
    room_bytes = min(old_bytes // 2, (run.limit_bytes - run.rest_bytes) // (2 * finding.count))
    size_bytes = 1 << (max(room_bytes, min(SMALL_BYTES, old_bytes // 4), 4096).bit_length() - 1)
    fix = _with_size(run, size_bytes, "Large transfers may be slower, or fail with RESOURCE_EXHAUSTED.")
    if _is_limit_an_option(run):  # the machine has the room, so this is the second choice
        return Fix(fix.facts)
    fix.saves_bytes = finding.bytes * (old_bytes - size_bytes) // old_bytes or None
    if run.diagnosis.outcome is Outcome.COMPLETED:  # a death cuts short whatever else was growing
        fix.predicted_peak_bytes = run.predict(run.rest_bytes + finding.count * size_bytes, counts_pinned=True)
    return fix


def _larger(run: RunFacts, full: PinnedBufferFull) -> Fix | None:
    old_bytes, timeline = run.tpu.pinned_bytes if run.tpu else PINNED_BYTES, run.timeline
    size_bytes = 1 << (max(2 * old_bytes, old_bytes + (full.asked_bytes or 0), 4096) - 1).bit_length()
    count = sum(uses_tpu(timeline, process, timeline.now_s) for process in timeline.processes) if timeline else 1
    needed_bytes = run.peak_bytes + max(1, count) * (size_bytes - old_bytes)
    if run.limit_bytes and needed_bytes > 0.9 * run.limit_bytes:
        return None
    return _with_size(run, size_bytes, "Each process pins that much host RAM, and takes longer to start.")


def _with_size(run: RunFacts, size_bytes: int, cost: str) -> Fix:
    """Where the user's code sets the variable, a cell that ran first would be overruled."""
    facts = {"size_bytes": size_bytes, "size": str(size_bytes), "cost": cost}
    if value := value_given_to(run.program, VARIABLE):
        return Fix(facts, value.swap(f'"{size_bytes}"'))
    return Fix(facts, run_first=not sets_variable(run.program, VARIABLE))


def _limit_counts_buffers(run: RunFacts) -> Fix | None:
    if not (isinstance(run.finding, PinnedBuffer) and run.tpu and _is_limit_an_option(run)):
        return None
    return Fix({"needed_bytes": run.finding.count * run.tpu.pinned_bytes + run.rest_bytes})


RULES = [
    Rule(
        "raise-limit",
        evidence="libtpu's pinned buffers fill a `--limit`",
        find=_limit_counts_buffers,
        patterns=only(Pattern.PINNED_BUFFER),
        rank=Rank.FIRST,
        text="Raise --limit above {needed_bytes}, with room for the work itself, or leave it out: it counts what "
        "libtpu pins too.",
        examples=[
            Examples(
                pattern=Pattern.PINNED_BUFFER,
                finding=_BUFFERS,
                tpu="v4",
                records=[Limit(bytes=4 * GIB, source="option")],
                recipes={"train()": "Raise --limit"},
            )
        ],
    ),
    Rule(
        "smaller-transfers",
        evidence="libtpu's pinned buffer is full",
        find=lambda run: Fix() if run.diagnosis.evidence_of(PinnedBufferFull) else None,
        patterns=ANY_PATTERN,
        rank=Rank.LATER,
        text="Move less between the host and the TPU at once: send or fetch a large array in slices, and prefetch "
        "fewer batches.",
        examples=[Examples(is_log=True, recipes={_FULL: "in slices"})],
    ),
]
