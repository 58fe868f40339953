"""Keeps nbguard's threads from changing a fork: none happens while one is at work, and none warns of them.

A child inherits every lock as it stands. If such a thread were inside an import, even one that the standard library
makes on its behalf, the child would wait for ever on that module's lock.
"""

from __future__ import annotations

import _thread
import re
import sys
import warnings
from functools import partial
from typing import Any

from ..trace import descriptors
from ..unpatched import os

LONGEST_WAIT_S = 5
_WARNING = re.compile("This process .* is multi-threaded", re.IGNORECASE)  # so that no fork has to compile it


def fork_fence() -> _thread.RLock:
    """A lock to hold while at work. Make one for each kind of thread, once: fork handlers cannot be removed.

    The handlers are the lock's own methods. In a Python function, a signal handler's exception would be lost.
    """
    lock: Any = _thread.RLock()
    os.register_at_fork(
        before=partial(lock.acquire, timeout=LONGEST_WAIT_S),
        after_in_parent=lock.release,
        after_in_child=lock._at_fork_reinit,
    )
    return lock  # type: ignore[no-any-return]


class OneThreadWarning:
    """From Python 3.12, `fork()` warns in a process with threads. One that had none of its own must not."""

    def __init__(self) -> None:
        self._filter: Any = None

    def silence(self) -> None:
        """Before the thread starts."""
        if sys.version_info < (3, 12) or self._filter:
            return
        if b"\nThreads:\t1\n" in descriptors.read("/proc/self/status"):
            warnings.filterwarnings("ignore", _WARNING.pattern, DeprecationWarning)
            self._filter = warnings.filters[0]

    def restore(self) -> None:
        if self._filter in warnings.filters:
            warnings.filters.remove(self._filter)  # type: ignore[attr-defined]
