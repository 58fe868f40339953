"""Parses a cell or a script, as typed or as IPython transformed it. Positions are those of the text as typed."""

from __future__ import annotations

import ast
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from typing import Any, NamedTuple

from ..ipython_syntax import Line, as_typed, cell_magics, logical_lines, runs_in_kernel, written_script

MAX_CHARACTERS = 200_000
# The line magics whose argument is code, with their options.
_BEFORE_CODE = re.compile(
    r"%(?:time(?: +--no-raise-error)?|timeit(?: +-[tcqo]*(?:[nrpv] *\w+|[tcqo]))*"
    r"|prun(?: +-[rq]*(?:[DlsT] *\S+|[rq]))*) +"
)


class _Shift(NamedTuple):
    """How far positions from `column` on lie from those in the line that was parsed. Columns count bytes."""

    column: int
    starts: int
    ends: int
    end_lines: int = 0


def parse(text: str) -> ast.Module:
    """The syntax tree, which callers share and must not change. It is empty where the text is not Python.

    `%time f()` and the like are their code. Any other magic is `pass`, or `...` where it is assigned.
    """
    return _parse_typed(as_typed(text)) if len(text) <= MAX_CHARACTERS else ast.Module([], [])


@lru_cache(maxsize=64)
def _parse_typed(typed: str) -> ast.Module:
    if tree := _parse_python(typed):
        return tree
    if not (runs_in_kernel(typed) or written_script(typed)):
        return ast.Module([], [])
    number = max((magic.line for magic in cell_magics(typed)), default=0)
    lines, shifts = [""] * number, {}
    for line in logical_lines("\n".join(typed.split("\n")[number:])):
        number += 1 + line.head.count("\n")
        code = line.rest
        if line.is_magic:
            code, shifts[number] = _as_python(line)
        lines.append(line.head + code)
        number += line.rest.count("\n")
    tree = _parse_cell("\n".join(lines)) or ast.Module([], [])
    for node in ast.walk(tree):
        _restore_position(node, shifts)
    return tree


def _as_python(line: Line) -> tuple[str, _Shift]:
    column = _width(line.head.rpartition("\n")[2])
    if prefix := _BEFORE_CODE.match(line.rest):
        code = line.rest[prefix.end() :]
        tree = None if code.startswith("\\") else _parse_python(line.head.lstrip() + code)
        if tree and tree.body:
            return code, _Shift(column, _width(prefix[0]), _width(prefix[0]))
    code, more = "..." if line.head.strip() else "pass", line.rest.count("\n")
    end = _width((line.head + line.rest).rpartition("\n")[2])
    return code + "\n" * more, _Shift(column, 0, end - column - len(code), more)


def _restore_position(node: ast.AST, shifts: dict[int, _Shift]) -> None:
    if isinstance(node, ast.stmt | ast.expr | ast.keyword | ast.arg | ast.alias | ast.excepthandler):
        if (shift := shifts.get(node.lineno)) and node.col_offset >= shift.column:
            node.col_offset += shift.starts
        line, column = node.end_lineno or 0, node.end_col_offset or 0
        if (shift := shifts.get(line)) and column > shift.column:
            node.end_lineno, node.end_col_offset = line + shift.end_lines, column + shift.ends


def _width(text: str) -> int:
    return len(text.encode(errors="replace"))


def _parse_cell(code: str) -> ast.Module | None:
    """IPython also runs a cell that begins indented."""
    if tree := _parse_python(code):
        return tree
    match _parse_python(f"if True:\n{code}"):
        case ast.Module([ast.If(body=indented), *others]):
            return ast.increment_lineno(ast.Module([*indented, *others], []), -1)
    return None


def _parse_python(code: str) -> ast.Module | None:
    try:
        with without_warnings() as file:
            return ast.parse(code, file)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None


@contextmanager
def without_warnings(file: str = "<nbguard>") -> Iterator[str]:
    """Hide the compiler's warnings about code under this file name. The user has seen them already.

    `catch_warnings` would hide those of the program's threads too, and undo a filter that they set meanwhile.
    """
    filters: Any = warnings.filters
    only_that_file = ("ignore", None, Warning, re.compile(re.escape(file.removesuffix(".py")) + "$"), 0)
    filters.insert(0, only_that_file)
    try:
        yield file
    finally:
        with suppress(ValueError):  # the program has reset its filters
            filters.remove(only_that_file)
