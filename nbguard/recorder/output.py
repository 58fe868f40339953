"""Writes the trace on its own thread, so that a slow or full folder never delays a sample."""

from __future__ import annotations

import queue
import threading
import time
from typing import Any

from ..trace.writer import TraceWriter

MAX_WAITING_SAMPLES = 2000
MAX_BATCH = 5
SYNC_EVERY_S = 10


class Output:
    def __init__(self, path: str) -> None:
        self.failed = False
        self._path = path
        self._lock = threading.Lock()
        self._batch: list[dict[str, Any]] = []
        self._queue: queue.SimpleQueue[list[dict[str, Any]] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def put(self, record: dict[str, Any], can_wait: bool = False) -> None:
        """A sample that only repeats the last one can wait for a few more, which saves waking the thread."""
        with self._lock:
            self._batch.append(record)
            if can_wait and len(self._batch) < MAX_BATCH:
                return
            batch, self._batch = self._batch, []
            if self._queue.qsize() < MAX_WAITING_SAMPLES * (1 if record["k"] == "sample" else 10):
                self._queue.put(batch)

    def _run(self) -> None:
        writer = None
        synced_s = time.monotonic()
        while (batch := self._queue.get()) is not None:
            try:
                writer = writer or TraceWriter(self._path)
                for record in batch:
                    writer.write(record)
                if time.monotonic() - synced_s > SYNC_EVERY_S:  # bounds what a power cut or VM reset loses
                    synced_s = time.monotonic()
                    writer.sync()
            except OSError:
                self.failed = True

    def close(self, timeout_s: float) -> None:
        self._queue.put(None)
        self._thread.join(timeout_s)
