"""A trace's sources as the user edits them: each cell once and whole, and a written script as its cell."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import PurePosixPath

from ..ipython_syntax import as_typed, cell_magics, written_script
from ..trace.records import Cell, Source
from .script import Script

MAX_SCRIPTS = 60


def same_path(one: str, other: str) -> bool:
    """Either may be relative, to a folder that is not known."""
    pairs = zip(PurePosixPath(one).parts[::-1], PurePosixPath(other).parts[::-1], strict=False)
    return bool(one and other) and all(a == b for a, b in pairs)


def blank_lines(text: str) -> int:
    """At its top."""
    return text.count("\n", 0, len(text) - len(text.lstrip()))


def writing_cell(sources: Mapping[str, Source], file: str) -> tuple[Source, int] | None:
    """The `%%writefile` cell that holds a file's text, and how many of its lines lie above that text."""
    for cell in reversed(list(sources.values())):
        typed = as_typed(cell.text)
        if same_path(written_script(typed) or "", file):
            magic = cell_magics(typed)[-1]
            if file in sources:
                whole = sources[file].text.rstrip() == "\n".join(typed.split("\n")[magic.line :]).rstrip()
            else:
                whole = not {"-a", "--append"} & set(magic.arguments.split())
            return (cell, cell.offset + magic.line) if whole else None
    return None


class SavedCode:
    def __init__(self, sources: Mapping[str, Source], running: Cell | None) -> None:
        self._sources = sources
        self._cells = [Source(label=running.label, text=running.text)] if running else []
        self._scripts: dict[tuple[str, bool], Script] = {}

    def scripts(self) -> list[Script]:
        """The latest ones, in the order in which they ran."""
        files = list(self._sources)[-MAX_SCRIPTS:]
        return list(dict.fromkeys(found[0] for file in files[::-1] if (found := self.locate(file, 1))))[::-1]

    def locate(self, file: str, line: int) -> tuple[Script, int] | None:
        """The script that holds a line, and its number there. As in `Where`, `line` includes the source's offset."""
        source, above = writing_cell(self._sources, file) or (self._sources.get(file), 0)
        if source is None:
            return None
        text = self._whole(source)
        key = (text.strip(), source.label.endswith(".py"))  # a cell that ran twice is still one cell
        if key not in self._scripts:
            self._scripts[key] = Script(source.label or file, text, is_file=key[1])
        script = self._scripts[key]
        return script, line + above + blank_lines(script.text) - blank_lines(text)

    def _whole(self, part: Source) -> str:
        """`%time`, `%%time` and `%%capture` run a part of their cell under a file name of its own."""
        lines = [line.strip() for line in as_typed(part.text).rstrip().split("\n")]
        others = [other for other in (*self._cells, *self._sources.values()) if other.label == part.label]
        for text in map(_from_the_top, sorted(others, key=lambda other: other.offset)):
            if [line.strip() for line in text.split("\n")[part.offset :][: len(lines)]] == lines:
                return text
        return _from_the_top(part)


def _from_the_top(source: Source) -> str:
    return "\n" * min(source.offset, 100_000) + as_typed(source.text)  # a damaged trace may hold any number
