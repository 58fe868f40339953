"""A run's text as the user wrote it, where this machine's private folder still has it. Otherwise it stays blanked."""

from __future__ import annotations

from dataclasses import replace

from ..blanking.records import line_key, text_key
from ..ipython_syntax import as_typed
from ..trace import private
from ..trace import records as r
from ..trace.privacy import printable
from .history import Timeline


class RealText:
    """Only fixes and JSON may use it. All that is shown or saved is made from the timeline itself."""

    def __init__(self, timeline: Timeline) -> None:
        self._timeline = timeline
        self._texts = {**timeline.unblanked, **private.read(timeline.header.id)}

    def of(self, record: r.Record, field: str) -> str:
        key = text_key(type(record).__name__.lower(), field, record.t, getattr(record, "file", ""))
        return printable(self._texts.get(key, getattr(record, field) or ""))

    @property
    def sources(self) -> dict[str, r.Source]:
        return {file: replace(each, text=self.of(each, "text")) for file, each in self._timeline.sources.items()}

    @property
    def cell(self) -> r.Cell | None:
        if (cell := self._timeline.cell) is None:
            return None
        text = self.of(cell, "text")
        for source in self._timeline.sources.values():  # under `%guard on` only its source has the cell's text
            if text == cell.text == source.text and source.label == cell.label:
                text = self.of(source, "text")
        return replace(cell, text=text, source=self.of(cell, "source"))

    def line(self, file: str, number: int, blanked: str) -> str:
        """`number` is as the editor has it."""
        if source := self._timeline.sources.get(file):
            number -= source.offset
            lines = as_typed(self.of(source, "text")).split("\n")
            if 0 < number <= len(lines) and source.text != self.of(source, "text"):
                return lines[number - 1].strip()
        return as_typed(printable(self._texts.get(line_key(file, number), blanked)))
