"""Finds what holds the memory in a namespace: variables, `Out` entries and the stored traceback.

It reads sizes without copying anything or running any of the user's code, samples long containers, and counts shared
storage once.
"""

from __future__ import annotations

import gc
import re
import sys
from collections.abc import Mapping
from io import BytesIO
from itertools import islice
from time import perf_counter
from types import BuiltinFunctionType, FrameType, FunctionType, ModuleType, TracebackType
from typing import Any

from ..errors import from_signal_handler
from ..units import MIB
from .inspection import attributes, class_name, imported, is_instance, module_name

SAMPLE = 64
MAX_DEPTH = 12
CO_OPTIMIZED = 1  # the code is a function's, not a cell's or a module's
_HISTORY = re.compile(r"_{1,3}|_\d+")
_SHELL_NAMES = re.compile(r"In|Out|exit|quit|get_ipython|_[iod]h|_i+\d*|__\w+__")
_OPAQUE = (ModuleType, type, FunctionType, BuiltinFunctionType, FrameType)
_OPAQUE_PACKAGES = ("IPython", "ipykernel", "zmq", "logging", "threading", "asyncio", "nbguard", "_nbguard")


def _is(value: object, module: str, name: str) -> bool:
    return is_instance(value, imported(module, name))


def _is_exactly(value: object, *kinds: object) -> bool:
    return any(type(value) is kind for kind in kinds)


def _is_plain_tensor(value: object) -> bool:
    """Every method of any other calls `__torch_function__`, which may be the user's."""
    exact = _is_exactly(value, imported("torch", "Tensor"), imported("torch.nn.parameter", "Parameter"))
    return exact and not imported("torch.overrides", "has_torch_function")((value,))


def _array_field(array: object, name: str) -> Any:
    """As NumPy has it, whatever a subclass has put in its place."""
    return vars(imported("numpy", "ndarray"))[name].__get__(array)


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
        if issubclass(type(value), _OPAQUE) or module_name(type(value)).partition(".")[0] in _OPAQUE_PACKAGES:
            return 0
        try:
            if _is(value, "torch", "Tensor"):
                return self._tensor(value, depth) if _is_plain_tensor(value) else 0
            if _is(value, "numpy", "ndarray"):
                return self._array(value, depth)
            if _is_exactly(value, bytes, bytearray, str, int, float):
                return sys.getsizeof(value) * self._first(id(value), value, sys.getsizeof(value))
            if not self._first(id(value), value, MIB if depth == 0 else 0) or depth > MAX_DEPTH:
                return 0
            return self._container(value, depth)
        except Exception as error:  # a lazy, remote or half-built object
            if from_signal_handler(error):
                raise
            return 0

    def _tensor(self, tensor: Any, depth: int) -> float:
        if tensor.device.type != "cpu":
            return 0
        storage = tensor.untyped_storage()
        own = storage.nbytes() * self._first(("data", storage.data_ptr()), tensor, storage.nbytes())
        return float(own + (self.size(tensor.grad, depth + 1) if tensor.is_leaf and tensor.grad is not None else 0))

    def _array(self, array: Any, depth: int) -> float:
        base, size_bytes, count, dtype = (_array_field(array, name) for name in ("base", "nbytes", "size", "dtype"))
        if base is not None:  # a view, or a memory map, which costs no RAM
            return self.size(base, depth + 1)
        if not self._first(id(array), array, size_bytes):
            return 0
        places = range(0, count, max(1, count // SAMPLE)) if dtype.kind == "O" else ()
        return float(size_bytes + self._estimate([_array_field(array, "item")(i) for i in places], count, depth))

    def _container(self, value: Any, depth: int) -> float:
        if _is_exactly(value, imported("pyarrow", "ChunkedArray"), imported("pyarrow", "Table")):
            return float(min(value.nbytes, sys.modules["pyarrow"].total_allocated_bytes()))
        if _is_exactly(value, BytesIO):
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
        if code.co_flags & CO_OPTIMIZED and code.co_name != "run_code":
            values += traceback.tb_frame.f_locals.values()
        traceback = traceback.tb_next
    return values


def _rows(value: Any) -> int | None:
    """Only where the length is stored. A DataLoader, a Subset and the like would ask the user's dataset."""
    if _is_exactly(value, imported("torch.utils.data.dataset", "TensorDataset")):
        value = next(iter(attributes(value).get("tensors", ())), None)
    if _is(value, "numpy", "ndarray") or _is_plain_tensor(value):
        return next(iter(_array_field(value, "shape") if _is(value, "numpy", "ndarray") else value.shape), None)
    tables = ("pandas", "DataFrame"), ("pandas", "Series"), ("datasets.arrow_dataset", "Dataset")
    counted = _is_exactly(value, list, tuple, dict, set, frozenset, bytearray, *(imported(*table) for table in tables))
    return len(value) if counted else None


def largest(namespace: Mapping[str, object], budget_s: float, count: int = 12) -> list[dict[str, Any]]:
    """The largest holders, each with the other names that keep the same memory alive."""
    items = [(name, value) for name, value in list(namespace.items()) if type(name) is str]
    roots = [(n, "variable", v) for n, v in items if not (_SHELL_NAMES.fullmatch(n) or _HISTORY.fullmatch(n))]
    if type(outputs := namespace.get("_oh")) is dict:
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
                "type": "traceback" if stored else class_name(type(value)),
                "rows": None if stored else _rows(value),
            }
            found[name] = {"name": name, "bytes": size_bytes, "kind": kind, "aliases": [], **described}
    return sorted(found.values(), key=lambda holder: -holder["bytes"])[:count]
