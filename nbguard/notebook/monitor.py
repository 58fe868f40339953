"""The background thread that follows the trace, draws frames, and notices danger."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from pathlib import Path

from ..diagnosis.forecast import forecast
from ..diagnosis.judge import judge
from ..diagnosis.timeline import Timeline
from ..errors import Faults
from ..probes.forking import ForkFence
from ..report.model import Report
from ..run import Run
from ..trace.reader import TraceReader
from .views import View

POLL_S = 0.2
DANGER_SHARE = 0.85
CALM_CPU_SHARE = 0.003  # drawing holds the GIL, so this is what it takes from the training loop
LONGEST_GAP_S = 10
JUMP_SHARE = 0.03
_fence = ForkFence()


class Monitor:
    def __init__(self, run: Run, faults: Faults, on_danger: Callable[[Report], None], on_loss: Callable[[], None]):
        self._run, self._faults, self._on_danger, self._on_loss = run, faults, on_danger, on_loss
        self._reader = TraceReader(Path(run.trace))
        self.timeline = Timeline(self._reader.header)
        self.lock = threading.RLock()
        self.view: View | None = None
        self.quiet = False  # show nothing until there is danger
        self.endangered = False
        self._opened_s = self._drawn_s = self._cost_s = 0.0
        self._drawn_bytes = 0
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._follow, name="nbguard-view", daemon=True)
        self._thread.start()

    def catch_up(self, until: Callable[[Timeline], object] = lambda _: True, timeout_s: float = 2) -> None:
        deadline_s = time.monotonic() + timeout_s
        with self.lock:
            while True:
                for record in self._reader.read():
                    self.timeline.add(record)
                self.timeline.damaged_lines = self._reader.damaged_lines
                if until(self.timeline) or time.monotonic() > deadline_s or not self._run.recording:
                    return
                time.sleep(0.002)

    def report(self) -> Report:
        with self.lock:
            return Report(judge(self.timeline), [self.timeline])

    def show_in(self, view: View | None, quiet: bool = False) -> None:
        self.view, self.quiet, self.endangered = view, quiet, False
        self._opened_s, self._drawn_s = self._run.spool.now(), time.monotonic()

    def _follow(self) -> None:
        with self._faults.contained("draw the live view"):
            while not self._stopping.wait(POLL_S):
                with self.lock:
                    self.catch_up()
                    if self.view and self.timeline.points and self.timeline.end is None:
                        with _fence:
                            self._consider(self.view)
                if not self._run.recording and not self._stopping.is_set():
                    self._on_loss()
                    return

    def _consider(self, view: View) -> None:
        timeline = self.timeline
        used_bytes, limit_bytes = timeline.points[-1].used_bytes, timeline.limit_bytes or 1
        waited_s, jumped = (
            time.monotonic() - self._drawn_s,
            abs(used_bytes - self._drawn_bytes) > limit_bytes * JUMP_SHARE,
        )
        near = used_bytes > limit_bytes * DANGER_SHARE
        # A frame may be the last, so a large change is drawn sooner, and at once if it is the first sign of danger.
        share = CALM_CPU_SHARE * (10 if jumped and used_bytes > limit_bytes / 2 else 1)
        if waited_s < max(self._cost_s / share, 0 if jumped else 0.5) and (self.endangered or not near):
            return
        began_s = time.thread_time()
        outlook = forecast(timeline)
        if self.quiet and timeline.first and used_bytes - timeline.first.used_bytes < limit_bytes / 100:
            near = False  # not again under every small cell of a kernel that is already full
        if near or (outlook and outlook.warn):
            report, self.endangered = self.report(), True
            view.danger(report)
            self._on_danger(report)
        elif self.endangered or not self.quiet:
            view.calm(timeline, outlook)
        self._drawn_s, self._drawn_bytes = time.monotonic(), used_bytes
        self._cost_s = min(time.thread_time() - began_s, LONGEST_GAP_S * CALM_CPU_SHARE)

    def stop(self) -> None:
        self._stopping.set()
        self._thread.join(2)

    def close(self) -> None:
        self._reader.close()
