"""Memory that no live object holds: cycles that await the collector, and freed blocks that glibc keeps."""

from __future__ import annotations

import ctypes
import gc
import sys
from collections import Counter, deque
from functools import partial
from itertools import chain, compress, filterfalse, repeat
from operator import is_, is_not, itemgetter, methodcaller
from typing import Any

from ...unpatched import time
from .walk import Walk, reference_counts

NEWEST = 3000
MAX_BLOCKS = 900_000  # allocated; the oldest generation can only be listed whole. A kernel with torch has 620,000
_LONG: tuple[Any, ...] = (list, dict, tuple, set, deque)


class _MallocInfo(ctypes.Structure):
    _fields_ = (("before", ctypes.c_size_t * 8), ("free_bytes", ctypes.c_size_t), ("top_bytes", ctypes.c_size_t))


class FreedHeap:
    def __init__(self) -> None:
        self._ask = getattr(ctypes.PyDLL(None), "mallinfo2", None)  # glibc 2.33 and later
        if self._ask:
            self._ask.restype = _MallocInfo

    def bytes(self) -> int | None:
        """glibc visits every free block for this, so once that has taken long it is not asked again."""
        if self._ask is None:
            return None
        began_s, free_bytes = time.thread_time(), int(self._ask().free_bytes)
        self._ask = self._ask if time.thread_time() - began_s < 0.01 else None
        return free_bytes


def _referents(value: object) -> list[object]:
    """What only a long collection refers to passes for alive."""
    for kind in _LONG:
        if issubclass(type(value), kind) and kind.__len__(value) > 64:
            return []
    return gc.get_referents(value)


def _add_newest(objects: list[object], generation: int) -> None:
    """Without tuples, and with no bytecode in between: C code may be filling one, and fails if it is referred to."""
    listed: list[object] = []
    newest = map(itemgetter(slice(len(objects) - NEWEST, None)), map(gc.get_objects, [generation]))
    wanted = compress(listed, map(is_not, map(type, listed), repeat(tuple)))
    steps = partial(listed.extend, chain.from_iterable(newest)), partial(objects.extend, wanted), listed.clear
    list(map(methodcaller("__call__"), steps))


def _garbage_among(objects: list[object]) -> list[object]:
    """Those that only one another refer to. It is the collector's own test."""
    objects += {id(part): part for value in objects for part in _referents(value) if type(part) is tuple}.values()
    ids = set(map(id, objects))
    edges = {id(value): [key for key in map(id, _referents(value)) if key in ids] for value in objects}
    inside = Counter(target for targets in edges.values() for target in targets)
    counts = zip(map(id, objects), reference_counts(objects), strict=True)
    alive = [key for key, count in counts if count > inside[key]]
    while alive:
        alive += edges.pop(alive.pop(), ())
    return [value for value in objects if id(value) in edges]


def newest_garbage() -> list[object]:
    small = sys.getallocatedblocks() < MAX_BLOCKS
    objects: list[object] = []
    try:
        for generation in (0, 1, 2) if small else (0, 1) if gc.get_count()[0] < 50_000 else ():
            if len(objects) < NEWEST:
                _add_newest(objects, generation)
        objects[:] = filterfalse(partial(is_, objects), objects)
        return _garbage_among(objects)
    finally:
        objects.clear()  # some of them refer to this list


class Garbage:
    """Stands for all of it."""


def add_garbage(walk: Walk, garbage: list[object]) -> None:
    """What live objects hold has its owner by now. Later ones wait, or the time is gone before any has a size."""
    if node := walk.add(None, "gc.get_objects()", Garbage(), 0):
        node.kind, node.sealed = "garbage", True
        for place, value in enumerate(garbage[: walk.max_nodes // 4]):
            walk.add(node, "", value, 1 + place)
