"""`with nbguard.guard():`, in a notebook or a script."""

from __future__ import annotations

import os
import sys
from types import TracebackType

from ..errors import Faults, NbguardError
from ..options import VIEWS, Options
from ..report.model import Report
from ..units import parse_size
from . import guarding as runs
from . import host
from .guarding import Guarding, OnDanger


class Guard:
    """A guarded block. Once it has ended, `report` is its report."""

    def __init__(self, options: Options, on_danger: OnDanger | None) -> None:
        self.report: Report | None = None
        self._options, self._on_danger = options, on_danger
        self._guarding: Guarding | None = None

    def __enter__(self) -> Guard:
        cells = getattr(host.current_shell(), "_nbguard_cells", None)
        file, faults = sys._getframe(1).f_code.co_filename, Faults()
        if cells:
            self._guarding = cells.begin(self._options, "block", file, self._on_danger)
        elif runs.current() is None:
            with faults.contained("start recording"):
                self._guarding = Guarding(self._options, "block", faults, self._on_danger, None)
                self._guarding.begin_cell("block", "")
        if self._guarding is None and runs.current() and (self._on_danger or self._options != Options()):
            faults.warn("this code is already guarded, so the inner guard's options are ignored")
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        guarding, self._guarding = self._guarding, None
        if guarding is None or guarding.pid != os.getpid():
            return
        rescued, how = None, "error" if error else "ok"
        with guarding.faults.contained("finish the report"):
            rescued = guarding.rescue.replacement(error) if guarding.rescue and error else None
            how = guarding.end_cell(rescued or error)
        self.report = guarding.close(how, error)
        if rescued and rescued is not error:
            raise rescued from None


def guard(
    limit: str | int | None = None,
    name: str | None = None,
    view: str | None = None,
    rescue: bool = False,
    on_danger: OnDanger | None = None,
    stop_trainer: bool = False,
) -> Guard:
    """Guard a block of code, as `%%guard` does a cell.

    Args:
        limit: Measure against this much RAM ("16G", or bytes) if it is tighter than the real limit.
        name: A name to find the run by.
        view: "widget", "html" or "text". The default suits the front end.
        rescue: Stop the block just before the limit, and raise `nbguard.Rescued`.
        on_danger: Called once with the provisional report, at the first warning or else just before a rescue.
            It runs in the main thread while the block is paused, so it can save the block's state.
        stop_trainer: Have a Trainer checkpoint and stop at its next step when a leak will not let it finish.
    """
    if view not in (None, *VIEWS):
        raise NbguardError(f"view is {view!r}; it must be one of {', '.join(VIEWS)}")
    if on_danger is not None and not callable(on_danger):
        raise NbguardError(f"on_danger must be a function that takes a report, not {on_danger!r}")
    limit_bytes = None if limit is None else parse_size(limit)
    return Guard(Options(limit_bytes, name and str(name), view, bool(rescue), bool(stop_trainer)), on_danger)
