"""What the recorder does to the run's processes: steer Linux's choice of victim and, if asked, rescue the kernel."""

from __future__ import annotations

import os
import resource
import signal
import time
from contextlib import suppress

from ..trace.spool import RESCUE_FILE, Spool
from ..units import GIB, MIB
from .procfs import read
from .stacks import Stacks
from .tree import Emit, Member, Tree

REACTION_S = 0.015  # from crossing the line to everything being paused; see benchmarks/rescue.py
REARM_S = 1.0


class Victims:
    """Makes Linux kill a worker before the kernel. Small helpers are left alone: killing one frees nothing."""

    def __init__(self, tree: Tree) -> None:
        self._tree = tree
        self._original = read(f"/proc/{tree.root}/oom_score_adj")
        self._raised: set[int] = set()

    def update(self) -> None:
        self._raised &= self._tree.members.keys()
        for pid, member in self._tree.members.items():
            if not member.before and pid not in self._raised and member.memory.anon_bytes > 32 * MIB:
                self._raised.add(pid)
                self._change(pid, self._original, b"1000\n")

    def restore(self) -> None:
        for pid, member in self._tree.members.items():
            if not member.before:  # a small process may have inherited the score
                self._change(pid, b"1000\n", self._original)

    def _change(self, pid: int, expected: bytes, score: bytes) -> None:
        path = f"/proc/{pid}/oom_score_adj"
        if score and read(path) == expected:  # any other value is the user's choice
            with suppress(OSError), open(path, "wb", buffering=0) as file:
                file.write(score)


class Rescuer:
    """Stops the work just before the limit.

    Sampling cannot stop one large C call in the kernel, since Python handles signals between calls. So the kernel's
    RLIMIT_DATA follows the headroom, and such a call fails with an exception instead.
    """

    def __init__(self, tree: Tree, stacks: Stacks, spool: Spool, emit: Emit, kernel_signal: int | None) -> None:
        self._tree, self._stacks, self._spool, self._emit = tree, stacks, spool, emit
        self._signal = kernel_signal
        self._original: tuple[int, int] | None = None
        self._ceiling_bytes = 0
        self._previous: tuple[float, int] | None = None
        self._floor_bytes = 0
        self._fired_s = -REARM_S
        self._armed = kernel_signal is None  # a kernel arms it for each cell
        if kernel_signal:
            with suppress(OSError, AttributeError):
                self._original = resource.prlimit(tree.root, resource.RLIMIT_DATA)

    def arm(self) -> None:
        self._armed, self._previous, self._ceiling_bytes, self._fired_s = True, None, 0, -REARM_S

    def disarm(self) -> None:
        self._armed, self._ceiling_bytes = False, 0
        for member in self._tree.members.values():
            if member.pid == self._tree.root or not member.before:
                self.release(member)

    def release(self, member: Member) -> None:
        """Children inherit the kernel's lowered limit, and must not keep it."""
        if self._original:
            with suppress(OSError):
                resource.prlimit(member.pid, resource.RLIMIT_DATA, self._original)

    def update(self, used_bytes: int, limit_bytes: int) -> None:
        if not self._armed:
            return
        now_s = time.monotonic()
        if self._previous is None:
            self._previous, self._floor_bytes = (now_s, used_bytes), used_bytes
        rate = max(0, used_bytes - self._previous[1]) / max(now_s - self._previous[0], 0.005)
        self._previous = now_s, used_bytes
        self._floor_bytes = min(self._floor_bytes, used_bytes)
        if now_s - self._fired_s < REARM_S:
            return
        margin_bytes = min(max(32 * MIB, limit_bytes // 40), 2 * GIB, limit_bytes // 8)
        headroom_bytes = limit_bytes - used_bytes
        # A cell that starts beyond the line may be the one that frees memory: stop it only if it grows.
        if headroom_bytes < margin_bytes + rate * REACTION_S and used_bytes > self._floor_bytes + 4 * MIB:
            self._fire()
            self._fired_s, self._floor_bytes = time.monotonic(), used_bytes
        else:
            self._set_ceiling(max(headroom_bytes - margin_bytes // 2, margin_bytes // 2))

    def _set_ceiling(self, allowance_bytes: int) -> None:
        kernel = self._tree.members.get(self._tree.root)
        if self._original is None or kernel is None:
            return
        soft, hard = self._original
        ceiling_bytes = kernel.memory.reserved_bytes + allowance_bytes
        if abs(ceiling_bytes - self._ceiling_bytes) > MIB:
            self._ceiling_bytes = ceiling_bytes
            lowered = ceiling_bytes if soft == resource.RLIM_INFINITY else min(soft, ceiling_bytes)
            with suppress(OSError):
                resource.prlimit(kernel.pid, resource.RLIMIT_DATA, (lowered, hard))

    def _fire(self) -> None:
        tree = self._tree
        kernel = tree.members.get(tree.root) if self._signal else None
        # A shell would take a paused terminal program for a suspended job.
        paused = [kernel] if kernel and not kernel.status.terminal else []
        workers = [member for member in tree.members.values() if not member.before]
        try:
            for member in (*workers, *paused):
                tree.send(member, signal.SIGSTOP)
            workers += tree.discover()
            self._emit("rescue", stopped=[member.pid for member in workers])
            with suppress(OSError):
                os.close(os.open(os.path.join(self._spool.scratch, RESCUE_FILE), os.O_CREAT, 0o600))
            if kernel and not paused:
                self._interrupt(kernel)
            for member in sorted((*workers, *paused), key=lambda member: -member.private_bytes)[:2]:
                self._stacks.take(member.pid, "rescue")
        finally:
            for member in workers:
                tree.send(member, signal.SIGKILL)
            if paused:
                self._await_deaths(workers)
                self._interrupt(paused[0])
                tree.send(paused[0], signal.SIGCONT)

    def _interrupt(self, kernel: Member) -> None:
        assert self._signal
        self._tree.send(kernel, self._signal)

    def _await_deaths(self, workers: list[Member]) -> None:
        """Let the kernel wake with the memory free and every SIGCHLD already delivered."""
        import select

        deadline_s = time.monotonic() + 5
        for member in workers:
            if member.pidfd is not None:
                poll = select.poll()
                poll.register(member.pidfd)
                poll.poll(max(0, deadline_s - time.monotonic()) * 1000)
