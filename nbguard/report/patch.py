"""A fix as a unified diff. That of a file is made against the file as it is now, so that `patch` takes it."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from ..blanking import BLANK
from ..errors import NbguardError
from ..timeline.real_text import RealText
from ..trace.privacy import printable
from . import text
from .chosen_fix import NO_EDIT, ChosenFix
from .diffs import Change, Hunk, applied, hunks, text_lines

MAX_FILE_BYTES = 8 << 20
_LINE = re.compile(r"[^\n]*\n|[^\n]+")


class Patch(NamedTuple):
    introduction: str
    lines: list[str]
    next_step: str


def _path(fix: ChosenFix, change: Change) -> Path:
    """A script's label is its bare name."""
    sources = (source for timeline in fix.report.timelines for source in RealText(timeline).sources.values())
    named = [source for source in sources if source.label == change.label]
    exact = [source for source in named if source.text.strip() == change.before.strip()]
    return Path(os.path.realpath((exact or named)[-1].file if named else change.label))


def _read(path: Path) -> str | None:
    try:
        readable = path.is_file() and path.stat().st_size <= MAX_FILE_BYTES
        return path.read_bytes().decode(errors="surrogateescape") if readable else None
    except (OSError, ValueError):
        return None


def _file_hunks(change: Change, path: Path, now: str | None) -> list[Hunk]:
    """Lines keep their ends. The context leaves out control codes and blanked text, which would not match the file."""
    ending = "\r\n" if now and now.count("\r\n") == now.count("\n") > 0 else "\n"
    before = change.before if now is None else now.replace(ending, "\n")
    after = applied(before, change.edits)
    if after is None or (now and all(edit.new in before and edit.new not in change.before for edit in change.edits)):
        raise NbguardError(f"{path} has changed since the run, so the fix no longer applies. Is it made already?")
    lines = enumerate(_LINE.findall(before))
    hidden = {n for n, line in lines if line != printable(line) or (now is None and BLANK in line)}
    old, new = ([line.replace("\n", ending) for line in _LINE.findall(each)] for each in (before, after))
    return hunks(old, new, hidden)


def _file_lines(name: str, found: list[Hunk]) -> Iterator[str]:
    tab = "\t" * (" " in name)  # it ends a name that has spaces
    yield from (f"--- a/{name}{tab}", f"+++ b/{name}{tab}")
    for hunk in found:
        yield hunk.header
        for line in hunk.lines:
            body = line.text.removesuffix("\n")
            yield line.sign + printable(body.removesuffix("\r")).replace("\n", " ") + "\r" * body.endswith("\r")
            if body == line.text:
                yield "\\ No newline at end of file"


def _cell_lines(change: Change) -> Iterator[str]:
    label = text.one_line(printable(change.label))
    yield from ("--- /dev/null", "+++ run this first") if change.is_new else (f"--- {label}", f"+++ {label}, fixed")
    for hunk in change.real_hunks:
        yield hunk.header
        yield from (line.sign + printable(line.text) for line in hunk.lines)


def patch_for(fix: ChosenFix) -> Patch:
    introduction = [fix.title, *text.advice_words(fix.report, fix.advice, "")]
    if not fix.changes:
        closing = [*text.example(replace(fix.advice, is_verbatim=True)), "", f"{NO_EDIT} {fix.alternative}".strip()]
        return Patch(printable("\n".join(introduction + closing)), [], "")
    # Piped to `patch`, code that is to be run first would become a file.
    aside = [change for change in fix.changes if change.is_new and not fix.report.in_notebook]
    introduction += [line for change in aside for line in text_lines(change)]
    if not (changes := fix.changes[len(aside) :]):
        return Patch(printable("\n".join(introduction)), [], "")
    paths = [_path(fix, change) if change.is_file else None for change in changes]
    folders = [path.parent for path in paths if path]
    here = Path.cwd()
    base = here if all(folder.is_relative_to(here) for folder in folders) else Path(os.path.commonpath(folders))
    lines: list[str] = []
    steps = []
    for change, path in zip(changes, paths, strict=True):
        if path is None:
            lines += _cell_lines(change)
            continue
        if (now := _read(path)) is None:
            steps.append(f"{path} cannot be read here, so its diff is against the text that the run saved.")
        name = printable(str(path.relative_to(base))).replace("\n", " ")
        lines += _file_lines(name, _file_hunks(change, path, now))
    if all(paths):
        command = f"nbguard fix {fix.argument}" + f" -n {fix.number}" * (fix.number > 1)
        elsewhere = f" -d {shlex.quote(str(base))}" * (base != here)
        steps.append(f"No file was changed. To apply it: {command} | patch -p1{elsewhere}")
    else:
        steps.append("Nothing was changed. In the notebook, `%guard fix` offers the rewritten cells.")
    return Patch(printable("\n".join(introduction)) + "\n", lines, printable("\n".join(["", *steps])))
