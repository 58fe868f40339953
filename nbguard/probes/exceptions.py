"""Turns an exception into a record."""

from __future__ import annotations

import os
from traceback import walk_tb

from ..trace.frames import describe, shortened
from ..trace.spool import Spool

_MESSAGE_CHARS = 6000


def _text(error: BaseException) -> str:
    try:
        text = str(error)
    except Exception:
        return "<unprintable>"
    half = _MESSAGE_CHARS // 2
    return text if len(text) <= _MESSAGE_CHARS else f"{text[:half]}\n...\n{text[-half:]}"


def _behind(error: BaseException) -> BaseException | None:
    return error.__cause__ or (None if error.__suppress_context__ else error.__context__)


def record_error(spool: Spool, error: BaseException, fatal: bool = True) -> None:
    if isinstance(error, SystemExit):  # torch.multiprocessing exits while handling the real one
        if error.code in (0, None) or not error.__context__:
            return
        error = error.__context__
    steps = [
        (frame.f_code.co_filename, line or 0, frame.f_code.co_name) for frame, line in walk_tb(error.__traceback__)
    ]
    message, earlier = _text(error), _behind(error)
    for _ in range(3):
        if earlier:
            message += f"\nCaused by {type(earlier).__name__}: {_text(earlier)}"
            earlier = _behind(earlier)
    name = "MemoryError" if isinstance(error, MemoryError) else type(error).__name__
    frames = shortened([describe(*step) for step in reversed(steps)])
    spool.write("error", pid=os.getpid(), type=name, message=message, frames=frames, fatal=fatal)
