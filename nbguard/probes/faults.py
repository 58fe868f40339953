"""Has Python write this process's stack to a file of its own when a fatal signal arrives."""

from __future__ import annotations

import faulthandler
import os
import sys
from io import FileIO

from ..trace.spool import fault_file


class FaultDump:
    def __init__(self, scratch: str) -> None:
        self._scratch = scratch
        self._file: FileIO | None = None
        self._references = 0

    @property
    def ours(self) -> bool:
        """faulthandler cannot say where it writes, but it holds a reference to the file for as long as it does."""
        return self._file is not None and sys.getrefcount(self._file) > self._references

    def enable(self) -> None:
        """Also after a fork: a dump holds no PID, so each process needs its own file."""
        self.disable()
        if not faulthandler.is_enabled():
            self._file = FileIO(fault_file(self._scratch, os.getpid()), "a")
            self._references = sys.getrefcount(self._file)
            faulthandler.enable(self._file)

    def disable(self) -> None:
        if self.ours:
            faulthandler.disable()
        file, self._file = self._file, None
        if file:
            file.close()
