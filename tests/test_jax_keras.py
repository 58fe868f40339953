"""JAX, and Keras on both of its backends, for real on the CPU. Their deaths are in cases/."""

import json
from dataclasses import replace

import pytest
from advising import advised, applied, fix, ids
from harness import Kernel, need
from recorded import timeline_of

from nbguard.report.judge import judge
from nbguard.trace import folders, frames
from nbguard.trace import records as r
from nbguard.trace.reader import parse

HBM = "RESOURCE_EXHAUSTED: XLA:TPU compile permanent error. Ran out of memory in memory space hbm."
# The limit on addresses has a huge array refused, however the machine overcommits.
SET_UP = """
import json, os, resource, traceback
resource.setrlimit(resource.RLIMIT_AS, (64 << 30, 64 << 30))
os.environ["KERAS_BACKEND"] = "{backend}"
import keras, numpy as np
from nbguard.trace.frames import phase_of
seen = {{}}
def note(name):
    seen.setdefault(name, phase_of((each.filename, each.name) for each in traceback.extract_stack()))
"""
KERAS = """
class Noting(keras.layers.Dense):
    def call(self, x):
        if "fit" in seen:
            note("traced")
        return super().call(x)
    def save_own_variables(self, store):
        note("save")
        super().save_own_variables(store)
    def load_own_variables(self, store):
        note("load")
        super().load_own_variables(store)
small, rows = keras.Sequential([keras.Input((1,)), Noting(1)]), np.ones((64, 1), "float32")
small.compile("sgd", "mse")
small(rows)
calls = keras.callbacks.LambdaCallback(
    on_train_batch_begin=lambda *_, **__: note("fit"), on_predict_begin=lambda *_, **__: note("predict")
)
small.fit(rows, rows, callbacks=[calls], verbose=0)
small.predict(rows, callbacks=[calls], verbose=0)
small.save_weights("small.weights.h5")
small.load_weights("small.weights.h5")
layers = [keras.layers.RepeatVector(1 << 16), keras.layers.Dense(1 << 14, "tanh"), keras.layers.GlobalMaxPooling1D()]
huge = keras.Sequential([keras.Input((1,)), *layers, keras.layers.Dense(1)])
huge.compile("sgd", "mse")
"""
JAX = """
import jax, jax.numpy as jnp
class Rows:
    def __array__(self, *_, **__):
        note("copy")
        return rows
jnp.asarray(Rows())
jax.jit(lambda x: note("jit"))(1.0)
jax.grad(lambda x: note("grad") or x)(1.0)
step = jax.jit(jax.grad(lambda x: jnp.tanh(jnp.cumsum(jnp.outer(x, x), 0)).sum()))
"""
PHASES = {
    "fit": frames.TRAINING,
    "traced": frames.COMPILING,
    "predict": frames.EVALUATION,
    "save": frames.CHECKPOINT,
    "load": frames.MODEL,
}


def refused(kernel, code):
    """The cell's verdict, and the one that it would have had with a TPU's message in the same traceback."""
    assert kernel.run(f"%%guard\n{code}").ended.endswith("Error")
    trace = max(kernel.runs.glob(f"*/{folders.TRACE}"), key=lambda path: path.stat().st_mtime_ns)
    records = [parse(line) for line in trace.read_bytes().splitlines()]
    on_cpu = judge(timeline_of(records))
    assert (on_cpu.cause, on_cpu.confidence) == ("host-oom", "confirmed")
    on_tpu = judge(timeline_of([replace(each, message=HBM) if isinstance(each, r.Error) else each for each in records]))
    assert on_tpu.cause == "device-oom"
    return on_tpu


@pytest.mark.training
@pytest.mark.parametrize(("backend", "recompute"), [("jax", "RematScope"), ("tensorflow", "tf.recompute_grad")])
def test_phases_and_refusals_on_a_real_backend(tmp_path, backend, recompute):
    need("keras", backend)
    with Kernel(tmp_path, cap_mb=2000) as kernel:
        assert not kernel.run(SET_UP.format(backend=backend) + KERAS + JAX * (backend == "jax")).errors
        own = {"copy": frames.COPYING, "jit": frames.COMPILING, "grad": frames.TRAINING} if backend == "jax" else {}
        assert json.loads(kernel.run("print(json.dumps(seen))").stdout) == PHASES | own

        # With verbose=0 on JAX nothing would read the step's result, and so nothing would raise.
        verdict = refused(kernel, "huge.fit(rows, rows, batch_size=64)")
        assert ids(verdict) == ["recompute-activations", "smaller-batch", "bfloat16"]
        assert recompute in verdict.advice[0].text
        assert "batch_size=32" in verdict.advice[1].code and "mixed_bfloat16" in verdict.advice[2].text
        if backend == "jax":
            verdict = refused(kernel, "step(jnp.ones(1 << 18)).block_until_ready()")
            assert ids(verdict) == ["recompute-activations", "jax-donate", "smaller-batch"]
            verdict = refused(kernel, "w = jax.device_put(np.broadcast_to(np.float32(1), (1 << 18, 1 << 18)))")
            assert ids(verdict) == ["bfloat16", "shard-the-model"]


@pytest.mark.parametrize(
    ("line", "is_edited"),
    [
        ("model.predict(x, batch_size=SIZE)", True),
        ("model.fit(x, y, batch_size=SIZE)", True),
        ("model.fit(x, y, batch_size=SIZE, steps_per_epoch=9)", False),
        ("tf.distribute.TPUStrategy(); model.fit(x, y, batch_size=8)", False),
        ("model.fit(dataset)", False),
    ],
)
def test_keras_batch_is_halved_where_it_is_kept_and_only_if_nothing_else_counts_on_it(line, is_edited):
    code = f"import keras\nSIZE = 64\n{line}  # here"
    advice = fix(advised(None, code, cause="device-oom", workers=False), "smaller-batch")
    assert advice.changes_results
    assert applied(code, advice) == code.replace("64", "32") if is_edited else not advice.edits


def test_keras_weights_that_do_not_fit_are_not_given_a_smaller_batch():
    code = "import keras, keras_hub\nmodel = keras_hub.models.CausalLM.from_preset(name)  # here"
    assert ids(advised(None, code, cause="device-oom", workers=False)) == ["bfloat16"]
