"""Tells the strings and comments that a fix adds from those of the user, which no output may show."""

from __future__ import annotations

import ast
from collections.abc import Iterable

from ..blanking.code import blank_code
from .parser import parse
from .program import Program


def _squeezed(text: str) -> str:
    """A fix may indent the lines of a string."""
    return "".join(text.split())


def _strings_in(tree: ast.AST) -> list[str]:
    return [node.value for node in ast.walk(tree) if isinstance(node, ast.Constant) and isinstance(node.value, str)]


def _names_in(program: Program) -> set[str]:
    nodes = [node for script in program.scripts for node in ast.walk(script.tree)]
    names = {node.id for node in nodes if isinstance(node, ast.Name)}
    return names | {node.attr for node in nodes if isinstance(node, ast.Attribute)}


def added_text(program: Program, codes: Iterable[str]) -> list[str]:
    """The literals and comments in that code, as they are written, that are nowhere in the program."""
    strings = [string for script in program.scripts for string in _strings_in(script.tree)]
    pieces = (*(script.text for script in program.scripts), *strings)
    users, added = "\0".join(map(_squeezed, pieces)), []
    # A fix may make a key of a name. Names are shown anyway, unless the user has the same word as a string.
    names = _names_in(program) - set(strings)

    def note(written: str) -> bool:
        contents = [written] if written.startswith("#") else _strings_in(parse(written))
        if any(content in names or _squeezed(content) not in users for content in contents):
            added.append(written)
        return False

    for code in codes:
        blank_code(code, note)
    return added
