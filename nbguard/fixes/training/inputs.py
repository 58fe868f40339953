"""Recipes for a model's inputs that are prepared, copied or buffered all at once."""

from __future__ import annotations

import ast
import math

from ...diagnosis.facts import Cause, Pattern
from ...diagnosis.patterns.single_allocation import OneStatement
from ...source.code import Code
from ...source.settings import whole_number
from ...trace.frames import COPYING
from ...trace.records import Call
from ...units import GIB
from ..evidence import active_calls, feeding, is_inside_call, power_of_two, ran_in, result_name, shown
from ..examples import Examples
from ..frameworks import failed_phase
from ..rule import Fix, Rank, Rule
from ..run_facts import RunFacts
from .jax_steps import compiled_functions, host_phase
from .shorter_queue import SMALL_BUFFER

_TOKENIZED = """\
{made} = {{}}
for start in range(0, len({texts}), 1000):
    for key, rows in {call}.items():
        {made}.setdefault(key, []).extend(numpy.array(row, "int32") for row in rows)"""
_TF = "import tensorflow as tf\nrows = tf.data.Dataset.list_files(pattern).map(decode)"


def _tokenizes_at_once(run: RunFacts) -> Fix | None:
    blamed = run.blamed
    if not blamed or not is_inside_call(run) or run.measured_call("datasets"):
        return None
    if calls := active_calls(run, "encode_batch(?:_fast)?"):
        return Fix({"call": shown(calls[0]), "made": result_name(run, calls[0])}, saves_bytes=run.finding.bytes)
    seen = run.measured_call("transformers", r"\w*(?:Tokenizer|Backend)\w*\.\w+") or ran_in(
        run, "/transformers/tokeniz"
    )
    calls = [call for part in blamed.head for call in part.under(ast.Call) if _is_tokenizer(run, call)]
    if not (seen and calls) or (blamed.loops and run.finding.rate_bytes_per_s):
        return None
    call, made = calls[0], result_name(run, calls[0])
    fix = Fix({"call": shown(call), "made": made}, saves_bytes=run.finding.bytes)
    match call.node.args, call.parent.node:
        case [ast.Name() | ast.Attribute() as node], ast.Assign() if not call.argument("return_tensors"):
            texts = call.at(node)
            part = call.rewritten(texts.swap(f"{texts.text}[start : start + 1000]"))
            fix.example = "import numpy\n" + _TOKENIZED.format(made=made, texts=texts.text, call=part)
            fix.instead_of = call.statement
    return fix


def _is_tokenizer(run: RunFacts, call: Code[ast.Call]) -> bool:
    name = run.program.callee(call)
    has_options = any(map(call.argument, ("padding", "truncation", "max_length", "return_tensors")))
    return (
        has_options or (name.endswith(")") and "Tokenizer" in name) or (name == "?" and call.parent == call.statement)
    )


def _copied_whole(run: RunFacts) -> Fix | None:
    on_device = run.diagnosis.cause is Cause.DEVICE_OOM
    is_copying = (failed_phase(run) if on_device else host_phase(run)) == COPYING
    for call in run.at_blamed(r"jax\.(?:device_put|numpy\.(?:as)?array)") if is_copying else ():
        how = "Keep the data in NumPy, and give it one batch at a time."
        return Fix({"call": shown(call), "how": how}) if _is_used_in_parts(run, call) else None
    if on_device or not is_inside_call(run):
        return None
    if is_copying and compiled_functions(run.program):
        return Fix({"call": "jit", "how": "Give the compiled function only the rows that it needs, as arguments."})
    how = "Feed batches from tf.data.Dataset.from_generator or a keras.utils.PyDataset."
    if calls := run.at_blamed(r"tensorflow\..*\.from_tensor_slices"):
        return Fix({"call": shown(calls[0]), "how": how})
    measured = run.measured_call(r"tensorflow|keras|tf_keras", r"\w+\.(?:fit|predict|evaluate)")
    if measured and 4 * math.prod(measured.shapes.get("x", [0])) > run.finding.bytes / 3:
        return Fix({"call": f"{measured.name}()", "how": how})
    return None


def _is_used_in_parts(run: RunFacts, copy: Code[ast.Call]) -> bool:
    """Rows are; weights are needed whole, or by name."""
    statement = copy.statement.node
    made = [copy.at(target) for target in statement.targets] if isinstance(statement, ast.Assign) else []
    uses = (read.parent.node for target in made for read in run.program.reads(target))
    return any(isinstance(use, ast.Subscript) and not isinstance(use.slice, ast.Constant) for use in uses)


def _pipeline_steps(run: RunFacts, name: str) -> list[Code[ast.Call]]:
    """The steps of that name in the tf.data pipeline that was being read."""
    is_read = run.uses("tensorflow") and is_inside_call(run)
    return [call for call in feeding(run, name) if call.receiver] if is_read else []


def _cached_in_memory(run: RunFacts) -> Fix | None:
    calls = [call for call in _pipeline_steps(run, "cache") if not (call.node.args or call.node.keywords)]
    return Fix(saves_bytes=run.finding.bytes) if calls else None


def _shuffles_large_elements(run: RunFacts) -> Fix | None:
    for call in _pipeline_steps(run, "shuffle"):
        given = call.argument("buffer_size", 0)
        size = whole_number(run.program, given)
        is_tensorflows = not run.program.callee(call).startswith(("numpy", "random", "sklearn", "datasets"))
        if given and is_tensorflows and (size is None or size > SMALL_BUFFER):
            return Fix({"count": max(2, power_of_two(size / 16, 256)) if size else 64})
    return None


RULES = [
    Rule(
        "tokenize-in-parts",
        evidence="One call tokenises a whole corpus",
        find=_tokenizes_at_once,
        rank=Rank.FIRST,
        text="Make `{made}` from 1,000 texts at a time, and keep only their ids. One `{call}` on the whole corpus "
        "keeps an Encoding, with strings and offsets, for every token.",
        condition="it is given a list of texts, pads to a fixed length or not at all, and nothing needs word_ids()",
        examples=[
            Examples(
                call=Call("transformers", "BertTokenizerFast.__call__"),
                recipes={
                    "ids = tok(lines, truncation=True)": "tok(lines[start : start + 1000], truncation=True).items()",
                    "found = tok.encode_batch(lines)": "Make `found` from",
                },
            )
        ],
    ),
    Rule(
        "feed-in-batches",
        evidence="JAX, Keras or tf.data copies a whole dataset",
        find=_copied_whole,
        causes=[Cause.HOST_OOM, Cause.DEVICE_OOM],
        rank=Rank.FIRST,
        text="`{call}` copies all that it is given. {how}",
        condition="each step needs only its own rows, and you shuffle their indices yourself",
        examples=[
            Examples(
                finding=OneStatement(Pattern.SINGLE_ALLOCATION, 3 * GIB, phase=COPYING),
                call=Call("jax", "asarray"),
                recipes={"import jax.numpy as jnp\nx = jnp.asarray(rows)  # here\nstep(x[i : i + 9])": "in NumPy"},
                silent=["import jax.numpy as jnp\nweights = jnp.asarray(rows)  # here\nstep(weights)"],
            )
        ],
    ),
    Rule(
        "cache-to-file",
        evidence="A tf.data pipeline caches in memory",
        find=_cached_in_memory,
        text="Give the pipeline's cache() a file name: without one it keeps every element in RAM.",
        condition="the file is new for each run, since an old one would be read, and each pass goes to its end",
        example='.cache(tempfile.mkdtemp(dir=".") + "/cache")',
        examples=[Examples(pattern=Pattern.LEAK, recipes={f"{_TF}.cache()\nmodel.fit(rows)": "a file name"})],
    ),
    Rule(
        "smaller-shuffle",
        evidence="A tf.data pipeline has a large shuffle buffer",
        find=_shuffles_large_elements,
        text="shuffle() holds buffer_size finished elements in RAM. Move it before map(), where they are still file "
        "names or indices, or lower buffer_size to {count}.",
        condition="the order may differ. It stays the same if shuffle() only moves past a map() that draws no numbers",
        examples=[Examples(recipes={f"{_TF}.shuffle(4096)\nmodel.fit(rows)": "buffer_size to 256"})],
    ),
]
