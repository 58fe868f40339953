"""Returns the memory of stopped code to Linux. glibc keeps freed small blocks while one above them is in use."""

from __future__ import annotations

import ctypes
import gc
import traceback
from contextlib import suppress

from ..probes.ledger import anon_bytes
from ..units import MIB

_owed_above: list[int] = []  # set by a rescue whose memory is still held: the size at which that has been returned


def _trim() -> None:
    with suppress(AttributeError):  # only glibc has it
        ctypes.CDLL(None).malloc_trim(0)


def release_locals(error: BaseException | None) -> None:
    """Free what only the stopped functions' locals held."""
    for _ in range(10):
        if error is not None:
            for frame, _line in traceback.walk_tb(error.__traceback__):
                with suppress(RuntimeError):  # it is still running
                    frame.clear()
                    # Up to Python 3.12, showing the traceback leaves a copy of the locals. This brings it up to date.
                    frame.f_locals  # noqa: B018
            error = error.__context__
    _trim()


def give_back(error: BaseException | None, before_bytes: int) -> None:
    """Free what can be freed now, and remember to return the rest. `before_bytes` is the size when the code began."""
    enough_bytes = before_bytes + max(32 * MIB, (anon_bytes() - before_bytes) // 4)
    _owed_above[:] = [min([enough_bytes, *_owed_above])]
    release_locals(error)
    gc.collect()
    trim_if_owed()


def trim_if_owed() -> None:
    """Between statements and cells: the user may have deleted the variable that held the rest."""
    if _owed_above:
        _trim()
        if anon_bytes() < _owed_above[0]:
            _owed_above.clear()
