"""The two environment variables that carry the probe into new interpreters."""

from __future__ import annotations

from collections.abc import MutableMapping

from ..trace.spool import VARIABLE
from ..unpatched import os

STARTUP_FOLDER = os.path.join(os.path.dirname(os.path.abspath(__file__)), "startup")


class Inheritance:
    def __init__(self, environment: MutableMapping[str, str], token: str) -> None:
        self._environment = environment
        self._token, self._path = environment.get(VARIABLE), environment.get("PYTHONPATH")
        environment[VARIABLE] = token
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, [STARTUP_FOLDER, self._path]))

    def undo(self) -> None:
        """Take out what was added, and keep what the user's code changed meanwhile."""
        entries = self._environment.get("PYTHONPATH", "").split(os.pathsep)
        if STARTUP_FOLDER in entries:
            entries.remove(STARTUP_FOLDER)
            self._set("PYTHONPATH", os.pathsep.join(entries) if entries or self._path == "" else None)
        self._set(VARIABLE, self._token)

    def _set(self, name: str, value: str | None) -> None:
        if value is None:
            self._environment.pop(name, None)
        else:
            self._environment[name] = value
