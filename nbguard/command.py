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

from .errors import Faults
from .options import Options
from .probes.environment import Inheritance
from .run import Run
from .trace.jobs import job_of
from .trace.tail import Relay, as_text, file_tail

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


def run_command(command: list[str], options: Options) -> int:
    """Run the command and return its exit code, negative for a signal."""
    faults, environment, run = Faults(), dict(os.environ), None
    with faults.contained("start recording"):
        run = Run(options)
        Inheritance(environment, run.spool.token)
        run.spool.write("cell", label="command")
    wanted = {signal.SIGCHLD, *(number for number in _FORWARDED if signal.getsignal(number) != signal.SIG_IGN)}
    signal.signal(signal.SIGCHLD, lambda *_: None)
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, wanted)
    try:
        stderr = _Stderr()
        try:
            child = os.posix_spawnp(
                command[0],
                command,
                environment,
                file_actions=[(os.POSIX_SPAWN_DUP2, source, target) for target, source in stderr.streams.items()],
                setsigmask=mask,
                setsigdef=[signal.SIGPIPE, signal.SIGXFSZ],  # Python ignores these; the command must not
            )
        except (OSError, ValueError) as error:
            if run:
                run.discard()
            print(f"nbguard: cannot run {command[0]!r}: {getattr(error, 'strerror', error)}", file=sys.stderr)
            return 127 if isinstance(error, FileNotFoundError) else 126
        run = run and _record(run, child, command, faults)
        code, received = _wait(child, wanted)
        text = stderr.finish()
        if run:
            with faults.contained("finish the report"):
                _finish(run, code, received, text, faults)
        return code
    finally:
        while pending := signal.sigpending() & wanted:  # they were meant for the command, which has ended
            signal.sigwait(pending)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _record(run: Run, child: int, command: list[str], faults: Faults) -> Run | None:
    with faults.contained("start recording"):
        job, node, nodes = job_of(command, os.environ)
        run.start(child, {"mode": "command", "command": shlex.join(command), "job": job, "node": node, "nodes": nodes})
        run.await_recorder()
        return run
    run.discard()
    return None


def _finish(run: Run, code: int, received: int | None, text: str, faults: Faults) -> None:
    if text and code:
        run.spool.write("output", text=text)
    interrupted = code and (received == signal.SIGINT or code == -signal.SIGINT)
    how = "interrupted" if interrupted else "error" if code else "ok"
    if problem := run.stop(how=how, code=code, signal=received):
        faults.warn(problem)
    if code or not run.quiet:
        from .report.saved import open_report, save_reports

        report = open_report(run.folder)
        if report.verdict.needs_attention or report.cause:
            print(f"\n{report.to_text()}", file=sys.stderr)
            save_reports(run.folder, report)
    run.prune()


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
