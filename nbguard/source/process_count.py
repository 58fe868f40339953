"""Follows the number of ranks wherever the code spells it out, so that all of those places can change together."""

from __future__ import annotations

import ast
import re

from .calls import method
from .code import Changes, Code
from .program import Program
from .settings import key_of, setting, setting_value

_SIZES = ("nprocs", "num_processes", "num_replicas", "world_size")
_MAY_BE_A_COUNT = ast.Constant | ast.Name | ast.Attribute | ast.Subscript


def with_count(program: Program, old: int, new: int) -> Changes | None:
    """None if a number elsewhere may be that count too."""
    sizes = [size for call in program.everywhere(ast.Call) for size in _sizes_given(call)]
    written = {setting(program, size) for size in sizes if setting_value(program, size) == old}
    untraced = any(not _is_traced(setting(program, size)) for size in sizes)
    for value in program.everywhere(ast.expr):
        if isinstance(value.node, _MAY_BE_A_COUNT) and (untraced or _divides_work(value)):
            number = setting_value(program, value)
            if type(number) is int and number == old and setting(program, value) not in written:
                return None
    return [change for number in sorted(written, key=program.position) for change in number.swap(str(new))]


def _sizes_given(call: Code[ast.Call]) -> list[Code[ast.expr]]:
    sizes = [call.argument(name) for name in _SIZES]
    if re.fullmatch(r"\w*Distributed\w*Sampler", method(call.node)):
        sizes.append(call.argument("num_replicas", 1))
    elif method(call.node) == "spawn":
        sizes.append(call.argument("nprocs", 2))
    return [size for size in sizes if size]


def _is_traced(size: Code[ast.expr]) -> bool:
    """Whether it is written down here, or asks the runtime."""
    parts = (each.node for each in size.under(ast.expr))
    names = (key_of(node) or getattr(node, "id", None) or getattr(node, "value", None) for node in parts)
    asks = any(re.search(r"(?i)world_size|num_processes|device_count", name) for name in names if type(name) is str)
    return asks or isinstance(size.node, ast.Constant)


def _divides_work(number: Code[ast.expr]) -> bool:
    match number.parent.node:
        case ast.Slice(step=step) | ast.BinOp(op=ast.FloorDiv() | ast.Div() | ast.Mod(), right=step):
            return step is number.node
        case ast.Call() as call:
            return method(call).endswith(("range", "shard", "split", "chunk", "Barrier"))
        case ast.keyword(name):
            return name in ("num_shards", "parties")
    return isinstance(number.parent.node, ast.Compare)
