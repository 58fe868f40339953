"""The address space that a ceiling leaves for the stacks of native threads, whose pools start unannounced.

Linux cannot tell a stack from data, so one allocation that fits this room and not the headroom kills the kernel.
The room is therefore no larger than the pools that can start now.
"""

from __future__ import annotations

import resource
import sys

from ..units import MIB
from ..unpatched import os

_CORES = os.cpu_count() or 1
# OpenMP, BLAS and Rust's pools have a thread for each core, and gloo starts three.
_USUAL_THREADS = 2 + _CORES
# On 2 cores, the first computation in JAX or torch_xla starts 11 threads, and in TensorFlow it takes 80 MiB of stacks.
_MOST_THREADS = 8 + 4 * _CORES
_WITH_SEVERAL_POOLS = ("jaxlib", "tensorflow", "torch_xla", "pyarrow", "polars", "grpc")


def thread_room_bytes(only_reading: bool) -> int:
    """`only_reading` says that the code is inside a call which fills large buffers from a file, and starts no pool."""
    has_several_pools = any(library in sys.modules for library in _WITH_SEVERAL_POOLS)
    threads = _MOST_THREADS if has_several_pools and not only_reading else _USUAL_THREADS
    stack_bytes = resource.getrlimit(resource.RLIMIT_STACK)[0]
    return threads * (stack_bytes if stack_bytes > 0 else 8 * MIB)
