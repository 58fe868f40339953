"""What nbguard raises, and how it keeps its own faults away from the user's code."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress


class NbguardError(Exception):
    """Bad input. The message names the cause and is fit to show without a traceback."""


class NbguardWarning(UserWarning):
    """The label on the one line that nbguard prints when it fails itself."""


class Rescued(BaseException):
    """The guarded code was stopped just before memory ran out.

    Like KeyboardInterrupt it is no Exception, so a retry loop in a training library cannot swallow it.
    """


class Faults:
    """Turns nbguard's own failures during one run into a single warning."""

    def __init__(self) -> None:
        self.warned = False

    def warn(self, problem: str) -> None:
        if not self.warned:
            self.warned = True
            # Not warnings.warn: under the user's "error" filter that would raise in their cell.
            with suppress(Exception):
                print(f"{NbguardWarning.__name__}: {problem}. Your code is not affected.", file=sys.stderr)

    @contextmanager
    def contained(self, doing: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.warn(f"nbguard could not {doing} ({type(error).__name__}: {error})")
