"""Dropping the programs that JAX has compiled, where a loop compiles a new one in pass after pass."""

from __future__ import annotations

import ast

from ...diagnosis.facts import Pattern
from ...diagnosis.patterns.recompilation import Recompilation
from ...source.code import Code
from ...source.effects import changes_globals, draws_random
from ...source.flow import may_be_written
from ...source.program import Program
from ...units import GIB, MIB
from ..evidence import active_loops
from ..examples import Examples
from ..rule import Fix, Rank, Rule, Safety, only
from ..run_facts import RunFacts
from .jax_steps import compiled_functions

# Clearing in every pass would compile a training step anew each time.
_CLEAR = "if psutil.Process().memory_info().rss > {megabytes} * 2**20:\n    jax.clear_caches()"
_JITTED = "import jax\nscale = 1\n@jax.jit\ndef encode(x):\n    return x * scale\nfor doc in docs:\n"


@Rule(
    "clear-jax-caches",
    evidence="JAX compiles and keeps a program for each new shape",
    patterns=only(Pattern.RECOMPILATION),
    rank=Rank.FIRST,
    safety=Safety.FREES,
    text="Call jax.clear_caches() when memory has grown: JAX compiled {count:#program}, one for each new shape or "
    "function, and keeps each with its own copy of the arrays that it closes over.",
    condition="the compiled functions would do the same if they were traced again",
    cost="Functions are compiled again after each clearing.",
    example=_CLEAR,
    examples=[
        Examples(
            pattern=Pattern.RECOMPILATION,
            finding=Recompilation(Pattern.RECOMPILATION, 3 * GIB, graphs=40, compiler="JAX"),
            edits={f"{_JITTED}    encode(doc)": "        jax.clear_caches()\n    encode(doc)"},
            recipes={f"{_JITTED}    scale += 1\n    encode(doc)": "40 programs"},
        )
    ],
)
def clear_jax_caches(run: RunFacts) -> Fix | None:
    program, finding = run.program, run.finding
    if not isinstance(finding, Recompilation) or finding.compiler != "JAX":
        return None
    if program.has("clear_caches") or run.older("jax", 0, 4, 9):
        return None
    megabytes = max(1, (run.rest_bytes + finding.bytes // 4) // MIB // 50) * 50
    fix = Fix({"count": finding.graphs, "megabytes": megabytes}, saves_bytes=finding.bytes * 3 // 4)
    compiled = compiled_functions(program)
    traced = [body for each in compiled for body in program.reached_from(each, values=False)]
    loops = [loop for loop in active_loops(run) if not any(body.holds(loop) for body in traced)]
    if loops and all(_traces_alike(program, each) for each in compiled):
        fix.changes = program.importing("jax", loops[0]) + program.importing("psutil", loops[0])
        fix.changes += loops[0].at_top(_CLEAR.format(megabytes=megabytes))
    return fix


def _traces_alike(program: Program, function: Code[ast.AST]) -> bool:
    """Tracing runs a function's Python again, with the values that its globals have by then."""
    if draws_random(program, function) or changes_globals(program, function):
        return False
    for name in (name for body in program.reached_from(function, values=False) for name in body.under(ast.Name)):
        bindings = [each for each in program.bindings(name) if isinstance(each.node, ast.Name) and not each.function]
        if bindings and (len(bindings) > 1 or bindings[0].loops or may_be_written(program, name)):
            return False
    return True
