"""Private copies of `os`, `time` and `open`, for all code that runs inside the guarded program.

A test in that program may replace `time.monotonic` or `os.path.exists` with a mock. If nbguard called the mock, it
would use up its side effects, add to its count of calls, and believe its answers.
"""

from __future__ import annotations

import builtins
import os as public_os
import sys
import time as public_time
from types import FunctionType, ModuleType

__all__ = ["event_loops_would_call_a_mock", "open", "os", "public_os", "time"]

open = builtins.open


def _copy(module: ModuleType, **replaced: object) -> ModuleType:
    """The copy's own Python functions look up their globals in the copy."""
    copy = ModuleType(module.__name__)
    vars(copy).update(vars(module), **replaced)
    for name, function in vars(module).items():
        if type(function) is FunctionType and function.__globals__ is vars(module):
            rebound = FunctionType(function.__code__, vars(copy), name, function.__defaults__, function.__closure__)
            rebound.__kwdefaults__ = function.__kwdefaults__
            setattr(copy, name, rebound)
    return copy


TYPE_CHECKING = False  # importing typing for this would slow the start of every probed interpreter
if TYPE_CHECKING:
    import os
    import time
else:
    os, time = _copy(public_os), _copy(public_time)
    _generic = _copy(sys.modules["genericpath"], os=os)  # `os.path` takes `exists` and the like from there
    os.path = _copy(public_os.path, os=os, **{name: getattr(_generic, name) for name in _generic.__all__})


def event_loops_would_call_a_mock() -> bool:
    """For each message that ipykernel sends, it and its event loop call these functions by their public names."""
    called = public_time.monotonic, public_time.time, public_os.getpid
    return called != (time.monotonic, time.time, os.getpid)
