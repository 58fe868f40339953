"""Having malloc return the freed memory that it keeps."""

from __future__ import annotations

from ...diagnosis.facts import Pattern
from ..examples import Examples
from ..rule import Fix, Rule, Safety, only
from ..run_facts import RunFacts

_TRIM = 'ctypes.CDLL("libc.so.6").malloc_trim(0)'  # glibc itself measured the holes, so the library is there


@Rule(
    "trim-heap",
    evidence="malloc keeps memory that was freed",
    patterns=only(Pattern.FREED_HEAP),
    safety=Safety.FREES,
    text="Have malloc return the memory that is freed but kept: call glibc's malloc_trim(0) once it is freed, in the "
    "process that freed it.",
    cost="Each call takes a moment.",
    example=f"import ctypes\n{_TRIM}",
    examples=[
        Examples(pattern=Pattern.FREED_HEAP, edits={"read()  # here\nfit()  # running": f"{_TRIM}\nfit()"}),
        Examples(
            pattern=Pattern.FREED_HEAP,
            workers="fork",
            recipes={"def work():\n    read()  # here\nlaunch(work)  # running": _TRIM},
        ),
    ],
)
def trim_heap(run: RunFacts) -> Fix | None:
    if run.program.has("malloc_trim"):
        return None
    fix, last = Fix(saves_bytes=run.finding.bytes), run.last_statement
    in_workers = any(process.role == "worker" and not process.is_root for process in run.involved)
    if in_workers:  # a call in their parent would free nothing
        loops = run.active[0].loops if run.active and run.active[0].function else []
    else:
        loops = [loop for each in run.active for loop in each.loops if last and last.holds(run.active[-1])]
    if loops:  # the one that makes the holes
        fix.changes = run.program.importing("ctypes", loops[-1]) + loops[-1].at_top(_TRIM)
    elif last and not in_workers:  # the statement that found no room beside them
        fix.changes = run.program.importing("ctypes", last) + last.before(_TRIM)
    return fix
