"""Follows the user's own lines in short bursts, so that growth is charged to the right one.

Sampling cannot do it: a leaking loop spends nearly all its time on other lines. Each burst ends when it has cost
BUDGET_S, so a hot loop runs at full speed again within milliseconds.
"""

from __future__ import annotations

import sys
import threading
from contextlib import suppress
from time import perf_counter
from types import CodeType, FrameType
from typing import Any

from ..trace.frames import is_user_file
from .ledger import Ledger, Site

BUDGET_S = 0.008
LONGEST_S = 20.0
_CALL_COST_S = 4e-7


def site_of(frame: FrameType | None) -> Site | None:
    while frame and not is_user_file(frame.f_code.co_filename):
        frame = frame.f_back
    return (frame.f_code.co_filename, frame.f_lineno or 0, frame.f_code.co_name) if frame else None


def is_function(code: CodeType) -> bool:
    """As against a cell or module, whatever IPython has named it."""
    return bool(code.co_flags & 1)  # CO_OPTIMIZED


def _compiles_python() -> bool:
    """torch.compile rewrites the frames that a tracer watches."""
    counters = getattr(sys.modules.get("torch._dynamo.utils"), "counters", None)
    return bool(counters and counters.get("frames"))


class Tracer:
    def __init__(self, ledger: Ledger) -> None:
        self.ledger = ledger
        self.active = False
        self.closed = False
        self.began_s = self.ended_s = self.spent_s = 0.0

    def start(self, current_thread: bool) -> None:
        if not (self.active or self.closed or _compiles_python()):
            self.began_s, self.spent_s = perf_counter(), 0.0
            with suppress(Exception):
                self._attach(current_thread)

    def covers(self, thread: int | None) -> bool:
        return self.active

    def expire(self) -> None:
        if self.active and (perf_counter() - self.began_s > LONGEST_S or _compiles_python()):
            self.stop()

    def stop(self) -> None:
        self.active, self.ended_s = False, perf_counter()
        with suppress(Exception):
            self._detach()

    def close(self) -> None:
        self.closed = True
        self.stop()

    def _begin(self, frame: FrameType | None) -> None:
        self.ledger.settle(traced=False)
        self.ledger.site, self.active = site_of(frame), True

    def _move(self, frame: FrameType | None) -> None:
        began_s = perf_counter()
        try:
            self.ledger.enter(site_of(frame))
        except Exception:  # MemoryError, RecursionError: they are for the user's next line to meet
            self.spent_s = BUDGET_S
        self.spent_s += perf_counter() - began_s + 1e-6
        if self.spent_s > BUDGET_S:
            self.stop()

    def _attach(self, current_thread: bool) -> None:
        raise NotImplementedError

    def _detach(self) -> None:
        raise NotImplementedError


class MonitoringTracer(Tracer):
    """Python 3.12 and later: covers every thread, and leaves library code at full speed."""

    def __init__(self, ledger: Ledger) -> None:
        super().__init__(ledger)
        self._monitoring: Any = getattr(sys, "monitoring")  # noqa: B009
        self._tool: int | None = None
        self._watched: list[CodeType] = []

    def _attach(self, current_thread: bool) -> None:
        monitoring, events = self._monitoring, self._monitoring.events
        tool = next(tool for tool in (4, 3) if monitoring.get_tool(tool) is None)
        monitoring.use_tool_id(tool, "nbguard")
        self._tool = tool
        callbacks = {events.PY_START: self._on_start, events.LINE: self._on_line}
        for event, callback in {**callbacks, events.PY_RETURN: self._on_leave, events.PY_YIELD: self._on_leave}.items():
            monitoring.register_callback(tool, event, callback)
        tops = sys._current_frames()
        try:
            self._follow_running([tops.get(threading.main_thread().ident or 0), *tops.values()])
        finally:
            tops.clear()  # it holds this frame too: a cycle that would keep the user's locals alive until the next gc
        monitoring.set_events(tool, events.PY_START)

    def _follow_running(self, frames: list[FrameType | None]) -> None:
        self._begin(next(filter(site_of, frames), None))
        for frame in frames:
            while frame:
                self._on_start(frame.f_code, 0)
                frame = frame.f_back

    def _on_start(self, code: CodeType, offset: int) -> object:
        if not is_user_file(code.co_filename):
            return self._monitoring.DISABLE
        with suppress(Exception):
            if not self._monitoring.get_local_events(self._tool, code):
                events = self._monitoring.events
                self._watched.append(code)
                self._monitoring.set_local_events(self._tool, code, events.LINE | events.PY_RETURN | events.PY_YIELD)
        return None

    def _on_line(self, code: CodeType, line: int) -> None:
        self._move(sys._getframe(1))

    def _on_leave(self, code: CodeType, offset: int, value: object) -> None:
        self._move(sys._getframe(1).f_back)

    def _detach(self) -> None:
        tool, self._tool = self._tool, None
        if tool is not None:
            self._monitoring.set_events(tool, 0)
            while self._watched:
                self._monitoring.set_local_events(tool, self._watched.pop(), 0)
            self._monitoring.free_tool_id(tool)


class SettraceTracer(Tracer):
    """Python 3.10 and 3.11: one thread, and only where no debugger or coverage tool traces it."""

    _asked = False
    _thread: int | None = None

    def covers(self, thread: int | None) -> bool:
        return self.active and thread == self._thread

    def _attach(self, current_thread: bool) -> None:
        if current_thread:
            self._trace_this_thread()
        elif not self._asked:
            import ctypes

            # Only a thread itself can start its tracing. This has the main thread call __bool__ between two
            # bytecodes; unlike a ctypes callback, that lets a KeyboardInterrupt through.
            self._asked, api = True, ctypes.pythonapi
            api.Py_IncRef(ctypes.py_object(self))
            api.Py_AddPendingCall(api.PyObject_IsTrue, ctypes.py_object(self))

    def __bool__(self) -> bool:
        self._asked = False
        with suppress(Exception):
            self._trace_this_thread()
        return False

    def _trace_this_thread(self) -> None:
        if self.closed or sys.gettrace() not in (None, self._on_call):
            return
        self._thread = threading.get_native_id()
        frame: FrameType | None = sys._getframe(1)
        self._begin(frame)
        while frame:
            if self._follows(frame.f_code):
                frame.f_trace = self._on_event
            frame = frame.f_back
        sys.settrace(self._on_call)

    @staticmethod
    def _follows(code: CodeType) -> bool:
        # Python 3.10 copies a traced function's locals, which would keep its tensors alive after the burst.
        return is_user_file(code.co_filename) and (sys.version_info >= (3, 11) or not is_function(code))

    def _on_call(self, frame: FrameType, event: str, argument: object) -> Any:
        self.spent_s += _CALL_COST_S
        if not self.active or self.spent_s > BUDGET_S:
            self.stop()
            return None
        return self._on_event if self._follows(frame.f_code) else None

    def _on_event(self, frame: FrameType, event: str, argument: object) -> Any:
        if not self.active:
            self._detach()
            frame.f_trace = None
            return None
        self._move(frame.f_back if event == "return" else frame)
        return self._on_event

    def _detach(self) -> None:
        if sys.gettrace() == self._on_call:
            sys.settrace(None)


def new_tracer(ledger: Ledger) -> Tracer:
    return MonitoringTracer(ledger) if hasattr(sys, "monitoring") else SettraceTracer(ledger)
