"""Which framework a failure came from. A notebook often imports several, and each has its own remedies."""

from __future__ import annotations

import re
from enum import Enum, auto

from ..trace.frames import EVALUATION, MODEL, TRAINING, phase_of
from .run_facts import RunFacts


class Framework(Enum):
    KERAS = auto()
    JAX = auto()
    TENSORFLOW = auto()
    TORCH = auto()


# Its packages, and the words of its errors. Keras comes before the backends that it calls.
_SIGNS = {
    Framework.KERAS: ({"keras", "tf_keras"}, r"-packages/(?:tf_)?keras/"),
    Framework.JAX: ({"jax", "jaxlib", "flax"}, r"(?:Xla|Jax)RuntimeError"),
    Framework.TENSORFLOW: ({"tensorflow"}, r"ResourceExhaustedError|OOM when allocating tensor"),
    Framework.TORCH: ({"torch", "torch_xla"}, r"CUDA out of memory|\btorch\.|Bad StatusOr"),
}
# Keras takes its own frames out of a traceback, so the user's line has to tell.
_KERAS_CALLS = {
    TRAINING: r"fit|train_on_batch",
    EVALUATION: r"predict|evaluate|generate|(?:predict|test)_on_batch",
    MODEL: r"load_model|load_weights|from_preset",
}


def is_named(run: RunFacts, framework: Framework) -> bool:
    """By the failure's traceback or its message."""
    error = run.diagnosis.ending.error if run.diagnosis.ending else None
    files = "\n".join(frame.file for frame in error.frames) if error else ""
    packages = {*re.findall(r"-packages/(\w+)/", files), *run.logged_packages}
    names, words = _SIGNS[framework]
    return bool(names & packages) or run.printed(words)


def failed_in(run: RunFacts) -> Framework | None:
    return next((framework for framework in _SIGNS if is_named(run, framework)), None) or _only_one_used(run)


def _only_one_used(run: RunFacts) -> Framework | None:
    if run.on_xla:
        return Framework.TORCH
    used = [each for each in Framework if run.program.imports(each.name.lower())]
    if Framework.KERAS in used and Framework.TORCH not in used:
        return Framework.KERAS
    return used[0] if len(used) == 1 else None


def failed_phase(run: RunFacts) -> str | None:
    """What the framework was doing when the device ran out of memory."""
    if run.blamed and failed_in(run) in (Framework.KERAS, Framework.TENSORFLOW):
        for phase, calls in _KERAS_CALLS.items():
            if any(part.calls(calls) for part in run.blamed.head):
                return phase
    error = run.diagnosis.ending.error if run.diagnosis.ending else None
    in_traceback = phase_of((frame.file, frame.function) for frame in error.frames) if error else None
    return in_traceback or next((p.phases[-1].name for p in run.processes if p.errors and p.phases), None)


def device_stack(run: RunFacts) -> str:
    """The key under which a rule has its words for what was using the device: `xla`, `tpu`, or a framework's name."""
    framework = failed_in(run)
    if framework is None and run.on_tpu:
        return "tpu"
    if framework is None or framework is Framework.TORCH:
        return "xla" if run.on_xla or run.on_tpu else "torch"
    return framework.name.lower()
