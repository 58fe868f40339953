"""Hooks in the standard library: what a worker is for, why it failed, who signalled it, and how it exited."""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import partial
from types import FrameType, FunctionType, MethodType
from typing import Any

from ..errors import contained
from ..trace.frames import is_user_file
from ..trace.ranks import Numbering
from ..trace.spool import Spool
from ..unpatched import os, public_os
from .census.frame_locals import locals_of
from .crash_dump import crash_dump
from .environment import STARTUP_FOLDER
from .exceptions import record_error
from .hooks import Hooked
from .inspection import attributes, class_attribute, class_name
from .patches import hide_frame, skipped_by_warnings
from .reach import defined_in, scopes_of


def _note_received(probe: Hooked, pid: int) -> None:
    frame: FrameType | None = sys._getframe(1)
    while frame and not is_user_file(frame.f_code.co_filename):
        frame = frame.f_back
    line = frame and {"file": frame.f_code.co_filename, "line": frame.f_lineno or 0, "user": True}
    probe.spool.write("received", pid=pid, by=os.getpid(), frame=line)


class _ReturnCode:
    """Notes exit codes as a parent stores them: before Linux 6.15, nobody else can be sure to see them.

    It has no __get__, so reading the attribute is unchanged, and so is every object once it is removed.
    """

    def __init__(self, probe: Hooked, received: bool) -> None:
        self._probe, self._received = probe, received

    def __set__(self, child: Any, code: int | None) -> None:
        fields = attributes(child)
        fields["returncode"] = code
        if type(code) is int and code and type(pid := fields.get("pid")) is int:
            with contained("note an exit code"):
                self._probe.spool.write("exit", pid=pid, code=code)
                if self._received:
                    _note_received(self._probe, pid)
                if code < 0 or not self._received:
                    self._probe.failures += 1

    def __delete__(self, child: Any) -> None:
        del attributes(child)["returncode"]


class _Rejoin:
    """Travels to a fork server's worker, and starts its probe when it is unpickled."""

    def __init__(self, token: str) -> None:
        self._token = token

    def __reduce__(self) -> tuple[object, ...]:
        path = os.path.join(STARTUP_FOLDER, "sitecustomize.py")
        code = "import os\nif os.access(__file__, os.R_OK):\n    with open(__file__, 'rb') as file: exec(file.read())"
        return exec, (code, {"__file__": path, "token": self._token})


def watch_signals(probe: Hooked) -> None:
    def sent(target: object = None, number: object = None, *_: object, **__: object) -> None:
        if isinstance(target, int) and isinstance(number, int) and number and target:
            probe.write("signal", target=abs(target), signal=int(number))

    probe.patches.observe(public_os, "kill", sent)
    probe.patches.observe(public_os, "killpg", sent)  # a group's id is its leader's PID


def watch_exit_codes(probe: Hooked, popen: type) -> None:
    probe.patches.replace(popen, "returncode", _ReturnCode(probe, received=False))


def watch_subprocesses(probe: Hooked, popen: type) -> None:
    """Unlike `Process.join`, every way of waiting for a subprocess hands over its status."""
    probe.patches.replace(popen, "returncode", _ReturnCode(probe, received=True))


def watch_fork_server(probe: Hooked, _: type) -> None:
    """A server that is older than the run forks workers without a probe. Each first unpickles this dictionary."""
    spawn = sys.modules["multiprocessing.spawn"]
    original = spawn.get_preparation_data

    @skipped_by_warnings
    def get_preparation_data(name: str) -> dict[str, object]:
        data = original(name)
        if probe.patches.active and sys._getframe(1).f_globals.get("__name__") == "multiprocessing.popen_forkserver":
            data["nbguard"] = _Rejoin(probe.spool.token)
        return data  # type: ignore[no-any-return]

    probe.patches.replace(spawn, "get_preparation_data", get_preparation_data)


def watch_uncaught(probe: Hooked) -> None:
    probe.patches.observe(sys, "excepthook", lambda kind, error, traceback: record_error(probe.spool, error))
    if getattr(sys.excepthook, "__wrapped__", None) is sys.__excepthook__:  # programs compare the two
        probe.patches.replace(sys, "__excepthook__", sys.excepthook)


def watch_returned(probe: Hooked, carrier: type) -> None:
    """A pool sends a task's exception to its parent, which may raise another task's first."""
    probe.patches.observe(carrier, "__init__", lambda self, error, tb: record_error(probe.spool, error, fatal=False))


def watch_feeder(probe: Hooked, queue: type) -> None:
    """A DataLoader worker that cannot get shared memory only prints it, and its owner then times out."""
    probe.patches.observe(queue, "_on_queue_feeder_error", lambda error, _: record_error(probe.spool, error, False))


def watch_workers(probe: Hooked, base_process: type) -> None:
    probe.patches.observe(base_process, "_bootstrap", lambda process, *_, **__: _worker_starts(probe, process))
    starts = _Starts(probe.spool)
    probe.patches.surround(base_process, "start", starts.before, starts.after)
    original, noted = vars(base_process)["exitcode"], set()

    @skipped_by_warnings
    def exitcode(process: Any) -> int | None:
        try:
            code = original.fget(process)
        except BaseException as error:
            hide_frame(error)
            raise
        if code and probe.patches.active:
            with contained("note an exit code"):
                pid = attributes(attributes(process)["_popen"])["pid"]
                if pid not in noted and sys._getframe(1).f_code.co_name != "__repr__":
                    noted.add(pid)
                    _note_received(probe, pid)
        return code  # type: ignore[no-any-return]

    probe.patches.replace(base_process, "exitcode", property(exitcode, doc=original.__doc__))


def _target_of(process: object) -> FunctionType | None:
    target = attributes(process).get("_target")
    target = target.__func__ if type(target) is MethodType else target
    return target if type(target) is FunctionType else None


def _work_of(process: object) -> str:
    """Workers that have this in common are taken to do the same."""
    target = _target_of(process)
    return target.__qualname__ if target else class_name(type(process))


def _numbered(process: object) -> tuple[int, int] | None:
    """Its function's id and its first argument, if that is a whole number."""
    target, args = _target_of(process), attributes(process).get("_args")
    return (id(target), args[0]) if target and type(args) is tuple and args and type(args[0]) is int else None


def _pid_of(process: object) -> int | None:
    pid = attributes(attributes(process).get("_popen")).get("pid")
    return pid if type(pid) is int else None


def _is_librarys(starter: FrameType) -> bool:
    """A library that starts workers passes their failures on. The user's own code may never ask."""
    return not (is_user_file(starter.f_code.co_filename) or starter.f_globals.get("__name__") == "__main__")


def _role_and_rank(process: object) -> tuple[str, int | None]:
    function, args = _target_of(process), attributes(process).get("_args", ())
    module = (function and function.__module__) or ""
    role = "loader" if module.startswith("torch.utils.data") else "other" if "managers" in module else "worker"
    return role, args[1] if module == "torch.multiprocessing.spawn" and type(args[1]) is int else None


def launching_frame() -> FrameType | None:
    """In a new child: the frame that forked it, if that is multiprocessing's. It never returns, so it may be kept."""
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_globals.get("__package__") == __package__:
        frame = frame.f_back
    return frame if frame and frame.f_globals.get("__name__") == "multiprocessing.popen_fork" else None


def note_unhooked_worker(spool: Spool, frame: FrameType, late: bool) -> str:
    """Read from the launching frame what the hooks would have noted, and return the worker's role."""
    process = locals_of(frame).get("process_obj")
    while frame.f_back and frame.f_code.co_name != "start":
        frame = frame.f_back
    (role, rank), managed = _role_and_rank(process), _is_librarys(frame.f_back or frame)
    work = _work_of(process)
    spool.write("identity", pid=os.getpid(), role=role, rank=rank, start_method="fork", managed=managed, work=work)
    if not managed and (own := _numbered(process)):
        spool.write("numbered", pid=os.getpid(), function=own[0], number=own[1], late=late)
    return role


class _Starts:
    """Notes who starts each worker, for which work, and with which number."""

    def __init__(self, spool: Spool) -> None:
        self._spool = spool
        self._starting: tuple[int, int] | None = None  # its function and number
        self._purpose: dict[str, object] = {}
        self._numbering = Numbering()

    def before(self, process: object) -> None:
        self._starting = _numbered(process)
        role, rank = _role_and_rank(process)  # `start` deletes the function and its arguments
        self._purpose = {"role": role, "rank": rank, "work": _work_of(process)}

    def after(self, process: object) -> None:
        frame = sys._getframe(1)
        while frame.f_back and frame.f_globals.get("__package__") == __package__:
            frame = frame.f_back
        managed = _is_librarys(frame)
        if pid := _pid_of(process):
            self._spool.write("identity", pid=pid, managed=managed, **self._purpose)
            if self._starting and not managed:
                for worker, rank in self._numbering.add(pid, *self._starting):
                    self._spool.write("identity", pid=worker, rank=rank)


def _worker_starts(probe: Hooked, process: Any) -> None:
    fields = attributes(process)
    fields["run"] = _reporting(probe, process.run)
    if not probe.is_introduced:  # its parent has said what it is
        probe.role = _role_and_rank(process)[0]
        return
    target, args = _target_of(process) or fields.get("_target"), fields.get("_args", ())
    role, rank = _role_and_rank(process)
    method = "spawn" if "multiprocessing.spawn" in sys.modules and not probe.was_forked else "fork"
    method = class_attribute(type(process), "_start_method") or method
    probe.role = role
    probe.write("identity", role=role, rank=rank, start_method=method)
    if role == "loader":
        _keep_crash_dump(probe)
    elif not probe.is_asleep:
        main = attributes(sys.modules.get("__main__"))
        probe.expect([*(s for value in (target, *args[:4], process) for s in scopes_of(value)), *defined_in(main)])


def _reporting(probe: Hooked, run: Callable[[], None]) -> Callable[[], None]:
    @skipped_by_warnings
    def reporting() -> None:
        try:
            run()
        except BaseException as error:
            hide_frame(error)
            with contained("record an exception"):
                record_error(probe.spool, error)
            raise
        finally:
            with contained("take a last look"):
                probe.expect((), trace=False)

    return reporting


def _keep_crash_dump(probe: Hooked) -> None:
    """A DataLoader worker replaces the handlers of fatal signals. Go in front of its own, which still run."""
    handling = sys.modules["torch.utils.data._utils.signal_handling"]
    in_front = partial(crash_dump.enable, probe.spool, in_front=True)
    probe.patches.surround(handling, "_set_worker_signal_handlers", crash_dump.disable, in_front)
