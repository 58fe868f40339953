"""Threads for use inside a guarded program."""

from __future__ import annotations

import _thread
import signal
from collections.abc import Callable

from ..errors import contained


class QuietThread:
    """It takes no signal, so one that the program has blocked stays pending, and one that it awaits wakes it.

    Without a `name` it is unknown to `threading`, so the program neither counts it nor waits for it. A thread that
    sends through ipykernel needs a name: ipykernel frees a thread's socket by asking `threading` whether it lives.
    """

    def __init__(self, work: Callable[[], object], name: str | None = None) -> None:
        self._work, self._running = work, _thread.allocate_lock()
        self._running.acquire()
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, ())
        try:
            signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())  # a new thread inherits the mask
            if name:
                import threading

                threading.Thread(target=self._run, name=name, daemon=True).start()
            else:
                _thread.start_new_thread(self._run, ())
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def _run(self) -> None:
        try:
            with contained("run a thread"):
                self._work()
        finally:
            self._running.release()

    def join(self, timeout_s: float) -> None:
        if self._running.acquire(timeout=timeout_s):
            self._running.release()
