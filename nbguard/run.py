"""Starts and stops one guarded run: its folder, its spool and its recorder."""

from __future__ import annotations

import json
import os
import select
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from typing import Any

from .options import Options
from .trace import folders, machine, writer
from .trace.privacy import allowed_environment
from .trace.spool import NOTABLE, QUIET, UNWRITTEN, Spool

START_TIMEOUT_S = 20
STOP_TIMEOUT_S = 5
RESCUE_SIGNAL = int(getattr(signal, "SIGRTMIN", signal.SIGUSR2 - 7)) + 7
_RECORDER = os.path.join(os.path.dirname(os.path.abspath(__file__)), "recorder", "__main__.py")


def _slurm_limit_bytes() -> int | None:
    """Where Slurm sets no cgroup limit, it may still poll the job's memory against this."""
    node, cpu, cpus = (os.environ.get(f"SLURM_{name}", "") for name in ("MEM_PER_NODE", "MEM_PER_CPU", "CPUS_ON_NODE"))
    if node.isdecimal():
        return int(node) << 20
    return int(cpu) * int(cpus) << 20 if cpu.isdecimal() and cpus.isdecimal() else None


def _py_spy() -> str | None:
    beside_python = os.path.dirname(sys.executable)
    return shutil.which("py-spy", path=os.pathsep.join([beside_python, os.environ.get("PATH", os.defpath)]))


class Run:
    def __init__(self, options: Options) -> None:
        self.options = options
        self.started = time.time()
        self.folder = folders.create_run_folder()
        self.id = os.path.basename(self.folder)
        self.trace = os.path.join(self.folder, folders.TRACE)
        self.spool = Spool(os.path.join(tempfile.gettempdir(), folders.SCRATCH_PREFIX + self.id), time.monotonic())
        self.quiet = False  # known once stopped: memory stayed low and no process failed
        self._environment = dict(os.environ)
        self._recorder: subprocess.Popen[bytes] | None = None
        self._witness: subprocess.Popen[bytes] | None = None
        os.mkdir(self.spool.scratch, 0o700)
        os.close(os.open(self.spool.path, os.O_CREAT, 0o600))

    def start(self, root: int, header: dict[str, Any], tail: list[int] | None = None, log: int | None = None) -> None:
        """Begin recording `root` and its descendants. Call `await_recorder` next."""
        owner = os.getpid()
        identity = {"id": self.id, "name": self.options.name, "started": self.started, "since": self.started}
        place = {"host": machine.host_name(), "boot": machine.boot_id(), "scratch": self.spool.scratch}
        processes = {"root": root, "owner": owner, "owner_start": machine.start_time(owner) or 0}
        record = {"k": "header", "format": writer.FORMAT, **identity, **place, **processes, **header}
        writer.append(self.trace, {**record, "env": allowed_environment(os.environ)})
        if header.get("kernel"):
            self.renew_witness()
        config = {
            "folder": self.folder,
            "token": self.spool.token,
            "root": root,
            "owner": owner,
            "witness": self._witness and self._witness.pid,
            "limits": {"option": self.options.limit_bytes, "slurm": _slurm_limit_bytes()},
            "rescue": self.options.rescue,
            "rescue_signal": RESCUE_SIGNAL if root == owner else None,
            "py_spy": _py_spy(),
            "portable": bool(os.environ.get("NBGUARD_PORTABLE")),
            "path": [entry for entry in sys.path if os.path.isabs(entry) and entry != os.getcwd()],
            "cwd": os.getcwd(),
            "tail": tail,
            "log": log,
        }
        # Its own session, because a kernel's restart kills the kernel's whole process group.
        self._recorder = recorder = subprocess.Popen(
            [sys.executable, "-I", "-S", _RECORDER],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            bufsize=0,
            cwd="/",
            env=self._environment,
            pass_fds=[*(tail or ()), *([log] if log else ())],
            start_new_session=True,
        )
        assert recorder.stdin
        recorder.stdin.write(json.dumps(config).encode() + b"\n")
        os.set_blocking(recorder.stdin.fileno(), False)

    def await_recorder(self) -> None:
        """Return once the first sample is taken."""
        recorder = self._recorder
        assert recorder and recorder.stdout
        with recorder.stdout:
            poll = select.poll()
            poll.register(recorder.stdout)
            if not (poll.poll(START_TIMEOUT_S * 1000) and recorder.stdout.read(1)):
                raise OSError("the recorder did not start")

    def renew_witness(self) -> None:
        """Keep an idle process in the kernel's process group. A restart signals it too; a crash does not."""
        if self._witness is None or self._witness.poll() is not None:
            self._dismiss_witness()
            quiet = subprocess.DEVNULL
            with suppress(OSError):
                self._witness = subprocess.Popen(
                    ["cat"], stdin=subprocess.PIPE, stdout=quiet, stderr=quiet, cwd="/", env=self._environment
                )
                self.spool.write("witness", pid=self._witness.pid)

    def _dismiss_witness(self) -> None:
        if self._witness:
            with self._witness as witness:
                witness.kill()
            self._witness = None

    @property
    def recording(self) -> bool:
        return self._recorder is not None and self._recorder.poll() is None

    def wake(self) -> None:
        """Have the recorder read the spool now."""
        if self._recorder and self._recorder.stdin:
            with suppress(OSError, ValueError):
                self._recorder.stdin.write(b"\n")

    def stop(self, **end: object) -> str | None:
        """End the run. Returns what went wrong with its recording, if anything did."""
        problem = None
        try:
            if self._recorder:
                problem = self._stop_recorder(self._recorder, end)
        finally:
            self._dismiss_witness()
            shutil.rmtree(self.spool.scratch, ignore_errors=True)
        return problem

    def _stop_recorder(self, recorder: subprocess.Popen[bytes], end: dict[str, object]) -> str | None:
        self.spool.write("end", **end)
        self.wake()
        recorder.send_signal(signal.SIGCONT)
        try:
            code = recorder.wait(STOP_TIMEOUT_S)
        except subprocess.TimeoutExpired:
            return f"the run folder {self.folder} is too slow, so the run has no report yet"
        finally:
            assert recorder.stdin
            recorder.stdin.close()
        self.quiet = code == QUIET
        if code in (QUIET, NOTABLE) and os.path.exists(self.trace):
            return None
        with suppress(OSError):
            if os.path.exists(self.trace):
                self._salvage(end)
        if code in (QUIET, NOTABLE, UNWRITTEN):
            return f"the trace in {self.folder} could not be written in full"
        return f"the recorder ended early (exit code {code}), so memory was not recorded to the end"

    def _salvage(self, end: dict[str, object]) -> None:
        """Save how the run ended, so that it is not taken for a death."""
        with open(self.spool.path, "rb") as spooled:
            for line in spooled:
                if line.startswith(b'{"k": "error"'):
                    writer.append(self.trace, json.loads(line))
        writer.append(self.trace, {"k": "end", "t": self.spool.now(), **end})

    def prune(self) -> None:
        """Keep the runs folder within its budget. Most runs only need to see that it is."""
        parent = os.path.dirname(self.folder)
        with suppress(OSError):
            traces = [os.path.join(parent, name, folders.TRACE) for name in os.listdir(parent)]
            sizes = [os.path.getsize(trace) for trace in traces if os.path.isfile(trace)]
            if len(sizes) > folders.KEEP_RUNS * 1.1 or sum(sizes) > folders.KEEP_BYTES:
                from pathlib import Path

                from .trace.catalog import prune

                prune(Path(parent))

    def discard(self) -> None:
        """Remove a run that could not start."""
        if self._recorder:
            with self._recorder as recorder:
                recorder.kill()
            self._recorder = None
        self.stop()
        shutil.rmtree(self.folder, ignore_errors=True)
