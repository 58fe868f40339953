"""Recipes whose example is one of the user's own statements, and tables of recipes for a library's calls."""

from __future__ import annotations

import ast
from collections.abc import Mapping

from ..source.code import Changes, Code
from ..units import format_size
from .evidence import making, result_name, shown
from .rule import Finder, Fix
from .run_facts import RunFacts


def as_example(code: Code[ast.AST], changes: Changes, facts: Mapping[str, object], saves_bytes: int | None) -> Fix:
    """A recipe that shows the statement around some code as it would be after those changes."""
    statement = code.statement
    whole = statement if statement.head == [statement] else code
    example = whole.rewritten(changes)
    return Fix(facts, example=example, instead_of=whole if example else None, saves_bytes=saves_bytes)


def call_facts(run: RunFacts, call: Code[ast.Call]) -> dict[str, object]:
    return {"call": shown(call), "made": result_name(run, call)}


def took(size_bytes: int) -> str:
    """The size to put after a name. A death can come before any growth was measured."""
    return f" ({format_size(size_bytes)})" if size_bytes else ""


def when_making(callee: str, **keywords: str) -> Finder:
    """Finds a call that took the memory. With keywords, the example is that call with them."""

    def find(run: RunFacts) -> Fix | None:
        if (found := making(run, callee)) is None:
            return None
        call = found[0]
        facts = call_facts(run, call)
        if not keywords:
            return Fix(facts)
        if any(given.text == value for name, value in keywords.items() if (given := call.argument(name))):
            return None
        return as_example(call, call.with_keywords(**keywords), facts, None)

    return find
