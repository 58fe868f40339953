"""Runs slow work beside the sampling loop, within a share of one core."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable

from ..errors import contained


class Background:
    """Runs one job at a time. `burst_s` of work may be done at once; after that, only the share asked for."""

    def __init__(self, burst_s: float) -> None:
        self._burst_s = burst_s
        self._credit_s = burst_s
        self._checked_s = time.monotonic()
        self._thread: threading.Thread | None = None

    def available(self, share: float) -> bool:
        now_s = time.monotonic()
        self._credit_s = min(self._burst_s, self._credit_s + (now_s - self._checked_s) * share)
        self._checked_s = now_s
        return self._credit_s > 0 and not (self._thread and self._thread.is_alive())

    def start(self, job: Callable[[], object], clock: Callable[[], float] = time.thread_time) -> None:
        def run() -> None:
            began_s = clock()
            with contained("measure in the background"):  # the loop goes on without this detail
                job()
            self._credit_s -= clock() - began_s

        self._thread = threading.Thread(target=run, daemon=True)
        self._thread.start()

    def join(self, timeout_s: float) -> None:
        if self._thread:
            self._thread.join(timeout_s)
