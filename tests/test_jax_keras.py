"""JAX, and Keras on both of its backends, for real on the CPU. Their deaths are in cases/."""

import json
from dataclasses import replace

import pytest
from advising import advised, applied, fix, ids
from harness import Kernel, need, script
from recorded import timeline_of

from nbguard.diagnosis.patterns.single_allocation import OneStatement
from nbguard.report.judge import judge
from nbguard.trace import folders, frames
from nbguard.trace import records as r
from nbguard.trace.reader import parse
from nbguard.units import MIB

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
@pytest.mark.parametrize(("backend", "recompute"), [("jax", "keras-remat"), ("tensorflow", "tf-recompute")])
def test_phases_and_refusals_on_a_real_backend(tmp_path, backend, recompute):
    need("keras", backend)
    with Kernel(tmp_path, cap_mb=2000) as kernel:
        assert not kernel.run(SET_UP.format(backend=backend) + KERAS + JAX * (backend == "jax")).errors
        own = {"copy": frames.COPYING, "jit": frames.COMPILING, "grad": frames.TRAINING} if backend == "jax" else {}
        assert json.loads(kernel.run("print(json.dumps(seen))").stdout) == PHASES | own

        # With verbose=0 on JAX nothing would read the step's result, and so nothing would raise.
        verdict = refused(kernel, "huge.fit(rows, rows, batch_size=64)")
        assert ids(verdict) == [recompute, "smaller-batch", "keras-mixed-precision"]
        assert "batch_size=32" in verdict.advice[1].code and "mixed_bfloat16" in verdict.advice[2].code
        if backend == "jax":
            verdict = refused(kernel, "step(jnp.ones(1 << 18)).block_until_ready()")
            assert ids(verdict) == ["recompute-activations", "jax-donate", "smaller-batch"]
            verdict = refused(kernel, "w = jax.device_put(np.broadcast_to(np.float32(1), (1 << 18, 1 << 18)))")
            assert ids(verdict) == ["jax-sharding", "jax-bfloat16"]


@pytest.mark.parametrize(
    ("line", "edited", "changes_results"),
    [
        ("model.predict(x, batch_size=SIZE)", "model.predict(x, batch_size=32)", False),
        ("model.fit(x, y, batch_size=SIZE)", "model.fit(x, y, batch_size=32)", True),
        ("model.fit(x, y, batch_size=SIZE, steps_per_epoch=9)", None, True),
        ("tf.distribute.TPUStrategy(); model.fit(x, y, batch_size=8)", None, True),
        ("model.fit(dataset)", None, True),
    ],
)
def test_keras_batch_is_halved_only_where_nothing_else_counts_on_it(line, edited, changes_results):
    code = f"import keras\nSIZE = 64\n{line}  # here"
    advice = fix(advised(None, code, cause="device-oom", workers=False), "smaller-batch")
    assert advice.changes_results == changes_results
    assert applied(code, advice) == code.replace(line, edited) if edited else not advice.edits


def test_keras_weights_that_do_not_fit_are_not_given_a_smaller_batch():
    code = "import keras, keras_hub\nmodel = keras_hub.models.CausalLM.from_preset(name)  # here"
    assert ids(advised(None, code, cause="device-oom", workers=False)) == ["keras-bfloat16"]


COPIES = """\
import jax, jax.numpy as jnp, numpy as np
images = np.arange(24, dtype="uint8").reshape(12, 2)
pixels = jnp.asarray(images, dtype=jnp.float32)  # here
total = 0
for start in range(0, len(pixels), 4):
    total += (pixels[start : start + 4] * 100).sum()
"""


def for_a_copy(code, later=()):
    call = r.Call("jax", "asarray", shapes={"a": [12, 2]})
    options = {"finding": OneStatement, "phase": frames.COPYING, "workers": False}
    return advised("single-allocation", code, call=call, later=later, **options)


def test_a_dataset_is_copied_a_slice_at_a_time():
    edited = applied(COPIES, fix(for_a_copy(COPIES), "feed-in-batches"))
    assert "pixels = images" in edited
    assert "(jnp.asarray(pixels[start : start + 4], dtype=jnp.float32) * 100).sum()" in edited


@pytest.mark.parametrize(
    "use",
    [
        "pixels.mean()",
        "pixels[order]",
        "images[0] = 0",
        "pixels = pixels / 255",
        "first = jax.jit(lambda: pixels[:4])",
        "def f(jnp):\n    return pixels[:4]",
    ],
)
def test_no_slices_are_copied_where_that_would_differ(use):
    assert not fix(for_a_copy(COPIES + use), "feed-in-batches").edits


def test_no_slices_are_copied_while_later_cells_are_unknown():
    assert not fix(for_a_copy(COPIES, later=None), "feed-in-batches").edits


def test_weights_are_not_taken_for_a_dataset():
    code = "import jax\nweights = jax.device_put(loaded)  # here\napply(weights['dense'])"
    assert "feed-in-batches" not in ids(for_a_copy(code))


@pytest.mark.parametrize(("item", "can_be_mapped"), [("(weights, loss)", False), ("(np.asarray(weights), 1)", True)])
def test_kept_jax_arrays_are_not_given_to_a_function_for_numpys(item, can_be_mapped):
    code = (
        f"import jax, numpy as np\nkept = []\nfor x in rows:\n    weights, loss = f(x)\n    kept.append({item})  # here"
    )
    holder = r.Holder("kept", 3000 * MIB, "list", rows=750, item_type="tuple", item_bytes=4 * MIB)
    verdict = advised("leak", code, {"runtime.jax": "cpu"}, holder=holder, workers=False)
    assert ("items-on-disk" in ids(verdict)) == can_be_mapped


@pytest.mark.training
def test_predict_on_batch_gives_what_predict_did(tmp_path):
    """No case dies of this: neither TensorFlow 2.15 nor 2.22 leaked enough in 300 calls."""
    need("tensorflow")
    code = """import keras, numpy as np
keras.utils.set_random_seed(0)
given = keras.Input((4,))
hidden = keras.layers.Dropout(0.5)(keras.layers.BatchNormalization()(given))
model = keras.Model(given, [keras.layers.Dense(2)(hidden), hidden])
for x in np.arange(24.0).reshape(3, 2, 4):
    print(repr(model.predict(x, verbose=0)))  # here"""
    call = r.Call("keras", "Functional.predict", shapes={"x": [2, 4]})
    edited = applied(code, fix(advised("leak", code, call=call, workers=False), "predict-on-batch"))
    before, after = (script(each, tmp_path).stdout for each in (code, edited))
    assert before == after and before.count("array(") == 6
