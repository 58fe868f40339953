"""Identities that tell whether the process which began a trace still runs, across reboots and reused PIDs."""

from __future__ import annotations

import os
from contextlib import suppress


def boot_id() -> str:
    """Changes with a reboot, and with a new container on the same boot."""
    try:
        with open("/proc/sys/kernel/random/boot_id") as file:
            return f"{file.read().strip()}/{os.stat('/proc/self/ns/pid').st_ino}"
    except OSError:
        return ""


def host_name() -> str:
    return os.environ.get("SLURMD_NODENAME") or os.uname().nodename


def start_time(pid: int) -> float | None:
    """A number that tells this process from others with its PID. None once it has died."""
    if os.path.exists("/proc/self/stat"):
        with suppress(OSError, IndexError, ValueError), open(f"/proc/{pid}/stat", "rb") as file:
            fields = file.read().rpartition(b")")[2].split()
            return None if fields[0] in b"ZX" else float(fields[19])
        return None
    import psutil

    with suppress(psutil.Error, ValueError, OverflowError):
        process = psutil.Process(pid)
        return None if process.status() == psutil.STATUS_ZOMBIE else process.create_time()
    return None
