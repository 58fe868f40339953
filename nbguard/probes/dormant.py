"""What stands in for a probe under `%load_ext` alone: a crash dump, and a thread that sleeps until the alarm.

It wraps nothing that the program calls, and follows forks. New interpreters get none.
"""

from __future__ import annotations

import _thread
import faulthandler
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from ..errors import contained
from ..trace.spool import Spool
from ..trace.threads import QuietThread, sleep_until_woken, wake_thread
from ..unpatched import os
from . import child_processes
from .census.schedule import write_at_rest
from .crash_dump import crash_dump
from .forking import OneThreadWarning, fork_fence
from .patches import Patches
from .probe import Probe

_dormant: list[DormantProbe] = []
_fence = fork_fence()


class DormantProbe:
    def __init__(self, spool: Spool, on_user_file: Callable[[str], None], on_wake: Callable[[], None]) -> None:
        """`on_wake` is called in this process alone, from another thread, once it has a probe."""
        self.spool, self.patches = spool, Patches()
        self.awake: Probe | None = None
        self._on_user_file = on_user_file
        self._on_wake: Callable[[], None] | None = on_wake
        self._namespace: Mapping[str, object] | None = None
        self._at_rest: dict[str, Any] | None = None
        self._role: str | None = None
        self._was_forked = False
        self._warning = OneThreadWarning()
        self._thread: QuietThread | None = None
        self._thread_id = 0

    def start(self, namespace: Mapping[str, object]) -> None:
        self._namespace = namespace
        _dormant.append(self)
        self.patches.replace(faulthandler, "is_enabled", crash_dump.is_enabled_by_program)
        self._begin()

    def _begin(self) -> None:
        crash_dump.enable(self.spool)
        self._warning.silence()
        self._thread, self._thread_id = None, 0
        if sys.platform == "linux":
            with suppress(RuntimeError):  # no thread can be started
                self._thread = QuietThread(self._sleep)

    def note_holders(self, namespace: Mapping[str, object]) -> None:
        """What a census after the alarm is compared with."""
        self._at_rest = write_at_rest(self.spool, namespace, forked=False)

    def _sleep(self) -> None:
        self._thread_id = _thread.get_native_id()
        if self not in _dormant or not self.spool.write("sleeper", pid=os.getpid(), thread=self._thread_id):
            return
        while self in _dormant and not (gauge := self.spool.read_gauge()).alarm:
            if self._was_forked and not gauge.limit_bytes:  # the recording is over, and this process lives on
                self._withdraw()
                return
            sleep_until_woken()
        with _fence:
            if self in _dormant and gauge.alarm:
                self.awake = Probe(self.spool, None if self._was_forked else self._on_user_file)
                self.awake.take_over(self._was_forked, self._role, self._namespace, self._at_rest)
                if self._on_wake:
                    self._on_wake()

    def forked(self) -> None:
        self._on_wake = self._namespace = self._at_rest = self._thread = None
        if self.awake:  # which follows the fork by itself
            return
        self._was_forked = True
        self.spool.write("hello", pid=os.getpid(), ppid=os.getppid(), command=" ".join(sys.orig_argv), forked=True)
        self._role = child_processes.note_unhooked_fork(self.spool)
        self._begin()

    def stop(self) -> None:
        with _fence:
            if self not in _dormant:
                return
            _dormant.remove(self)
        if self._thread:
            wake_thread(os.getpid(), self._thread_id)
            self._thread.join(0.5)
        try:
            if self.awake:
                self.awake.stop()
        finally:
            self._withdraw()

    def _withdraw(self) -> None:
        if self in _dormant:
            _dormant.remove(self)
        self.patches.undo()
        crash_dump.disable()
        self._warning.restore()


def _in_child() -> None:
    for probe in _dormant:
        with contained("follow a fork"):
            probe.forked()


os.register_at_fork(after_in_child=_in_child)
