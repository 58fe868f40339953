"""The sampling loop. It ends when the run does, or when the process that owns the run has died."""

from __future__ import annotations

import json
import os
import resource
import signal
import sys
import time
from contextlib import suppress
from typing import Any

from ..trace import folders
from ..trace.spool import NOTABLE, QUIET, UNWRITTEN, Spool
from ..trace.tail import read_tail
from ..units import GIB
from . import devices, limits
from .output import Output
from .procfs import Processes, read
from .protection import Rescuer, Victims
from .sharing import Sharing
from .stacks import Stacks
from .surroundings import Surroundings, shm_bytes
from .tree import Member, Tree
from .witness import Witness

SLOWEST_S, FASTEST_S, FASTEST_RESCUING_S = 0.095, 0.02, 0.004
FASTEST_GROWTH = 8 * GIB  # bytes a second; two cores fault in about half of this
WAKE = 0  # the owner writes to standard input when it has spooled something urgent


class Recorder:
    def __init__(self, config: dict[str, Any], processes: Processes) -> None:
        self.config = config
        self.spool = Spool.from_token(config["token"])
        self.spool_file = open(self.spool.path, "rb")  # noqa: SIM115
        self.output = Output(os.path.join(config["folder"], folders.TRACE))
        self.end: dict[str, Any] | None = None
        self.witness = Witness()
        self.crashed_s = -1e9  # the last OOM kill, or the root's fatal signal
        self.row: list[int] = []
        self.row_is_stale = True
        self.last_held_bytes = self.written_bytes = 0
        self.written_s = -1.0
        self.notable = False

        self.tree = Tree(processes, config["root"], config["token"], self.emit)
        self.tree.own.update([config["witness"]] if config["witness"] else [])
        self.tree.wake_on(WAKE)
        self.tree.discover(before=config["root"] == config["owner"])
        self._find_limit()
        self.sharing = Sharing(self.tree)
        self.stacks = Stacks(config["py_spy"], self.spool, self.emit)
        self.surroundings = Surroundings(self.tree, self.emit, config["cwd"], self.limit.source.startswith("cgroup"))
        self.victims = Victims(self.tree) if config["root"] == config["owner"] else None
        self.rescuer = None
        if config["rescue"]:
            self.rescuer = Rescuer(self.tree, self.stacks, self.spool, self.emit, config["rescue_signal"])

    def emit(self, kind: str, **fields: object) -> None:
        self.notable |= kind in ("oom", "exit", "rescue") and fields.get("code") != 0
        self.output.put({"k": kind, "t": self.spool.now(), **fields})

    def _find_limit(self) -> None:
        membership, mounts = (os.fsdecode(read(f"/proc/self/{name}")) for name in ("cgroup", "mountinfo"))
        cgroup, host = limits.find_cgroup(membership, mounts), limits.host_limit()
        self.machine = limits.tightest([*(limits.cgroup_limits(cgroup, host) if cgroup else ()), host])
        asked = [limits.Limit(source, size, self.held_bytes) for source, size in self.config["limits"].items() if size]
        self.limit = limits.tightest([self.machine, *asked])
        counter, self.count_kills = limits.oom_counter(cgroup)
        self.kills = self.count_kills()
        shm = shm_bytes()
        self.emit(
            "limit",
            bytes=self.limit.bytes,
            source=self.limit.source,
            swap_bytes=self.limit.swap_bytes,
            counter=counter,
            shm_bytes=shm and shm[1],
        )

    def held_bytes(self) -> int:
        return sum(member.held_bytes for member in self.tree.members.values())

    def run(self) -> dict[str, Any]:
        """Sample until the run is over, and return its end record."""
        interval_s = self.tick(set())
        os.write(1, b"\n")  # the owner waits for the first sample
        began_s = time.monotonic()
        while self.end is None:
            ready = self.tree.wait(began_s + interval_s - time.monotonic())
            began_s = time.monotonic()
            if WAKE in ready and not os.read(WAKE, 4096):
                self.tree.stop_waking_on(WAKE)
            interval_s = self.tick(ready)
            if self.end is None and self._owner_is_gone():
                self.end = self._after_owner_died()
        self.tick(self.tree.wait(0))
        return self.end

    def tick(self, ready: set[int]) -> float:
        """Take one sample, and return the time to the next."""
        tree, limit_bytes = self.tree, self.limit.bytes
        changes = tree.changes
        self._follow_lives(ready)
        moved = tree.update() | self.sharing.apply() | (tree.changes != changes) or not self.row
        if moved:
            self.last_held_bytes = self.held_bytes()
        machine_bytes = self.machine.used()
        used_bytes = machine_bytes if self.limit is self.machine else self.last_held_bytes
        headroom_bytes = limit_bytes - used_bytes
        self.notable |= headroom_bytes < limit_bytes / 5
        shm_used, shm_total = shm_bytes() or (0, 0)
        self.row_is_stale |= moved
        self._write_sample(used_bytes, shm_used, urgent=bool(ready))
        if self.rescuer and self.end is None:
            self.rescuer.update(used_bytes, limit_bytes)
        if moved:
            if self.victims:
                self.victims.update()
            self.stacks.consider(list(tree.members.values()), used_bytes, limit_bytes)
        self.sharing.consider(machine_bytes, self.last_held_bytes, used_bytes / limit_bytes)
        self.surroundings.consider(used_bytes - self.last_held_bytes, limit_bytes)
        room_bytes = min(headroom_bytes, shm_total - shm_used) if shm_used else headroom_bytes
        return min(SLOWEST_S, max(room_bytes / FASTEST_GROWTH, FASTEST_RESCUING_S if self.rescuer else FASTEST_S))

    def _follow_lives(self, ready: set[int]) -> None:
        tree = self.tree
        kills = self.count_kills()
        if kills > self.kills:
            self.emit("oom", kills=kills - self.kills)
            self.crashed_s = self.spool.now()
        self.kills = kills
        self._read_spool()
        for member in tree.collect_dead(ready):
            if self.stacks.after_death(member.pid) and member.pid == tree.root:
                self.crashed_s = self.spool.now()
        tree.collect_codes()
        for member in tree.discover():
            self._welcome(member)

    def _write_sample(self, used_bytes: int, shm_used: int, urgent: bool) -> None:
        now_s, change_bytes = self.spool.now(), abs(used_bytes - self.written_bytes)
        level = change_bytes < self.limit.bytes / 500
        if level and not urgent and now_s - self.written_s < FASTEST_S * 0.9:
            return
        self.written_s = now_s
        sample: dict[str, Any] = {"k": "sample", "t": now_s, "used": used_bytes, "shm": shm_used}
        if self.row_is_stale:
            row: list[int] = []
            for pid, member in self.tree.members.items():
                anon_bytes, reserved_bytes = member.memory
                row += pid, member.held_bytes >> 10, member.private_bytes >> 10, anon_bytes >> 10, reserved_bytes >> 10
            if row != self.row:
                sample["p"] = self.row = row
            self.row_is_stale = False
        can_wait = level and not urgent and "p" not in sample
        self.written_bytes = self.written_bytes if can_wait else used_bytes
        self.output.put(sample, can_wait)

    def _welcome(self, member: Member) -> None:
        if self.rescuer:
            self.rescuer.release(member)

    def _read_spool(self) -> None:
        while (line := self.spool_file.readline()).endswith(b"\n"):
            with suppress(ValueError, KeyError, TypeError):
                self._relay(json.loads(line))
        if line:
            self.spool_file.seek(-len(line), os.SEEK_CUR)

    def _relay(self, record: dict[str, Any]) -> None:
        kind = record["k"]
        if kind == "witness":
            self.witness.follow(record["pid"])
            self.tree.own.add(record["pid"])
            return
        if kind == "hello":
            self._greet(record)
            return
        if kind == "growth" and (member := self.tree.members.get(record["pid"])):
            self.stacks.explained(member)
        if self.rescuer and kind == "arm":
            self.rescuer.arm()
            return
        if self.rescuer and kind == "end":
            self.rescuer.disarm()
        if kind == "end" and record.get("final", True):
            self.end = record
        else:
            self.notable |= kind in ("exit", "error")
            self.output.put(record)

    def _greet(self, hello: dict[str, Any]) -> None:
        pid = hello["pid"]
        if member := self.tree.adopt(pid):
            self._welcome(member)
        elif pid not in self.tree.members:  # it lived between two samples
            self.emit("birth", t=hello["t"], pid=pid, ppid=hello["ppid"], command=hello["command"])
            self.emit("death", t=hello["t"], pid=pid)
            self.stacks.after_death(pid)
        member = self.tree.members.get(pid)
        if not hello["forked"] or (member and member.status.forked):  # a fork may since have become `sh`
            self.emit("identity", t=hello["t"], pid=pid)

    def _owner_is_gone(self) -> bool:
        if self.config["root"] in self.tree.members:
            return False
        return bool(self.config["root"] == self.config["owner"] or os.getppid() != self.config["owner"])

    def _after_owner_died(self) -> dict[str, Any]:
        died_s = self.spool.now()
        # The witness may have been hit by an interrupt that the cell survived.
        restarted = died_s - self.crashed_s > 5 and self.witness.saw_restart()
        if self.config["tail"] and (text := read_tail(*self.config["tail"])):
            self.emit("output", text=text)
        return {"k": "end", "t": died_s, "how": "restarted" if restarted else "died"}

    def finish(self, end: dict[str, Any] | None) -> None:
        if self.rescuer:
            self.rescuer.disarm()
        if self.victims:
            self.victims.restore()
        self.stacks.finish()
        if end:
            self.output.put(end)
        self.output.close(timeout_s=30)


def _python(config: dict[str, Any], *arguments: str) -> tuple[list[str], dict[str, str]]:
    """The command and environment for a helper that, unlike the recorder, needs the installed packages."""
    package_parent = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join([*config["path"], package_parent])}
    return [sys.executable, "-S", "-m", *arguments], environment


def main(config: dict[str, Any]) -> None:
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)  # Slurm signals every process of a step; the recorder must see the end
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    if os.path.exists("/proc/self/statm") and not config["portable"]:
        processes = Processes()
    else:
        from .portable import PortableProcesses

        processes = PortableProcesses()
    recorder, end, sampler = Recorder(config, processes), None, None
    try:
        if kinds := devices.present():
            command, environment = _python(config, devices.__name__, config["token"], *kinds)
            sampler = os.posix_spawn(command[0], command, environment)
        end = recorder.run()
    finally:
        if sampler:
            os.kill(sampler, signal.SIGKILL)
        recorder.finish(end)
    if end and end["how"] in ("died", "restarted"):
        import shutil

        shutil.rmtree(recorder.spool.scratch, ignore_errors=True)
        log = [str(config["log"])] if config["log"] else []
        command, environment = _python(config, "nbguard.report.saved", config["folder"], *log)
        signal.alarm(60)  # survives the exec, so that the log is released even if the folder hangs
        os.execve(command[0], command, environment)
    os._exit(UNWRITTEN if recorder.output.failed else NOTABLE if recorder.notable else QUIET)
