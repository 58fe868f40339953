"""Writes the trace on its own thread, so that a slow or full folder never delays a sample."""

from __future__ import annotations

import queue
import threading
import time
from typing import Any

from ..trace.writer import TraceWriter

MAX_WAITING_SAMPLES = 2000
SYNC_EVERY_S = 10


class Output:
    def __init__(self, path: str) -> None:
        self.failed = False
        self._path = path
        self._queue: queue.SimpleQueue[dict[str, Any] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def put(self, record: dict[str, Any]) -> None:
        if self._queue.qsize() < MAX_WAITING_SAMPLES * (1 if record["k"] == "sample" else 10):
            self._queue.put(record)

    def _run(self) -> None:
        writer = None
        synced_s = time.monotonic()
        while (record := self._queue.get()) is not None:
            try:
                writer = writer or TraceWriter(self._path)
                writer.write(record)
                if time.monotonic() - synced_s > SYNC_EVERY_S:  # bounds what a power cut or VM reset loses
                    synced_s = time.monotonic()
                    writer.sync()
            except OSError:
                self.failed = True

    def close(self, timeout_s: float) -> None:
        self._queue.put(None)
        self._thread.join(timeout_s)
