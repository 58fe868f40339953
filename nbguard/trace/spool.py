"""The file through which the kernel and its workers pass records to the recorder.

Appending to it never waits for the recorder or for a slow run folder, and what was appended outlives its writer. On
Linux it is a memory file of the recorder's, reached through /proc, so no full or emptied folder can lose a record.
"""

from __future__ import annotations

import json
import os
import time

from . import descriptors

VARIABLE = "NBGUARD_PROBE"


def fault_file(scratch: str, pid: int) -> str:
    return os.path.join(scratch, f"fault-{pid}")


class Spool:
    def __init__(self, path: str, inode: int, scratch: str, origin_s: float) -> None:
        self.path, self._inode = path, inode
        self.scratch = scratch  # a temporary folder for the stacks of crashed processes
        self.origin_s = origin_s  # time.monotonic() at the run's start; every process reads the same clock

    @classmethod
    def from_token(cls, token: str) -> Spool:
        origin, inode, path, scratch = token.split("|", 3)
        return cls(path, int(inode), scratch, float(origin))

    @property
    def token(self) -> str:
        return f"{self.origin_s}|{self._inode}|{self.path}|{self.scratch}"

    def now(self) -> float:
        return round(time.monotonic() - self.origin_s, 4)

    def exists(self) -> bool:
        """False once the run is over, also if another process has the recorder's PID by then."""
        try:
            return os.stat(self.path).st_ino == self._inode
        except (FileNotFoundError, PermissionError, ProcessLookupError):
            return False

    def write(self, kind: str, /, **fields: object) -> bool:
        # The first newline ends the line of a writer that was killed halfway.
        line = "\n" + json.dumps({"k": kind, "t": self.now(), **fields}, default=str) + "\n"
        return self.exists() and descriptors.append(self.path, line.encode())
