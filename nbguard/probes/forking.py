"""Keeps a fork from happening while one of nbguard's threads is at work.

A child inherits every lock as it stands. If such a thread were inside an import, even one that the standard library
makes on its behalf, the child would wait for ever on that module's lock.
"""

from __future__ import annotations

import _thread
import os
from functools import partial
from typing import Any

LONGEST_WAIT_S = 5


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
