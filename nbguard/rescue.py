"""The kernel's side of a rescue: turns the recorder's signal, or a refused allocation, into one clear exception."""

from __future__ import annotations

import ctypes
import gc
import os
import re
import resource
import signal
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from types import FrameType

from .errors import Rescued
from .run import RESCUE_SIGNAL
from .trace.frames import is_user_file
from .trace.spool import RESCUE_FILE, Spool

ARMING_TIMEOUT_S = 1
MESSAGE = "nbguard stopped this code just before host RAM ran out. The kernel and its variables are intact."
_REFUSED = re.compile(r"can't allocate memory|Cannot allocate memory|std::bad_alloc|not enough memory")


class Rescue:
    """Also carries `on_danger` to the main thread, where it runs while the guarded code is paused."""

    def __init__(self, spool: Spool, enabled: bool, on_signal: Callable[[bool], None]) -> None:
        self._spool, self._enabled, self._on_signal = spool, enabled, on_signal
        self._marker = os.path.join(spool.scratch, RESCUE_FILE)
        self._limit = resource.getrlimit(resource.RLIMIT_DATA)
        self.happened = False
        self.open = False
        self._previous = signal.signal(RESCUE_SIGNAL, self._handle)

    def _fired(self) -> bool:
        try:
            os.unlink(self._marker)
        except OSError:
            return False
        self.happened = True
        return True

    def _handle(self, number: int, frame: FrameType | None) -> None:
        stopping = self._fired()
        if not self.open:
            return
        if stopping:
            self.lift_limit()
        self._on_signal(stopping)
        if not stopping:
            return
        if any(is_user_file(caller.f_code.co_filename) for caller, _ in traceback.walk_stack(frame)):
            raise Rescued(MESSAGE) from None
        # The cell awaits, and an exception here would end the event loop. ipykernel cancels the cell on SIGINT.
        interrupt = signal.getsignal(signal.SIGINT)
        if callable(interrupt) and interrupt is not signal.default_int_handler:
            interrupt(signal.SIGINT, frame)

    def arm(self, ask: Callable[[], None]) -> None:
        """Begin a cell. Its first line may be the large allocation, so wait for the recorder to lower the limit."""
        self.open, self.happened = True, False
        if self._enabled:
            waits = hasattr(resource, "prlimit") and self._limit[0] == resource.RLIM_INFINITY
            deadline_s = time.monotonic() + ARMING_TIMEOUT_S * waits
            self.lift_limit()
            ask()
            while resource.getrlimit(resource.RLIMIT_DATA) == self._limit and time.monotonic() < deadline_s:
                time.sleep(0.0005)

    def lift_limit(self) -> None:
        if self._enabled:
            with suppress(ValueError, OSError):
                resource.setrlimit(resource.RLIMIT_DATA, self._limit)

    def replacement(self, error: BaseException) -> Rescued | None:
        """The exception to show in place of `error`, if a rescue is what caused it."""
        if isinstance(error, Rescued):
            return error
        if not self._enabled:
            return None
        self._fired()
        if not self.happened and (isinstance(error, MemoryError) or _REFUSED.search(str(error))):
            self.happened = True
            self.lift_limit()
            self._spool.write("rescue", how="refused")
            self._on_signal(True)
        if not self.happened:
            return None
        rescued = Rescued(MESSAGE).with_traceback(error.__traceback__)
        rescued.__context__, rescued.__suppress_context__ = error, True
        return rescued

    def close(self) -> None:
        self.open = False
        self.lift_limit()
        if signal.getsignal(RESCUE_SIGNAL) == self._handle:
            signal.signal(RESCUE_SIGNAL, self._previous or signal.SIG_DFL)


def give_back(error: BaseException | None) -> None:
    """Free what only the stopped functions' locals held, and return it to the system."""
    for _ in range(10):
        if error:
            traceback.clear_frames(error.__traceback__)
            error = error.__context__
    gc.collect()
    with suppress(OSError, AttributeError):  # only glibc has it
        ctypes.CDLL(None).malloc_trim(0)
