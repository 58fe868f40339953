"""What nbguard raises, and how it keeps its own faults away from the user's code."""

from __future__ import annotations

import sys
from collections.abc import Callable
from contextlib import suppress
from types import TracebackType

from .unpatched import os

DEBUG_MARK = "nbguard fault"


class NbguardError(Exception):
    """Bad input. The message names the cause and is fit to show without a traceback."""


class NbguardWarning(UserWarning):
    """The label on the one line that nbguard prints when it fails itself."""


class Rescued(BaseException):
    """The guarded code was stopped just before memory ran out.

    Like KeyboardInterrupt it is no Exception, so a retry loop in a training library cannot swallow it.
    """

    def _render_traceback_(self) -> list[str]:
        """For IPython, whose own traceback would save the cell's strings in the output. The report has the line."""
        return [f"Rescued: {self}"]


def debugging() -> bool:
    return os.environ.get("NBGUARD_DEBUG", "") not in ("", "0")


def from_signal_handler(error: BaseException) -> bool:
    """Whether the program's signal handler raised this. Python runs one inside whatever code is running, ours too."""
    import signal

    handlers = [getattr(signal.getsignal(number), "__code__", None) for number in signal.valid_signals()]
    step = error.__traceback__
    while step and step.tb_next:
        interrupted, step = step.tb_frame, step.tb_next
        values = list(step.tb_frame.f_locals.values())
        values += [item for value in values if type(value) is tuple for item in value[:4]]
        # A handler is handed the frame that it interrupted.
        if step.tb_frame.f_code in handlers or any(value is interrupted for value in values):
            return True
    return False


class contained:
    """Keeps a fault in the block from going further. NBGUARD_DEBUG=1 prints its traceback."""

    def __init__(self, doing: str, warn: Callable[[str], None] | None = None) -> None:
        self._doing, self._warn = doing, warn

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> bool:
        if not isinstance(error, Exception) or (not isinstance(error, RecursionError) and from_signal_handler(error)):
            return False
        with suppress(Exception):
            if debugging() and not isinstance(error, (MemoryError, RecursionError)):  # those are the program's doing
                from traceback import format_exception

                say(f"{DEBUG_MARK} in process {os.getpid()}, trying to {self._doing}:")
                say("".join(format_exception(error)))
            if self._warn:
                self._warn(f"nbguard could not {self._doing} ({type(error).__name__}: {error})")
        return True


def say(text: str) -> None:
    """Not warnings.warn: under the user's "error" filter that would raise in their cell."""
    with suppress(OSError, ValueError):  # the program has closed its stderr
        if sys.stderr:
            sys.stderr.write(text + "\n")
            sys.stderr.flush()


class Faults:
    """Turns nbguard's own failures during one run into a single warning."""

    def __init__(self) -> None:
        self.warned = False

    def warn(self, problem: str) -> None:
        if not self.warned:
            self.warned = True
            say(f"{NbguardWarning.__name__}: {problem}. Your code is not affected.")

    def contained(self, doing: str) -> contained:
        return contained(doing, self.warn)
