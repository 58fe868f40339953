"""What the user's source says of torch_xla, for a run that ended before a probe could see it."""

from __future__ import annotations

import ast
import re

from .calls import called
from .code import Code
from .program import Program

_SPAWNS = r"torch_xla\.(?:distributed\.xla_multiprocessing\.spawn|(?:torch_xla\.)?launch)|xmp\.spawn"
_DEVICE = r"(?:torch_xla\.(?:.*\.)?|xm\.|xr\.)(?:xla_device|device|use_spmd|MpDeviceLoader|ParallelLoader)"


def _is_call_of(program: Program, call: Code[ast.Call], pattern: str) -> bool:
    """By its usual name too, since the cell with the import may not be known."""
    return any(re.fullmatch(pattern, name) for name in (program.callee(call), called(call.node)))


def asks_for_device(program: Program) -> bool:
    by_name = (given for call in program.calls(r"torch\.device|.*\.to") for given in map(call.at, call.node.args[:1]))
    return any(_is_call_of(program, call, _DEVICE) for call in program.calls(".*")) or any(
        str(program.constant(given)).partition(":")[0] == "xla" for given in by_name
    )


def spawns(program: Program, on_tpu: bool) -> bool:
    """A launch that the guarded cell does not reach started some earlier cell's workers."""
    pattern = _SPAWNS + r"|(?:accelerate\.)?(?:launchers\.)?notebook_launcher" * on_tpu
    launches = [call for call in program.calls(".*") if _is_call_of(program, call, pattern)]
    if not launches or (cell := program.running) is None or not all(call.script.in_kernel for call in launches):
        return bool(launches)
    return any(body.holds(call) for body in program.reached_from(Code(cell, cell.tree)) for call in launches)
