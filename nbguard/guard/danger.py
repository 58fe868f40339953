"""Calls the user's `on_danger` once, in the main thread, so that the guarded code is paused meanwhile."""

from __future__ import annotations

import signal
import threading
import traceback
from collections.abc import Callable

from ..errors import from_signal_handler, say
from ..probes.exceptions import error_fields
from ..report.model import Report
from ..trace.spool import Spool
from .handlers import Handler
from .monitor import Monitor
from .recording import RESCUE_SIGNAL

DANGER_SIGNAL = RESCUE_SIGNAL + 1 if hasattr(signal, "SIGRTMIN") else signal.SIGUSR1


class DangerCall:
    def __init__(self, callback: Callable[[Report], object], monitor: Monitor, spool: Spool, main_thread: bool) -> None:
        self._callback, self._monitor, self._spool = callback, monitor, spool
        self._handler = Handler(DANGER_SIGNAL, lambda *_: self.call()) if main_thread else None
        self._due = False

    def arm(self) -> None:
        self._due = True

    def disarm(self) -> None:
        self._due = False

    def request(self) -> None:
        """From the monitor's thread."""
        if self._handler is None:
            self.call()
        elif self._due and self._handler.in_place:
            signal.pthread_kill(threading.main_thread().ident or 0, DANGER_SIGNAL)

    def call(self) -> None:
        due, self._due = self._due, False
        if not due:
            return
        try:
            self._monitor.catch_up()
            self._callback(self._monitor.report())
        except Exception as error:
            if from_signal_handler(error):
                raise
            # It was meant to save something, so its user has to know. The guarded code goes on.
            say(f"nbguard: on_danger failed.\n{''.join(traceback.format_exception(error))}".rstrip())
            self._spool.write("callback", error="{type}: {message}".format_map(error_fields(error) or {}))

    def close(self) -> None:
        if self._handler:
            self._handler.give_back()
