"""The parts of a cell that Python numbers from 1: below blank lines, below a cell magic, or after `%time`."""

from __future__ import annotations

import re
from typing import NamedTuple

from ..ipython_syntax import as_typed, cell_magics, logical_lines, runs_in_kernel


class Part(NamedTuple):
    text: str  # as typed, but with Python's line numbers
    offset: int  # lines of the cell above it


def _below(typed: str, line: int) -> Part:
    """IPython drops leading blank lines, and joins the lines of a magic that backslashes continue."""
    lines = re.split(r"\r\n?|\n", typed)
    offset = next((number for number in range(line, len(lines)) if lines[number].strip()), line)
    text = "\n".join(lines[offset:])
    if all(magic.name == "guard" for magic in cell_magics(text)):
        found = logical_lines(text)
        text = "\n".join(head + (rest.replace("\\\n", " ") if is_magic else rest) for head, rest, is_magic in found)
    return Part(text, offset)


def part_that_ran(typed: str, ran: str) -> Part | None:
    """The part of a cell that IPython transformed into `ran`, if its lines are those."""
    magics, restored = cell_magics(typed), as_typed(ran)
    above = magics[: max(0, len(magics) - len(cell_magics(restored)))]
    part = _below(typed, above[-1].line if above else 0)
    return part if part.text.strip().count("\n") == restored.strip().count("\n") else None


def timed_parts(typed: str) -> list[Part]:
    """The body of `%%time`, or else each `%time` line."""
    if not runs_in_kernel(typed):
        return []
    if timed := [magic for magic in cell_magics(typed) if magic.name == "time"]:
        return [_below(typed, timed[-1].line)]
    parts, offset = [], 0
    for head, rest, is_magic in logical_lines(typed):
        if is_magic and rest.startswith("%time "):
            parts.append(Part(head.lstrip() + rest, offset))
        offset += 1 + (head + rest).count("\n")
    return parts
