"""Freeing the earlier models that Keras keeps, where a loop makes one after another."""

from __future__ import annotations

import ast
import re

from ...diagnosis.facts import Pattern
from ...source.code import Changes, Code, Loop
from ...source.names import Function
from ..evidence import active_loops, is_inside_call
from ..examples import Examples
from ..rule import Fix, Rank, Rule, Safety
from ..run_facts import RunFacts

_MAKES_MODEL = r".*keras\.(?:(?:models\.|saving\.)?(?:Sequential|Model|load_model|clone_model)|applications\..*)"
# clear_session() forgets these, and begins the layers' automatic names anew.
_GLOBAL_STATE = r".*(?:keras|tensorflow).*\.(?:set_\w+|enable_\w+|disable_\w+|get_default_graph|layers\.[A-Z]\w+)"
_LOOP = "for width in widths:\n    model = keras.Sequential([keras.layers.Dense(width)])\n    model.fit(x, y)"


@Rule(
    "clear-session",
    evidence="A loop makes one Keras model after another",
    rank=Rank.FIRST,
    safety=Safety.FREES,
    text="Call keras.backend.clear_session() before each new model: Keras keeps the earlier ones' graphs and weights.",
    condition="each pass then sets its own seed and dtype policy, and shares no layer with the others",
    cost="The layers' automatic names begin anew.",
    examples=[
        Examples(
            pattern=Pattern.LEAK,
            edits={
                f"import keras\n{_LOOP}": "    keras.backend.clear_session()\n    model =",
                f"import tensorflow as tf\n{_LOOP.replace('keras', 'tf.keras')}": "tf.keras.backend.clear_session()",
            },
            recipes={
                f"import keras\nkeras.utils.set_random_seed(0)\n{_LOOP}": "its own seed",
                f"import keras\nshared = keras.layers.Dense(9)\n{_LOOP}": "shares no layer",
            },
            silent=["import keras\nmodel = keras.Sequential()\nfor x in rows:\n    model.fit(x)"],
        )
    ],
)
def clear_session(run: RunFacts) -> Fix | None:
    program, holder = run.program, run.holder
    is_its_own = holder and re.search(r"keras|tensorflow|Sequential|Functional", holder.name + holder.type)
    if not run.uses("tensorflow", "keras") or program.has("clear_session") or not (is_its_own or is_inside_call(run)):
        return None
    blocks: list[Code[Loop | Function]] = [*active_loops(run)]
    if run.find("optimize|fmin|minimize|gp_minimize|maximize"):  # a search calls its objective again and again
        blocks += [each.function for each in run.active if each.function][-1:]
    for block in blocks:
        bodies = [body for each in block.node.body for body in program.reached_from(block.at(each), values=False)]
        if any(program.calls(rf"{_MAKES_MODEL}|\?.*\.compile", body) for body in bodies):
            outside = [call for call in program.calls(_GLOBAL_STATE) if not any(body.holds(call) for body in bodies)]
            return Fix(changes=[] if outside or program.has("get_layer") else _cleared(run, block))
    return None


def _cleared(run: RunFacts, block: Code[Loop | Function]) -> Changes:
    """By the name under which the code has imported Keras or TensorFlow."""
    program = run.program
    for alias in program.everywhere(ast.alias):
        name = alias.node.asname or alias.node.name
        is_above = alias.function is None and program.position(alias) < program.position(block)
        if alias.node.name in ("keras", "tensorflow") and is_above and alias in program.variable(name, block):
            keras = name if alias.node.name == "keras" else f"{name}.keras"
            return block.at_top(f"{keras}.backend.clear_session()")
    return []
