"""The kernel's side of a rescue: turns the recorder's signal, or a refused allocation, into one clear exception."""

from __future__ import annotations

import dis
import signal
import sys
from contextlib import suppress
from enum import Enum, auto
from types import FrameType

from ..errors import Rescued, contained
from ..probes.exceptions import behind, error_fields
from ..probes.ledger import anon_bytes
from ..probes.reach import Scope
from ..trace import ceilings, machine
from ..trace.frames import is_user_file
from ..unpatched import os, time
from . import heap
from .ceiling import Ceiling
from .danger import DangerCall
from .handlers import Handler
from .monitor import Monitor
from .pools_and_threads import in_user_code, stop_pools, stop_threads
from .recording import RESCUE_SIGNAL, Recording

MESSAGE = "nbguard stopped this code just before host RAM ran out. The kernel and its variables are intact."
DEATHS_TIMEOUT_S = 5
_RAISES = (dis.opmap["RAISE_VARARGS"], dis.opmap["RERAISE"])


class _State(Enum):
    OFF = auto()
    ARMED = auto()
    STOPPING = auto()  # inside the signal's handler
    OWED = auto()  # the signal came between two statements or in a clean-up, so the next statement raises


def _is_refusal(error: BaseException | None) -> bool:
    """Whether native code failed to get host RAM that Linux would have promised it, here or behind this error."""
    from ..diagnosis.clues import clues_in  # on demand, as in report/judge.py

    for _ in range(5):
        if error is None or (step := error.__traceback__) is None:
            break
        while step.tb_next:
            step = step.tb_next
        native = step.tb_frame.f_code.co_code[step.tb_lasti] not in _RAISES
        about_a_value = isinstance(error, ValueError | LookupError | TypeError)
        if native and not about_a_value and (fields := error_fields(error)):
            for clue in clues_in("{type}: {message}".format_map(fields))[:1]:
                machine_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
                if clue.cause == "host-oom":  # another error may be the clean-up's, as when torch.save closes its file
                    return (clue.asked_bytes or 0) <= machine_bytes
        error = behind(error)
    return False


class Rescue:
    def __init__(self, recording: Recording, monitor: Monitor, danger_call: DangerCall | None) -> None:
        self._recording, self._monitor, self._danger_call = recording, monitor, danger_call
        self._state = _State.OFF
        self.happened = False  # in the latest cell
        self._began, self._threads = machine.moment(), set[int]()
        self._before_bytes = 0
        self._ceiling = Ceiling()
        self._handler = Handler(RESCUE_SIGNAL, self._handle)

    def arm(self, scope: Scope | None) -> None:
        self._began, self._threads = machine.moment(), set(sys._current_frames().keys())
        self._state, self.happened, self._before_bytes = _State.ARMED, False, anon_bytes()
        self._recording.spool.write("arm", moment=self._began)
        self._recording.wake()
        with self._monitor.lock:
            self._monitor.catch_up(lambda timeline: timeline.points, timeout_s=0.5)
            self.follow_headroom()
        self._ceiling.expect(scope)

    def disarm(self) -> None:
        if self._state is not _State.OFF:
            self._state = _State.OFF
            self._ceiling.remove()
            self._recording.spool.write("disarm")
            self._recording.wake()

    def expect(self, scope: Scope) -> None:
        """A top-level statement is about to run."""
        if self._state is _State.OWED:
            self._state = _State.ARMED
            raise Rescued(MESSAGE)
        if self._state is _State.ARMED:
            self._before_bytes = min(self._before_bytes, anon_bytes())  # a rerun begins by freeing what it left
            self._ceiling.expect(scope)

    def follow_headroom(self) -> None:
        """The kernel may have all that the run's processes share: a worker may exit at any moment."""
        timeline = self._monitor.timeline
        if not (timeline.points and timeline.limit_bytes and self._recording.alive):
            return self._ceiling.set_share(None)
        point, limit_bytes = timeline.points[-1], timeline.limit_bytes
        others_bytes = max(0, point.used_bytes - (sum(point.row[1::5]) << 10))
        return self._ceiling.set_share(max(1, limit_bytes - ceilings.margin_bytes(limit_bytes) // 2 - others_bytes))

    def _handle(self, number: int, frame: FrameType | None) -> None:
        self._ceiling.give_way()
        try:
            if self._state not in (_State.ARMED, _State.OWED):
                return
            self._state, self.happened = _State.STOPPING, True
            try:
                self._clear_up()
            finally:
                self._state = _State.ARMED
        finally:
            self._ceiling.resume()
        if frame and not is_user_file(frame.f_code.co_filename) and _is_refusal(sys.exc_info()[1]):
            # The code is stopping already. A clean-up that is cut short can abort the kernel, as torch.save's does.
            self._state = _State.OWED
            return
        if in_user_code(frame):
            raise Rescued(MESSAGE) from None
        # The cell awaits, and an exception here would end the event loop. ipykernel cancels the cell on SIGINT.
        self._state, interrupt = _State.OWED, signal.getsignal(signal.SIGINT)
        if callable(interrupt) and interrupt is not signal.default_int_handler:
            interrupt(signal.SIGINT, frame)

    def _clear_up(self) -> None:
        with contained("stop the cell's threads"):
            stop_threads(self._threads)
        deadline_s = time.monotonic() + DEATHS_TIMEOUT_S
        while time.monotonic() < deadline_s:
            with suppress(Exception):  # the program's SIGCHLD handler reports the deaths, as a DataLoader's does
                if self._workers_are_gone():
                    break
            with suppress(Exception):
                time.sleep(0.002)
        with suppress(Exception), contained("stop the cell's pools"):
            stop_pools(self._began)
        if self._danger_call:
            self._danger_call.call()

    def _workers_are_gone(self) -> bool:
        self._monitor.catch_up()
        rescues = [rescue for rescue in self._monitor.timeline.rescues if rescue.how == "stopped"]
        if not rescues:
            return not self._recording.alive
        return not any(map(machine.start_time, rescues[-1].stopped))

    def replacement(self, error: BaseException) -> Rescued | None:
        if isinstance(error, Rescued):
            self._make_room(error)
            return error
        stood = self._ceiling.stands
        self._ceiling.give_way()
        try:
            if not self.happened and stood and _is_refusal(error):
                self.happened = True
                self._recording.spool.write("rescue", how="refused")
                if self._danger_call:
                    self._danger_call.call()
        finally:
            self._ceiling.resume()
        if not self.happened:
            return None
        self._make_room(error)
        rescued = Rescued(MESSAGE).with_traceback(error.__traceback__)
        rescued.__context__, rescued.__suppress_context__ = error, True
        return rescued

    def _make_room(self, error: BaseException) -> None:
        """Showing the traceback takes memory too, and the run is at its limit."""
        self.disarm()
        heap.release_locals(error)

    def give_back(self, error: BaseException | None) -> None:
        if self.happened:
            heap.give_back(error, self._before_bytes)

    def close(self) -> None:
        self._ceiling.close()
        self._handler.give_back()
