"""A signal handler that a run borrows for a while."""

from __future__ import annotations

import signal
import threading
from collections.abc import Callable
from types import FrameType

from ..unpatched import os

_borrowed: list[Handler] = []


class Handler:
    def __init__(self, number: int, handle: Callable[[int, FrameType | None], None]) -> None:
        self.number, self._handle = number, handle
        self._previous = signal.signal(number, handle)
        _borrowed.append(self)

    @property
    def in_place(self) -> bool:
        """Once it is not, the signal may end the process."""
        return signal.getsignal(self.number) == self._handle

    def give_back(self) -> None:
        if self in _borrowed:
            _borrowed.remove(self)
            if self.in_place and threading.current_thread() is threading.main_thread():  # or it stays, and idles
                signal.signal(self.number, self._previous or signal.SIG_DFL)


def _in_child() -> None:
    for handler in list(_borrowed):
        handler.give_back()


os.register_at_fork(after_in_child=_in_child)
