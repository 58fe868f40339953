"""Saves the text of the kernel's cells, so that a report can quote lines after the kernel has gone."""

from __future__ import annotations

import linecache
import re
from typing import Any

from ..probes.probe import MAX_SOURCE_CHARS
from ..trace.spool import Spool

MAX_CELLS = 200
MAX_TOTAL_CHARS = 300_000
_CELL_FILE = re.compile(r"<ipython-input-(\d+)-|[/\\]ipykernel_\d+[/\\]|[/\\]ipython-input-(\d+)")


class Sources:
    def __init__(self, shell: Any, spool: Spool) -> None:
        self._shell, self._spool = shell, spool
        self._saved: set[str] = set()

    def save_earlier(self) -> None:
        """A function that the guarded cell calls may come from any of them."""
        numbers = {text.strip(): number for number, text in enumerate(self._shell.user_ns.get("_ih", ()))}
        files = [file for file in list(linecache.cache) if isinstance(file, str) and _CELL_FILE.search(file)]
        left_chars = MAX_TOTAL_CHARS
        for file in reversed(files[-MAX_CELLS:]):
            text = "".join(linecache.getlines(file))
            left_chars -= len(text)
            if left_chars < 0:
                return
            if (number := numbers.get(text.strip())) is not None:
                self.save(file, f"cell {number}", text)

    def save(self, file: str, label: str, text: str, offset: int = 0) -> None:
        if file not in self._saved or file.startswith("<timed"):
            self._saved.add(file)
            self._spool.write("source", file=file, label=label, text=text[:MAX_SOURCE_CHARS], offset=offset)

    def save_running(self, file: str, label: str, raw: str) -> None:
        """Save the cell as it was typed, where its lines are those that Python ran."""
        lines, ran = raw.splitlines(keepends=True), "".join(linecache.getlines(file))
        blank = next((number for number, line in enumerate(lines) if line.strip()), 0)  # IPython drops these
        typed = "".join(lines[blank:])
        same = len(typed.strip().splitlines()) == len(ran.strip().splitlines())
        self.save(file, label, typed if same or not ran else ran, blank)
        timed = next((number + 1 for number, line in enumerate(lines[:4]) if line.split()[:1] == ["%%time"]), None)
        if timed:
            start = next((number for number in range(timed, len(lines)) if lines[number].strip()), timed)
            for name in ("<timed exec>", "<timed eval>"):
                self.save(name, label, "".join(lines[start:]), start)
