"""A fix's edits as changed cells and files, and those as the lines of a diff."""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence
from difflib import SequenceMatcher
from typing import NamedTuple

from ..blanking.code import blank_code
from .verdict import Advice, Edit

CONTEXT_LINES = 3
_ANSI = {"+": "32", "-": "31", "@": "36"}


class Change(NamedTuple):
    """All that a fix does to one cell or file. Code to run first is a change without a `before`."""

    label: str
    before: str
    after: str
    is_file: bool
    edits: list[Edit]
    own_text: Collection[str] = ()  # the strings and comments that the fix adds

    @property
    def is_new(self) -> bool:
        return self.edits[0].old is None

    @property
    def heading(self) -> str:
        return "Run this first" if self.is_new else f"In {self.label}"

    def blanked(self, text: str) -> str:
        return blank_code(text, self.own_text.__contains__)

    @property
    def real_hunks(self) -> list[Hunk]:
        return hunks(_lines(self.before), _lines(self.after), context=2)

    @property
    def hunks(self) -> list[Hunk]:
        """To show: with the user's strings and comments blanked."""
        before, after = (self.blanked(text).split("\n") for text in (self.before, self.after))

        def shown(line: Line) -> Line:
            return line._replace(text="".join((after if line.sign == "+" else before)[line.number - 1 : line.number]))

        return [hunk._replace(lines=list(map(shown, hunk.lines))) for hunk in self.real_hunks]


class Line(NamedTuple):
    sign: str  # " ", "-" or "+"
    number: int  # in the old text, but for "+" in the new
    text: str


class Hunk(NamedTuple):
    header: str
    lines: list[Line]


def _lines(text: str) -> list[str]:
    return text.rstrip("\n").split("\n") if text else []


def shown_code(advice: Advice) -> str:
    """A recipe's example, as an output may have it."""
    return advice.code if advice.is_verbatim else blank_code(advice.code, advice.own_text.__contains__)


def applied(text: str, edits: Sequence[Edit]) -> str | None:
    """None if the lines that an edit replaces are not there exactly once."""
    for edit in edits:
        places = list(re.finditer(f"(?<![^\\n\ufeff]){re.escape(edit.old or '')}(?![^\\n])", text))
        if len(places) != 1:
            return None
        text = text[: places[0].start()] + edit.new + text[places[0].end() :]
    return text


def changes_of(advice: Advice) -> list[Change]:
    """In the order in which they are to be made. Empty unless every edit can be."""
    edits, own_text = advice.edits, advice.own_text
    first = [edit for edit in edits if edit.old is None]
    changes = [Change("", "", "\n".join(edit.new for edit in first), False, first, own_text)] if first else []
    by_text: dict[tuple[str, str], list[Edit]] = {}
    for edit in edits:
        if edit.old is not None:
            by_text.setdefault((edit.label, edit.whole), []).append(edit)
    for (label, whole), its_edits in by_text.items():
        if (after := applied(whole, its_edits)) is None:
            return []
        changes.append(Change(label, whole, after, its_edits[0].is_file, its_edits, own_text))
    return changes


def _span(first: int, last: int) -> str:
    return f"{first + (last > first)},{last - first}"


def hunks(
    before: Sequence[str], after: Sequence[str], hidden: Collection[int] = (), context: int = CONTEXT_LINES
) -> list[Hunk]:
    """With as much context as leaves out the `hidden` lines of `before`. `patch` needs as much above as below."""
    for lines in range(context, -1, -1):
        groups = list(SequenceMatcher(None, before, after, autojunk=False).get_grouped_opcodes(lines))
        if not any(number in hidden for group in groups for number in range(group[0][1], group[-1][2])):
            break
    found = []
    for group in groups:
        rows = []
        for kind, first, last, new_first, new_last in group:
            rows += [Line(" " if kind == "equal" else "-", n + 1, before[n]) for n in range(first, last)]
            rows += [Line("+", n + 1, after[n]) for n in range(new_first, new_last) if kind != "equal"]
        found.append(Hunk(f"@@ -{_span(group[0][1], group[-1][2])} +{_span(group[0][3], group[-1][4])} @@", rows))
    return found


def text_lines(change: Change) -> list[str]:
    """Each hunk under the number of its first line."""
    if change.is_new:
        return [f"{change.heading}:", *(f"    {line}" for line in change.blanked(change.after).splitlines())]
    lines = []
    for hunk in change.hunks:
        lines.append(f"{change.heading}, from line {hunk.lines[0].number}:")
        lines += (f"{line.sign} {line.text}".rstrip() for line in hunk.lines)
    return lines


def coloured(line: str) -> str:
    """For a line of a diff, from which the user's own control codes have been removed."""
    return f"\x1b[{_ANSI[line[0]]}m{line}\x1b[0m" if line[:1] in _ANSI else line
