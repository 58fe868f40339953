"""Small files beside a trace, which later runs read without opening it."""

from __future__ import annotations

import json
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from ..unpatched import open, os
from . import folders

AWAITS_RERUN = "awaits-rerun.json"  # what ran out of memory; removed once a rerun has completed
OFFERED = "offered.json"  # the fixes that `%guard fix` has offered, and under which cells
DEATH = "death.json"  # a process of this `nbguard run` was killed or crashed, whatever the command then exited with
NOTES = (AWAITS_RERUN, OFFERED, DEATH)


def write(folder: str | os.PathLike[str], name: str, value: object) -> None:
    if folders.is_run_id(os.path.basename(folder)):  # and not the folder of a trace that someone sent
        with suppress(OSError):
            folders.save(folder, name, json.dumps(value))


def read_all(name: str) -> Iterator[tuple[str, Any]]:
    """Each run folder that has this note, with its content. The latest comes first."""
    home = folders.runs_folder()
    runs: dict[str, str] = {}
    for parent in (home, *folders.spare_parents(home)):
        with suppress(OSError):
            runs.update((run, os.path.join(parent, run)) for run in os.listdir(parent) if folders.is_run_id(run))
    found = []
    for folder in runs.values():
        with suppress(OSError, ValueError, RecursionError), open(os.path.join(folder, name), "rb") as file:
            found.append((os.fstat(file.fileno()).st_mtime, folder, json.load(file)))
    return ((folder, value) for _, folder, value in sorted(found, key=lambda note: -note[0]))


def remove(folder: str | os.PathLike[str], *names: str) -> None:
    for name in names:
        with suppress(OSError):
            os.unlink(os.path.join(folder, name))
