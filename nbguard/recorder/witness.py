"""Tells a restart that the user asked for from a crash.

Jupyter signals the kernel's whole process group before it restarts it; a crash touches the kernel alone. The witness
is an idle process in that group, which waits on a pipe.
"""

from __future__ import annotations

import os
import signal
import time
from contextlib import suppress

from .procfs import parse_status, read


class Witness:
    def __init__(self) -> None:
        self._pid: int | None = None
        self._pipe: int | None = None

    def follow(self, pid: int) -> None:
        if self._pipe is not None:
            os.close(self._pipe)
        self._pid, self._pipe = pid, None
        with suppress(OSError):  # held, so that the kernel's death alone does not wake the witness
            self._pipe = os.open(f"/proc/{pid}/fd/0", os.O_WRONLY | os.O_NONBLOCK)

    def saw_restart(self) -> bool:
        """Ask as soon as the kernel is seen dead: an automatic restart will soon signal the group too."""
        if self._pipe is None or self._asleep():
            return False
        time.sleep(0.03)
        status = parse_status(read(f"/proc/{self._pid}/stat"))
        # A restart begins with SIGINT. The code is lost where init has already reaped the witness.
        return status is None or (status.dead and status.code != -signal.SIGKILL) or not (status.dead or self._asleep())

    def _asleep(self) -> bool:
        return read(f"/proc/{self._pid}/stat").rpartition(b")")[2][:2] == b" S"
