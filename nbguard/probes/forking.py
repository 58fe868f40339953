"""Keeps a fork from happening while one of nbguard's threads is at work.

A child inherits every lock as it stands. If such a thread were inside an import, even one that the standard library
makes on its behalf, the child would wait for ever on that module's lock.
"""

from __future__ import annotations

import _thread
import os
from contextlib import suppress

LONGEST_WAIT_S = 5


class ForkFence:
    """Hold it with `with`. Make one for each kind of thread, once: fork handlers cannot be removed."""

    def __init__(self) -> None:
        self._renew()
        os.register_at_fork(before=self._close, after_in_parent=self._open, after_in_child=self._renew)

    def _renew(self) -> None:
        self._lock = _thread.RLock()

    def _close(self) -> None:
        self._lock.acquire(timeout=LONGEST_WAIT_S)

    def _open(self) -> None:
        with suppress(RuntimeError):  # the wait timed out
            self._lock.release()

    def __enter__(self) -> None:
        self._lock.acquire()

    def __exit__(self, *_: object) -> None:
        self._open()
