"""The local file through which the kernel and its workers pass records to the recorder.

Appending to it never waits for the recorder or for a slow run folder, and what was appended outlives its writer.
"""

from __future__ import annotations

import json
import os
import time
from contextlib import suppress

FILE = "events"
RESCUE_FILE = "rescue"
VARIABLE = "NBGUARD_PROBE"
# The recorder's exit codes. After a quiet run, `nbguard run` need not load the code that makes reports.
QUIET, UNWRITTEN, NOTABLE = 0, 2, 3


def fault_file(scratch: str, pid: int) -> str:
    return os.path.join(scratch, f"fault-{pid}")


class Spool:
    def __init__(self, scratch: str, origin_s: float) -> None:
        self.scratch = scratch
        self.origin_s = origin_s  # time.monotonic() at the run's start; every process reads the same clock
        self.path = os.path.join(scratch, FILE)

    @classmethod
    def from_token(cls, token: str) -> Spool:
        origin, scratch = token.split(":", 1)
        return cls(scratch, float(origin))

    @property
    def token(self) -> str:
        return f"{self.origin_s}:{self.scratch}"

    def now(self) -> float:
        return round(time.monotonic() - self.origin_s, 4)

    def exists(self) -> bool:
        return os.path.exists(self.path)

    def write(self, kind: str, **fields: object) -> None:
        # Opened anew each time: a descriptor kept here could be closed and reused by the user's code.
        with suppress(OSError):
            line = json.dumps({"k": kind, "t": self.now(), **fields}, default=str).encode() + b"\n"
            descriptor = os.open(self.path, os.O_WRONLY | os.O_APPEND)
            try:
                os.write(descriptor, line)
            finally:
                os.close(descriptor)
