"""Reads the outline of a trace, for a job with too many hosts to read them all in full."""

from __future__ import annotations

import re
from pathlib import Path

from .reader import TraceReader

WHOLE_TAIL_BYTES = 128 << 10
OUTLINE_SAMPLES = 100
PEAK_WITHIN = 0.01
_USED = re.compile(rb'{"k":"sample","t":[\d.]+,"used":(\d{1,18}),')
_DETAIL = (b'{"k":"step"', b'{"k":"growth"')


class SkimmingReader(TraceReader):
    """Before the tail it passes over steps, growth and most samples. Births, deaths, errors and stacks are all read."""

    def __init__(self, path: Path, size_bytes: int) -> None:
        self._tail_at, self._stride = size_bytes - WHOLE_TAIL_BYTES, size_bytes // OUTLINE_SAMPLES
        self._at = self._next_sample_at = self._peak_bytes = 0
        super().__init__(path)

    def _line(self) -> bytes:
        while line := super()._line():
            self._at += len(line)
            if self._at > self._tail_at or self._wanted(line):
                break
        return line

    def _wanted(self, line: bytes) -> bool:
        if not (sample := _USED.match(line)):
            return not line.startswith(_DETAIL)
        used_bytes = int(sample[1])
        if self._at < self._next_sample_at and used_bytes <= self._peak_bytes * (1 + PEAK_WITHIN):
            return False
        self._next_sample_at, self._peak_bytes = self._at + self._stride, max(self._peak_bytes, used_bytes)
        return True
