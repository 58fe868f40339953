"""Appends records to a trace, one unbuffered write each, and keeps the trace where it can be found."""

from __future__ import annotations

import os
from contextlib import suppress
from typing import Any

from ..blanking.records import split
from . import folders, private
from .encoding import encode
from .folders import open_private

FORMAT = 2
# Measured on a 40-process trace: this much parses in well under a second.
THIN_EVERY_BYTES = 6 << 20


def append(path: str, record: dict[str, Any], home: str | None = None) -> None:
    """Add one record to a trace whose last line may be torn."""
    record, texts = split(record)
    if texts:
        private.keep(home or os.path.dirname(path), texts)
    with open(path, "a+b", opener=open_private) as file:
        torn = file.tell() > 0 and os.pread(file.fileno(), 1, file.tell() - 1) != b"\n"
        file.write(b"\n" * torn + encode(record))


class TraceWriter:
    """The only writer of a trace while its run lasts. It thins the file as it grows.

    `home` is the run's folder. While that cannot be written, the trace lives in a spare one.
    """

    def __init__(self, path: str, home: str | None = None) -> None:
        self.path = path
        self._home = home or os.path.dirname(path)
        self._descriptor = os.open(path, os.O_RDWR | os.O_APPEND)
        self._unthinned_bytes = 0
        self._kept: dict[str, int] = {}  # the same lines of code come again and again

    def write(self, record: dict[str, Any]) -> None:
        record, texts = split(record)
        if texts := {key: text for key, text in texts.items() if self._kept.get(key) != hash(text)}:
            self._kept.update((key, hash(text)) for key, text in texts.items())
            private.keep(self._home, texts)
        line = encode(record)
        if not (self._append(line) or (self._move(folders.spare_folders(self._home)) and self._append(line))):
            raise OSError(f"no folder has room for {self.path}")
        self._unthinned_bytes += len(line)
        if self._unthinned_bytes > THIN_EVERY_BYTES and record["k"] == "sample" and self.in_place:
            self._thin(record["t"])

    def _append(self, line: bytes) -> bool:
        """Whole or not at all."""
        with suppress(OSError):
            if (count := os.write(self._descriptor, line)) == len(line):
                return True
            os.ftruncate(self._descriptor, os.fstat(self._descriptor).st_size - count)
        return False

    @property
    def in_place(self) -> bool:
        """False once the file has been deleted. It is still open here, so nothing is lost yet."""
        try:
            return os.path.samestat(os.stat(self.path), os.fstat(self._descriptor))
        except OSError:
            return False

    def put_back(self) -> bool:
        """Bring a deleted or displaced trace home, or at least into some folder."""
        if not self.in_place:
            return self._move([self._home, *folders.spare_folders(self._home)])
        if os.path.dirname(self.path) != self._home:
            self._move([self._home])
        return True

    def _move(self, choices: list[str]) -> bool:
        for folder in choices:
            path = os.path.join(folder, folders.TRACE)
            if path != self.path or not self.in_place:
                with suppress(OSError):
                    folders.create_run_folder(folder)
                    self._copy_to(path)
                    left, self.path = os.path.dirname(self.path), path
                    self._reopen()
                    if left not in (self._home, folder):
                        folders.remove_run_folder(left)
                        folders.remove_if_unused(os.path.dirname(left))
                    return True
        return False

    def _copy_to(self, path: str) -> None:
        try:
            with open(path + ".new", "wb", opener=open_private) as file:
                while chunk := os.pread(self._descriptor, 1 << 20, file.tell()):
                    file.write(chunk)
            os.replace(path + ".new", path)
        finally:
            with suppress(FileNotFoundError):
                os.unlink(path + ".new")

    def _thin(self, now_s: float) -> None:
        from .thinning import thin

        self._unthinned_bytes = 0
        with suppress(OSError):  # no room for a second copy; the trace stays as it is
            thin(self.path, now_s)
            self._reopen()

    def _reopen(self) -> None:
        descriptor = os.open(self.path, os.O_RDWR | os.O_APPEND)
        os.close(self._descriptor)
        self._descriptor = descriptor

    def sync(self) -> None:
        os.fsync(self._descriptor)

    def close(self) -> None:
        os.close(self._descriptor)
