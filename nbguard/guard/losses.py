"""Notices a lost worker while the cell goes on. Memory is calm after a kill, so the curve alone would hide it."""

from __future__ import annotations

from ..unpatched import time
from .idle_workers import IdleWorkers
from .monitor import Monitor

LONGEST_GAP_S = 2


class Losses:
    def __init__(self, monitor: Monitor, cpu_share: float) -> None:
        self._monitor, self._cpu_share = monitor, cpu_share
        self._idle_workers, self._idle_pids = IdleWorkers(), set[int]()
        self._due_s, self._ooms = 0.0, 0
        self.killed_for_memory = self.pool_waits = False

    def update(self) -> bool:
        """Returns whether there is news."""
        timeline, before = self._monitor.timeline, (self.killed_for_memory, self.pool_waits)
        if not (timeline.ooms or any(process.code and process.code < 0 for process in timeline.processes)):
            return False
        if time.monotonic() < self._due_s and len(timeline.ooms) == self._ooms:
            return False
        from ..diagnosis.lost_task import lost_task, workers_in_doubt  # on demand, as in report/judge.py
        from ..diagnosis.process_failures import endings

        began_s, self._ooms = time.thread_time(), len(timeline.ooms)
        if timeline.ooms and not self.killed_for_memory:
            self.killed_for_memory = any(ending.oom for ending in endings(timeline))
        if (idle_pids := self._idle_workers.among(workers_in_doubt(timeline))) != self._idle_pids:
            self._idle_pids = idle_pids
            self._monitor.note("idle", pids=sorted(idle_pids))
        self.pool_waits = lost_task(timeline) is not None
        self._due_s = time.monotonic() + min((time.thread_time() - began_s) / self._cpu_share, LONGEST_GAP_S)
        return (self.killed_for_memory, self.pool_waits) != before
