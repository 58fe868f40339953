"""Where runs are kept: one private folder each, made without locks so that many hosts can share the parent."""

from __future__ import annotations

import os
import time
from contextlib import suppress

from .writer import open_private

TRACE, SEEN = "trace.jsonl", "seen"
REPORT_HTML, REPORT_TEXT, VERDICT = "report.html", "report.txt", "verdict.html"
OWN_FILES = (SEEN, REPORT_HTML, REPORT_TEXT, VERDICT, TRACE + ".new", TRACE)
SCRATCH_PREFIX = "nbguard-scratch-"
KEEP_RUNS = 100
KEEP_BYTES = 500 << 20
_pinned: list[str] = []


def runs_folder() -> str:
    default = _pinned[0] if _pinned else "nbguard-runs"
    return os.path.abspath(os.path.expanduser(os.environ.get("NBGUARD_DIR") or default))


def pin_runs_folder() -> None:
    """Keep the default where it is now, whatever `%cd` follows."""
    if not _pinned:
        _pinned.append(os.path.abspath("nbguard-runs"))


def create_run_folder() -> str:
    parent = runs_folder()
    os.makedirs(parent, mode=0o700, exist_ok=True)
    folder = os.path.join(parent, f"{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(3).hex()}")
    os.mkdir(folder, 0o700)
    # NBGUARD_DIR may be a folder with the user's own files, which git must go on seeing.
    if all(is_run_id(name) for name in os.listdir(parent)):
        with suppress(OSError), open(os.path.join(parent, ".gitignore"), "x") as file:
            file.write("*\n")
    return folder


def is_run_id(name: str) -> bool:
    return [len(part) for part in name.split("-")] == [8, 6, 6] and name[:8].isdigit()


def save(folder: str | os.PathLike[str], name: str, text: str) -> None:
    """Write a file whole or not at all: a browser may be polling it."""
    path = os.path.join(folder, name)
    temporary = f"{path}.{os.getpid()}"
    try:
        with open(temporary, "w", encoding="utf-8", opener=open_private) as file:
            file.write(text)
        os.replace(temporary, path)
    finally:
        with suppress(FileNotFoundError):
            os.unlink(temporary)
