"""Collecting reference cycles that the collector has not reached."""

from __future__ import annotations

from ...diagnosis.facts import Pattern
from ...trace.records import Holder
from ...units import GIB, MIB
from ..evidence import active_loops
from ..examples import Examples
from ..rule import Fix, Rank, Rule, Safety
from ..run_facts import RunFacts


@Rule(
    "collect-garbage",
    evidence="What earlier passes made sits in reference cycles",
    rank=Rank.FIRST,
    safety=Safety.FREES,
    text="Call gc.collect() in the loop: what earlier passes made sits in reference cycles.",
    cost="A full collection takes a moment, so in a loop of small steps call it only now and then.",
    examples=[
        Examples(
            pattern=Pattern.LEAK,
            holder=Holder("garbage", 3 * GIB, kind="garbage"),
            edits={"for n in range(9):\n    Trial()": "import gc\nfor n in range(9):\n    gc.collect()\n    Trial()"},
            recipes={"for gc in range(9):\n    Trial()": "gc.collect()"},
            silent=["import gc\nfor n in range(9):\n    gc.collect()\n    Trial()"],
        )
    ],
)
def collect_garbage(run: RunFacts) -> Fix | None:
    loops = active_loops(run)
    if not run.diagnosis.why.is_garbage or (loops and run.program.calls(r"gc\.collect", loops[0])):
        return None
    fix = Fix(saves_bytes=run.finding.bytes)  # a census finds only a part of the garbage
    if loops and (run.finding.each_bytes or MIB) >= MIB:
        fix.changes = run.program.importing("gc", loops[0]) + loops[0].at_top("gc.collect()")
    return fix
