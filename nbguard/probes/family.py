"""Hooks in the standard library: what a worker is for, why it failed, who signalled it, and how it exited."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from .exceptions import record_error
from .patches import hide_frame

if TYPE_CHECKING:
    from .probe import Probe

_RANK_NAMES = ("rank", "local_rank", "global_rank", "index", "ordinal")


class _ReturnCode:
    """Notes exit codes as a parent stores them: before Linux 6.15, nobody else can be sure to see them.

    It has no __get__, so reading the attribute is unchanged, and so is every object once it is removed.
    """

    def __init__(self, probe: Probe) -> None:
        self._probe = probe

    def __set__(self, child: Any, code: int | None) -> None:
        vars(child)["returncode"] = code
        if code and isinstance(getattr(child, "pid", None), int):
            self._probe.saw_failure |= code < 0
            self._probe.spool.write("exit", pid=child.pid, code=code)


def watch_signals(probe: Probe) -> None:
    def sent(target: int, number: int) -> None:
        if number and target:
            probe.write("signal", target=abs(target), signal=int(number))

    probe.patches.observe(os, "kill", sent)
    probe.patches.observe(os, "killpg", sent)  # a group's id is its leader's PID


def watch_exit_codes(probe: Probe, popen: type) -> None:
    probe.patches.replace(popen, "returncode", _ReturnCode(probe))


def watch_uncaught(probe: Probe) -> None:
    probe.patches.observe(sys, "excepthook", lambda kind, error, traceback: record_error(probe.spool, error))


def watch_returned(probe: Probe, carrier: type) -> None:
    """A pool sends a task's exception to its parent, which may raise another task's first."""
    probe.patches.observe(carrier, "__init__", lambda self, error, tb: record_error(probe.spool, error, fatal=False))


def watch_feeder(probe: Probe, queue: type) -> None:
    """A DataLoader worker that cannot get shared memory only prints it, and its owner then times out."""
    probe.patches.observe(queue, "_on_queue_feeder_error", lambda error, _: record_error(probe.spool, error, False))


def watch_workers(probe: Probe, base_process: type) -> None:
    probe.patches.observe(base_process, "_bootstrap", lambda process, *_, **__: _worker_starts(probe, process))


def _rank_argument(target: Any, args: tuple[object, ...]) -> int | None:
    if getattr(target, "__module__", None) == "torch.multiprocessing.spawn":
        rank = args[1]
    else:
        code = getattr(target, "__code__", None)
        rank = args[0] if args and code and code.co_argcount and code.co_varnames[0] in _RANK_NAMES else None
    return rank if type(rank) is int else None


def _worker_starts(probe: Probe, process: Any) -> None:
    target, args = getattr(process, "_target", None), getattr(process, "_args", ())
    module = getattr(target, "__module__", None) or ""
    role = "loader" if module.startswith("torch.utils.data") else "other" if "managers" in module else "worker"
    method = "spawn" if "multiprocessing.spawn" in sys.modules and not probe.was_forked else "fork"
    method = getattr(process, "_start_method", None) or method
    probe.role = role
    probe.write("identity", role=role, rank=_rank_argument(target, args), start_method=method)
    process.run = _reporting(probe, process.run)
    if role == "loader":
        _keep_fault_dump(probe)
    else:
        probe.tracer.start(current_thread=True)


def _reporting(probe: Probe, run: Callable[[], None]) -> Callable[[], None]:
    def reporting() -> None:
        try:
            run()
        except BaseException as error:
            hide_frame(error)
            with suppress(Exception):
                record_error(probe.spool, error)
            raise
        finally:
            with suppress(Exception):
                probe.sampler.flush()

    return reporting


def _keep_fault_dump(probe: Probe) -> None:
    """A DataLoader worker replaces the handlers of fatal signals. Go in front of its own, which still run."""
    handling = sys.modules["torch.utils.data._utils.signal_handling"]
    probe.patches.observe(handling, "_set_worker_signal_handlers", probe.faults.disable)
    probe.patches.observe(handling, "_set_worker_signal_handlers", probe.faults.enable, after=True)
