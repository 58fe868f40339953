"""Finds what holds the memory in a namespace: variables, `Out` entries and the stored traceback.

It reads sizes without copying or computing anything, samples long containers, and counts shared storage once.
"""

from __future__ import annotations

import gc
import re
import sys
from collections.abc import Mapping
from contextlib import suppress
from itertools import islice
from time import perf_counter
from types import BuiltinFunctionType, FrameType, FunctionType, ModuleType, TracebackType
from typing import Any

from ..units import MIB
from .tracing import is_function

SAMPLE = 64
MAX_DEPTH = 12
_HISTORY = re.compile(r"_{1,3}|_\d+")
_SHELL_NAMES = re.compile(r"In|Out|exit|quit|get_ipython|_[iod]h|_i+\d*|__\w+__")
_OPAQUE = (ModuleType, type, FunctionType, BuiltinFunctionType, FrameType)
_OPAQUE_PACKAGES = ("IPython", "ipykernel", "zmq", "logging", "threading", "asyncio", "nbguard", "_nbguard")


def _is(value: object, module: str, name: str) -> bool:
    kind = getattr(sys.modules.get(module), "__dict__", {}).get(name)
    return isinstance(kind, type) and issubclass(type(value), kind)  # isinstance would ask a proxy for __class__


class _Sizer:
    def __init__(self) -> None:
        self.deadline_s = 0.0
        self.name = ""
        self.sharing: set[str] = set()  # names counted earlier that hold large parts of this one
        self._owners: dict[object, tuple[str, object]] = {}

    def _first(self, key: object, keep: object, size_bytes: int = 0) -> bool:
        if key not in self._owners:
            self._owners[key] = self.name, keep  # kept, so that its id is not reused
            return True
        if size_bytes >= MIB:
            self.sharing.add(self._owners[key][0])
        return False

    def size(self, value: Any, depth: int = 0) -> float:
        kind = type(value)
        if issubclass(kind, _OPAQUE) or str(kind.__module__).partition(".")[0] in _OPAQUE_PACKAGES:
            return 0
        try:
            if _is(value, "torch", "Tensor"):
                return self._tensor(value, depth)
            if _is(value, "numpy", "ndarray"):
                return self._array(value, depth)
            if kind in (bytes, bytearray, str, int, float):
                return sys.getsizeof(value) * self._first(id(value), value, sys.getsizeof(value))
            if not self._first(id(value), value, MIB if depth == 0 else 0) or depth > MAX_DEPTH:
                return 0
            return self._container(value, depth)
        except Exception:  # a lazy, remote or half-built object
            return 0

    def _tensor(self, tensor: Any, depth: int) -> float:
        if tensor.device.type != "cpu":
            return 0
        storage = tensor.untyped_storage()
        own = storage.nbytes() * self._first(("data", storage.data_ptr()), tensor, storage.nbytes())
        return float(own + (self.size(tensor.grad, depth + 1) if tensor.is_leaf and tensor.grad is not None else 0))

    def _array(self, array: Any, depth: int) -> float:
        if array.base is not None:  # a view, or a memory map, which costs no RAM
            return self.size(array.base, depth + 1)
        if not self._first(("data", array.ctypes.data), array, array.nbytes):
            return 0
        items = array.flat[:: max(1, array.size // SAMPLE)] if array.dtype == object else ()
        return float(array.nbytes + self._estimate(list(items), array.size, depth))

    def _container(self, value: Any, depth: int) -> float:
        if _is(value, "pyarrow", "ChunkedArray") or _is(value, "pyarrow", "Table"):
            return float(min(value.nbytes, sys.modules["pyarrow"].total_allocated_bytes()))
        if type(value).__module__ == "_io" and type(value).__name__ == "BytesIO":
            return sys.getsizeof(value)
        for kind in (list, tuple, dict, set, frozenset):
            if issubclass(type(value), kind):
                base: Any = kind
                count, own = base.__len__(value), base.__sizeof__(value)
                if kind in (list, tuple):
                    items = base.__getitem__(value, slice(None, None, max(1, count // SAMPLE)))
                else:
                    items = islice(dict.values(value) if kind is dict else base.__iter__(value), 4 * SAMPLE)
                return float(own + self._estimate(list(items), count, depth))
        parts = gc.get_referents(value)
        return self._estimate(parts[:: max(1, len(parts) // (4 * SAMPLE))], len(parts), depth)

    def _estimate(self, items: list[object], count: int, depth: int) -> float:
        sizes = []
        for item in items:
            sizes.append(self.size(item, depth + 1))
            if perf_counter() > self.deadline_s:
                break
        # Scale up only a sample of like items: one large item among many references to it is not many.
        typical = sorted(sizes)[len(sizes) // 2] if len(sizes) > 2 else 0
        return sum(sizes) + typical * (count - len(sizes))


def _traceback_locals() -> list[object]:
    values: list[object] = []
    traceback: TracebackType | None = getattr(sys, "last_traceback", None)
    while traceback:
        code = traceback.tb_frame.f_code
        if is_function(code) and code.co_name != "run_code":
            values += traceback.tb_frame.f_locals.values()
        traceback = traceback.tb_next
    return values


def _rows(value: Any) -> int | None:
    package = str(type(value).__module__).partition(".")[0]
    with suppress(Exception):
        if package in ("builtins", "numpy", "pandas", "datasets", "torch") and not isinstance(value, (bytes, str)):
            return len(value)
    return None


def largest(namespace: Mapping[str, object], budget_s: float, count: int = 12) -> list[dict[str, Any]]:
    """The largest holders, each with the other names that keep the same memory alive."""
    items = [(name, value) for name, value in list(namespace.items()) if isinstance(name, str)]
    roots = [(n, "variable", v) for n, v in items if not (_SHELL_NAMES.fullmatch(n) or _HISTORY.fullmatch(n))]
    if isinstance(outputs := namespace.get("_oh"), dict):
        roots += [(f"Out[{number}]", "output", value) for number, value in list(outputs.items())]
    roots.append(("sys.last_traceback", "traceback", _traceback_locals()))
    sizer, end_s = _Sizer(), perf_counter() + budget_s
    found: dict[str, dict[str, Any]] = {}
    for name, kind, value in roots:
        sizer.name, sizer.sharing = name, set()
        sizer.deadline_s = (perf_counter() + end_s) / 2  # half of what is left: one tangle cannot starve the rest
        size_bytes = int(sizer.size(value))
        for owner in sizer.sharing & found.keys():
            found[owner]["aliases"].append(name)
        if size_bytes >= MIB:
            stored = kind == "traceback"
            described = {
                "type": "traceback" if stored else type(value).__name__,
                "rows": None if stored else _rows(value),
            }
            found[name] = {"name": name, "bytes": size_bytes, "kind": kind, "aliases": [], **described}
    return sorted(found.values(), key=lambda holder: -holder["bytes"])[:count]
