"""Appends records to a trace, one unbuffered write each."""

from __future__ import annotations

import json
import os
from typing import Any

from .privacy import masked

FORMAT = 1
# Measured on a 40-process trace: this much parses in well under a second.
THIN_EVERY_BYTES = 6 << 20


def encode(record: dict[str, Any]) -> bytes:
    clean = record if record["k"] == "sample" else masked(record)
    return json.dumps(clean, separators=(",", ":")).encode() + b"\n"


def open_private(path: str, flags: int) -> int:
    """An opener for files that only their owner may read."""
    return os.open(path, flags, 0o600)


def append(path: str, record: dict[str, Any]) -> None:
    """Add one record to a trace whose last line may be torn."""
    with open(path, "a+b", buffering=0, opener=open_private) as file:
        torn = file.tell() > 0 and os.pread(file.fileno(), 1, file.tell() - 1) != b"\n"
        file.write(b"\n" * torn + encode(record))


class TraceWriter:
    """The only writer of a trace while its run lasts. It thins the file as it grows."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.descriptor = os.open(path, os.O_WRONLY | os.O_APPEND)
        self.unthinned_bytes = 0
        self.torn = False

    def write(self, record: dict[str, Any]) -> None:
        line = b"\n" * self.torn + encode(record)
        self.torn = os.write(self.descriptor, line) < len(line)
        self.unthinned_bytes += len(line)
        if self.unthinned_bytes > THIN_EVERY_BYTES and record["k"] == "sample":
            self._thin(record["t"])

    def _thin(self, now_s: float) -> None:
        from .thinning import thin

        self.unthinned_bytes = 0
        thin(self.path, now_s)
        descriptor = os.open(self.path, os.O_WRONLY | os.O_APPEND)
        os.close(self.descriptor)
        self.descriptor = descriptor

    def sync(self) -> None:
        os.fsync(self.descriptor)

    def close(self) -> None:
        os.close(self.descriptor)
