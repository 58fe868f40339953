"""The states of a run, with its one way in and its one way out. Every kind of guard is a `Run`.

NEW ──open──► IDLE ──begin──► RUNNING ──end──► IDLE ──close──► CLOSED

`close` works from any state, also after an interrupt or a fault, and takes back whatever `open` had got to.
"""

from __future__ import annotations

import atexit
from collections.abc import Callable
from contextlib import ExitStack
from enum import Enum, auto

from ..errors import Faults
from ..options import Options
from ..unpatched import os
from .recording import Recording


class State(Enum):
    NEW = auto()
    IDLE = auto()  # recording, with no guarded code in progress
    RUNNING = auto()
    CLOSED = auto()


_current: list[Run] = []


def current() -> Run | None:
    """The open run of this process. A forked child has none."""
    return _current[0] if _current and _current[0].pid == os.getpid() else None


class Run:
    """A subclass says what it attaches, and what it does at each step. Only this class changes the state."""

    def __init__(self, options: Options, faults: Faults) -> None:
        self.options, self.faults, self.pid = options, faults, os.getpid()
        self.recording = Recording(options)
        self._state = State.NEW
        self._attached = ExitStack()  # undone before the recorder is stopped
        self._kept = ExitStack()  # undone last, after the report

    @property
    def state(self) -> State:
        return self._state

    def open(self) -> bool:
        """Returns False, after a warning, if the code has to go unguarded."""
        assert self._state is State.NEW
        try:
            with self.faults.contained("start recording"):
                self._attach()
                self._state = State.IDLE
                _current[:] = [self]
                atexit.register(self.close)
        finally:
            if self._state is State.NEW:
                self.close()
        return self._state is State.IDLE

    def begin(self) -> bool:
        """The guarded code is about to run. If that cannot be prepared, the run is closed."""
        ready = False
        if self._state is State.IDLE:
            try:
                with self.faults.contained("start recording"):
                    self._state = State.RUNNING
                    self._on_begin()
                    ready = True
            finally:  # an interrupt here must not leave a guard that nothing will end
                if not ready:
                    self.close()
        return ready

    def end(self) -> None:
        if self._state is State.RUNNING:
            self._state = State.IDLE
            with self.faults.contained("note the end of the code"):
                self._on_end()

    def flush(self) -> None:
        """Wait until the trace has all that has happened so far."""

    def close(self) -> None:
        """Leave the process as it was found, and report."""
        if self._state is State.CLOSED or self.pid != os.getpid():
            return
        opened = self._state is not State.NEW and self.recording.following
        with ExitStack() as steps:  # each is taken even if a second interrupt ends the one before; the last comes first
            steps.callback(self._step, "clean up", self._kept.close)
            steps.callback(self._step, "finish the report", self._conclude if opened else self.recording.discard)
            steps.callback(self._step, "stop recording", self._stop_recording)
            steps.callback(self._step, "remove its probes", self._attached.close)
            steps.callback(self._mark_closed)
            self.end()

    def _mark_closed(self) -> None:
        self._state = State.CLOSED
        _current[:] = [run for run in _current if run is not self]
        atexit.unregister(self.close)

    def _step(self, doing: str, step: Callable[[], object]) -> None:
        with self.faults.contained(doing):
            step()

    def _stop_recording(self) -> None:
        if problem := self.recording.stop(*self._last_records()):
            self.faults.warn(problem)

    def _conclude(self) -> None:
        self._report()
        self.recording.prune()

    def _attach(self) -> None:
        """Start the recorder and whatever else is needed, and put the way to undo each on one of the two stacks."""
        raise NotImplementedError

    def _on_begin(self) -> None:
        raise NotImplementedError

    def _on_end(self) -> None:
        pass

    def _last_records(self) -> tuple[dict[str, object], dict[str, object] | None]:
        """The fields of the `end` record, and of the code's own `error` if it had one."""
        raise NotImplementedError

    def _report(self) -> None:
        raise NotImplementedError
