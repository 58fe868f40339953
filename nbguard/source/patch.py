"""Turns changes into replacements of text, or into none if they would not be whole and safe to paste."""

from __future__ import annotations

import ast
import builtins
from difflib import SequenceMatcher
from typing import NamedTuple

from ..blanking import BLANK
from .code import Changes, Code
from .names import bound_by, scope_of
from .program import Program
from .script import Place, Script

CONTEXT_LINES = 3  # where other cells are unknown, these make it unlikely that one of them has the same text
_ALWAYS_DEFINED = {*vars(builtins), "get_ipython", "display", "__file__"}


class Replacement(NamedTuple):
    place: Place
    old: str  # whole lines, which occur once in the program
    new: str
    script: Script


class Patch(NamedTuple):
    replacements: list[Replacement]
    single: Replacement | None  # all of them as one, with no more context than it needs, if they are in one script


class _Hunk(NamedTuple):
    """Lines `first` up to `last` become `new_first` up to `new_last`, counted from 0."""

    first: int
    last: int
    new_first: int
    new_last: int


def make_patch(program: Program, changes: Changes) -> Patch | None:
    edited: dict[Script, Script] = {}
    for script in sorted({change.script for change in changes}, key=lambda s: program.position(Code(s, s.tree))):
        edits = [change.edit for change in changes if change.script is script]
        text = None if None in edits else script.edited(filter(None, edits))
        if text is None or script not in program.scripts:
            return None
        if text != script.text:
            edited[script] = Script(script.label, text, script.is_file)
    after = [edited.get(script, script) for script in program.scripts]
    if not edited or not all(script.tree.body for script in edited.values()):
        return None
    if _undefined(after, list(edited.values())) - _undefined(program.scripts, list(edited)):
        return None
    replacements = []
    for old, new in edited.items():
        context = 0 if program.whole_notebook or old.is_file else CONTEXT_LINES
        if (found := _replacements(old, new, program, context)) is None:
            return None
        replacements += found
    if not _apply_in_turn(replacements, [script.text for script in program.scripts]):
        return None
    (old, new), *others = edited.items()
    single = None if others else _replacements(old, new, program, 0, as_one=True)
    return Patch(replacements, single[0] if single else None)


def _undefined(scripts: list[Script], among: list[Script]) -> set[str]:
    """Globals that those scripts read, and that nothing binds before they need it."""
    program, missing = Program(scripts), set()
    for script in among:
        for name in Code(script, script.tree).under(ast.Name):
            word = name.node.id
            if isinstance(name.node.ctx, ast.Load) and word not in _ALWAYS_DEFINED:
                bound = [each for each in program.variable(word, name) if bound_by(each.node)]
                at_once = name.function is None and scope_of(word, name.node, name.ancestors()) is None
                if not any(not at_once or program.position(each) < program.position(name) for each in bound):
                    missing.add(word)
    return missing


def _replacements(
    old: Script, new: Script, program: Program, context: int, as_one: bool = False
) -> list[Replacement] | None:
    matcher = SequenceMatcher(None, old.lines, new.lines, autojunk=False)
    hunks = [_Hunk(*span) for kind, *span in matcher.get_opcodes() if kind != "equal"]
    hunks = [_joined(hunks[0], hunks[-1])] if as_one else hunks
    while True:
        wide = list(filter(None, (_widened(hunk, old, program, context) for hunk in hunks)))
        if len(wide) < len(hunks):
            return None
        touching = next((n for n in range(1, len(wide)) if wide[n].first <= wide[n - 1].last), None)
        if touching is None:
            break
        hunks[touching - 1 : touching + 1] = [_joined(hunks[touching - 1], hunks[touching])]
    found = [
        Replacement(Place(old.label, a + 1, b), "\n".join(old.lines[a:b]), "\n".join(new.lines[c:d]), old)
        for a, b, c, d in wide
    ]
    return None if any(BLANK in each.old + each.new for each in found) else found


def _joined(upper: _Hunk, lower: _Hunk) -> _Hunk:
    return _Hunk(upper.first, lower.last, upper.new_first, lower.new_last)


def _widened(hunk: _Hunk, script: Script, program: Program, context: int) -> _Hunk | None:
    """With its context, and with as many more lines as make it occur once. Magics and blanked lines stay out."""
    lines, top = script.lines, min(hunk.first, script.magic_lines)
    bottom = max(hunk.last, len(script.text.rstrip().split("\n")))
    above = below = 0
    while True:
        first, last = hunk.first - above, hunk.last + below
        text = "\n".join(lines[first:last])
        can_rise, can_fall = first > top and BLANK not in lines[first - 1], last < bottom and BLANK not in lines[last]
        has_context = (above >= context or not can_rise) and (below >= context or not can_fall)
        has_lines = text.strip() and hunk.new_last - hunk.new_first + above + below
        if has_context and has_lines and _occurs_once(text, [each.text for each in program.scripts]):
            return _Hunk(first, last, hunk.new_first - above, hunk.new_last + below)
        if can_fall and (below <= above or not can_rise):
            below += 1
        elif can_rise:
            above += 1
        else:
            return None


def _apply_in_turn(replacements: list[Replacement], texts: list[str]) -> bool:
    """One replacement's new text must not make a second place for the next."""
    for _, old, new, _ in replacements:
        if not _occurs_once(old, texts):
            return False
        texts = [text.replace(old, new) for text in texts]
    return True


def _occurs_once(old: str, texts: list[str]) -> bool:
    """`str.count` would miss a second place that overlaps the first."""
    found = [text for text in texts if old in text]
    return len(found) == 1 and found[0].find(old) == found[0].rfind(old)
