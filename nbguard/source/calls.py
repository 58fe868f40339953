"""Finds calls by the name of what they call."""

from __future__ import annotations

import ast
import re


def called(node: ast.AST | None) -> str:
    """The dotted name of what a call calls, with `_` standing for any part that is not a name."""
    if not isinstance(node, ast.Call):
        return ""
    parts, part = [], node.func
    while isinstance(part, ast.Attribute):
        parts.append(part.attr)
        part = part.value
    return ".".join([part.id if isinstance(part, ast.Name) else "_", *reversed(parts)])


def method(node: ast.AST | None) -> str:
    """The last part of the name that a call calls. It is empty for anything but a call."""
    return called(node).rpartition(".")[2]


def calls(node: ast.AST | None, name: str) -> list[ast.Call]:
    """Calls under `node` whose dotted name ends in the pattern `name`, in reading order."""
    every = (child for child in ast.walk(node) if isinstance(child, ast.Call)) if node else ()
    found = [call for call in every if re.search(rf"(?:^|\.)(?:{name})$", called(call))]
    return sorted(found, key=lambda call: (call.lineno, call.col_offset))


def keyword(call: ast.Call, *options: str) -> ast.keyword | None:
    return next((given for given in call.keywords if given.arg in options), None)
