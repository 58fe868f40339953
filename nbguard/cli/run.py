"""`nbguard run`: guards any program, and stays out of the way of its streams, terminal and signals."""

from __future__ import annotations

import os
import resource
import shlex
import signal
import stat
import subprocess
import sys
from contextlib import suppress

from ..errors import Faults, say
from ..guard.life import Run
from ..guard.reruns import Reruns, origin_of
from ..options import Options
from ..probes.environment import Inheritance
from ..trace import folders
from ..trace.jobs import job_of
from ..trace.tail import Relay, as_text, file_tail

_FORWARDED = {signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2}
_SI_KERNEL = 0x80


class _Stderr:
    """The tail of the command's stderr, where it can be had unnoticed: from a file or a pipe, never a terminal."""

    def __init__(self) -> None:
        self.relay: Relay | None = None
        self.streams: dict[int, int] = {}
        self._start: int | None = None
        with suppress(OSError, AttributeError):
            status = os.fstat(2)
            if stat.S_ISREG(status.st_mode):
                self._start = status.st_size
            elif stat.S_ISFIFO(status.st_mode):
                merged = os.path.samestat(status, os.fstat(1))  # then both go through, to keep their order
                self.relay = Relay(2)
                self.streams = dict.fromkeys((1, 2) if merged else (2,), self.relay.inlet)

    def finish(self) -> str:
        with suppress(OSError):
            if self.relay:
                return self.relay.finish(lambda source, target: subprocess.Popen(["cat"], stdin=source, stdout=target))
            if self._start is not None:
                with open("/proc/self/fd/2", "rb") as file:
                    return as_text(file_tail(file.fileno(), self._start))
        return ""


def _wait(child: int, wanted: set[signal.Signals]) -> tuple[int, int | None]:
    """Pass signals on until the child ends. Returns its exit code and the last signal received."""
    received = None
    while True:
        pid, status = os.waitpid(child, os.WNOHANG)
        if pid:
            return os.waitstatus_to_exitcode(status), received
        if hasattr(signal, "sigwaitinfo"):
            info = signal.sigwaitinfo(wanted)
            # The terminal and Slurm signal the child themselves, and a second SIGINT would cut its clean-up short.
            number, delivered = info.si_signo, info.si_code == _SI_KERNEL or _is_slurm(info.si_pid)
        else:
            number = signal.sigwait(wanted)
            delivered = number in (signal.SIGINT, signal.SIGQUIT)
        if number != signal.SIGCHLD:
            received = int(number)
            if not delivered:
                os.kill(child, number)


def _is_slurm(pid: int) -> bool:
    with suppress(OSError), open(f"/proc/{pid}/comm") as file:
        return file.read().strip() == "slurmstepd"
    return False


class GuardedCommand(Run):
    """`environment` is the one to start the command with."""

    def __init__(self, command: list[str], options: Options) -> None:
        super().__init__(options, Faults())
        self.environment = dict(os.environ)
        self._command, self._child = command, 0
        self._code = 0
        self._received: int | None = None
        self._reruns: Reruns | None = None

    def follow(self, child: int) -> None:
        self._child = child
        self.begin()

    def finish(self, code: int, received: int | None, stderr: str) -> None:
        """`received` is the last signal that was sent to nbguard itself."""
        self._code, self._received = code, received
        if stderr and code and self.recording.following:
            self.recording.spool.write("output", text=stderr)
        self.close()

    def _attach(self) -> None:
        self.recording.launch(ready=True)
        Inheritance(self.environment, self.recording.spool.token)
        fields: dict[str, object] = {}
        with self.faults.contained("look for an earlier death"):
            self._reruns = Reruns({}, origin_of(os.getcwd()))
            self._reruns.begin_command(shlex.join(self._command))
            fields = {"origin": self._reruns.origin, "rerun_of": self._reruns.death}
        self.recording.spool.write("cell", label="command", **fields)

    def _on_begin(self) -> None:
        job, node, nodes = job_of(self._command, os.environ)
        header = {"mode": "command", "command": shlex.join(self._command), "job": job, "node": node, "nodes": nodes}
        if problem := self.recording.follow(self._child, header):
            self.faults.warn(problem)
        self.recording.await_first_sample()

    def _last_records(self) -> tuple[dict[str, object], None]:
        code, received = self._code, self._received
        interrupted = code and (received == signal.SIGINT or code == -signal.SIGINT)
        how = "interrupted" if interrupted else "error" if code else "ok"
        return {"how": how, "code": code, "signal": received}, None

    def _report(self) -> None:
        if self._code or not self.recording.quiet or (self._reruns and self._reruns.death):
            from ..report.saved import open_report, save_reports
            from ..trace.catalog import find

            report = open_report(find(self.recording.folder))
            failure = report.verdict.first_failure
            if report.cause == "host-oom" or (failure and failure.signal):
                with suppress(OSError):
                    folders.save(self.recording.folder, folders.DIED, "")
            troubled = report.verdict.needs_attention or report.cause
            if troubled or report.rerun:
                say(f"\n{report.to_text()}" if troubled else f"nbguard: {report.rerun}")
                save_reports(self.recording.folder, report)
            if self._reruns and report.cause is None and not self._code:
                self._reruns.completed()


def run_command(command: list[str], options: Options) -> int:
    """Run the command and return its exit code, negative for a signal."""
    wanted = {signal.SIGCHLD, *(number for number in _FORWARDED if signal.getsignal(number) != signal.SIG_IGN)}
    signal.signal(signal.SIGCHLD, lambda *_: None)
    run = GuardedCommand(command, options)
    run.open()
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, wanted)
    try:
        stderr = _Stderr()
        try:
            child = os.posix_spawnp(
                command[0],
                command,
                run.environment,
                file_actions=[(os.POSIX_SPAWN_DUP2, source, target) for target, source in stderr.streams.items()],
                setsigmask=mask,
                setsigdef=[signal.SIGPIPE, signal.SIGXFSZ],  # Python ignores these; the command must not
            )
        except (OSError, ValueError) as error:
            print(f"nbguard: cannot run {command[0]!r}: {getattr(error, 'strerror', error)}", file=sys.stderr)
            return 127 if isinstance(error, FileNotFoundError) else 126
        run.follow(child)
        code, received = _wait(child, wanted)
        run.finish(code, received, stderr.finish())
        return code
    finally:
        run.close()
        while pending := signal.sigpending() & wanted:  # they were meant for the command, which has ended
            signal.sigwait(pending)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def exit_like(code: int) -> int:
    """End by the same signal as the command did, so that the caller sees no difference."""
    if code < 0:
        sys.stderr.flush()
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        with suppress(OSError, ValueError):
            signal.signal(-code, signal.SIG_DFL)
        os.kill(os.getpid(), -code)
        return 128 - code
    return code
