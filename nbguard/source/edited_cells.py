"""Finds a cell again after the user has edited it."""

from __future__ import annotations

import re
from collections.abc import Sequence
from difflib import SequenceMatcher

LEAST_LIKENESS = 0.6


def current_form(ran: str, cells: Sequence[str]) -> str | None:
    """The cell that is most like the text that ran, if any is much like it."""
    matcher = SequenceMatcher(None, b=re.findall(r"\w+", ran))
    best, best_likeness = None, LEAST_LIKENESS
    for cell in cells:
        if cell.strip() == ran.strip():
            return cell
        matcher.set_seq1(re.findall(r"\w+", cell))
        if matcher.quick_ratio() > best_likeness and (likeness := matcher.ratio()) > best_likeness:
            best, best_likeness = cell, likeness
    return best


def line_now(before: Sequence[str], after: Sequence[str], line: int) -> int | None:
    """The number that a line has after an edit. None if it is gone, or cannot be told among several new ones."""
    for kind, first, last, new_first, new_last in SequenceMatcher(None, before, after, autojunk=False).get_opcodes():
        if first < line <= last and (kind == "equal" or last - first == new_last - new_first):
            return line - first + new_first
    return None
