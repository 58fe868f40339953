"""A new process takes permits from pipes that the recorder keeps stocked, as make's jobs do.

So a burst of workers cannot outrun the recorder's budget. A process that is refused must stay small, and in a fork each
object that is touched copies a page. Hence the few imports, and the records that are put together without `json`.
"""

from __future__ import annotations

from _json import encode_basestring_ascii

from ..unpatched import os

FORK, INTERPRETER = "fork", "interpreter"  # for a probe at work in such a process
INTRODUCTION = "introduction"  # for a sleeping fork to say what it is, and to open a crash dump
KINDS = (FORK, INTERPRETER, INTRODUCTION)  # the gauge ends with the recorder's descriptor for each one's pipe
GAUGE_BYTES = 80


def _read(path: str, size: int) -> bytes:
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    try:
        return os.read(descriptor, size)
    finally:
        os.close(descriptor)


def _spool_of(token: str) -> str:
    """Raises OSError once the run is over."""
    _, inode, path, _ = token.split("|", 3)
    if os.stat(path).st_ino != int(inode):
        raise FileNotFoundError(path)
    return path


def _encoded(value: str | int | None) -> str:
    if isinstance(value, str):
        return encode_basestring_ascii(value)
    return "null" if value is None else str(value).lower()


def tell(token: str, kind: str, /, **fields: str | int | None) -> bool:
    """Write a record for the recorder alone, while none of the program's code runs. Returns whether that worked."""
    members = "".join(f',"{name}":{_encoded(value)}' for name, value in fields.items())
    try:
        descriptor = os.open(_spool_of(token), os.O_WRONLY | os.O_APPEND)
        try:
            return bool(os.write(descriptor, f'\n{{"k":"{kind}","pid":{os.getpid()}{members}}}\n'.encode()))
        finally:
            os.close(descriptor)
    except OSError:
        return False


def take(token: str, kind: str) -> bool:
    """`token` is the spool's. Where no recorder keeps a budget, the answer is yes."""
    try:
        spool = _spool_of(token)
        pipe = int(_read(spool, GAUGE_BYTES).split()[KINDS.index(kind) - len(KINDS)])
        if not pipe:
            return True
        _read(f"{spool.rpartition('/')[0]}/{pipe}", 1)
    except BlockingIOError:
        if kind == INTERPRETER:  # a fork has a sleeper to speak for it
            tell(token, "unprobed")
        return False
    except (OSError, ValueError, IndexError):
        return True
    tell(token, "permit", kind=kind)
    return True
