"""Giving the model fewer rows in each step."""

from __future__ import annotations

import ast

from ...diagnosis.facts import Cause, Pattern
from ...source.code import Code
from ...source.flow import may_be_differentiated
from ...source.settings import whole_number, with_setting
from ...trace.frames import COPYING, EVALUATION, MODEL
from ...trace.records import Call
from ..evidence import active_calls, feeding, is_inside_call, power_of_two, ran_in
from ..examples import Examples
from ..frameworks import device_stack, failed_phase
from ..rule import Fix, Rule, Safety
from ..run_facts import TRAINING_ARGUMENTS, RunFacts
from ..stores import piled_models
from .forward_in_batches import torch_forward
from .jax_steps import step_took_it
from .loaders import loaders_hold_it, loaders_of
from .preprocess_logits import is_evaluating, is_gathering

KERAS_BATCH = 32  # its default
_SUMMED = (
    " From transformers 4.46, Trainer sums the accumulated gradients of some models, such as BERT's classifier. If "
    "the logged loss grows by the same factor, set trainer.model_accepts_loss_kwargs = False."
)
_ARGUMENTS = "import transformers\nargs = TrainingArguments('out', per_device_train_batch_size=64)\ntrainer.train()"


@Rule(
    "smaller-batch",
    evidence="One step's activations fill the host or the device",
    causes=[Cause.HOST_OOM, Cause.DEVICE_OOM],
    safety=Safety.TRADE,
    text="Lower {argument}{sizes}: each step makes every layer's activations for all of its rows.",
    cost="Dropout, padding and batch statistics differ, and so do the weights unless gradients are accumulated.{more}",
    examples=[
        Examples(
            cause=Cause.DEVICE_OOM,
            pattern=None,
            edits={
                _ARGUMENTS: "per_device_train_batch_size=32, gradient_accumulation_steps=2",
                "loader = DataLoader(rows, batch_size=64)\ntrain(loader)": "batch_size=32",
            },
            recipes={"B = 64\nloader = DataLoader(rows, batch_size=B)\nx.view(B, -1)": "batch_size from 64 to 32"},
        ),
        Examples(
            call=Call("transformers", "Trainer.train"),
            stack="torch/nn/modules/linear.py:forward",
            edits={_ARGUMENTS: "per_device_train_batch_size=8, gradient_accumulation_steps=8"},
        ),
        Examples(
            call=Call("keras", "Model.fit", numbers={"batch_size": 4096}),
            edits={"model.fit(x, y, batch_size=4096)": "batch_size=128"},
            recipes={"model.fit(x, y, batch_size=4096, steps_per_epoch=9)": "from 4,096 to 128"},
        ),
    ],
)
def smaller_batch(run: RunFacts) -> Fix | None:
    if run.diagnosis.cause is Cause.DEVICE_OOM:
        return _on_device(run)
    if loaders_hold_it(run):
        return _recipe("the DataLoader's batch_size") if loaders_of(run).depth == 1 else None
    if not is_inside_call(run) or run.finding.pattern in (Pattern.LEAK, Pattern.RECOMPILATION) or piled_models(run):
        return None
    if measured := run.measured_call(r"tensorflow|keras|tf_keras", r"\w+\.(?:predict|evaluate|fit)"):
        old = measured.numbers.get("batch_size", KERAS_BATCH)
        return _in_keras(run, old, power_of_two(old / 32, 256)) if old >= 8 * KERAS_BATCH else None
    if is_evaluating(run) or ran_in(run, "/transformers/trainer") or run.measured_call(".*", r"\w*Trainer\.train"):
        return _on_host_in_trainer(run)
    forward = torch_forward(run)
    trains = (forward and may_be_differentiated(run.program, forward[0])) or step_took_it(run)
    return _recipe("the batch size") if trains else None


def _recipe(argument: str, old: int | None = None, new: int | None = None) -> Fix:
    return Fix({"argument": argument, "sizes": f" from {old:,} to {new:,}" if old else "", "more": ""})


def _on_device(run: RunFacts) -> Fix | None:
    phase, stack = failed_phase(run), device_stack(run)
    if phase == MODEL or (phase == COPYING and stack == "jax"):
        return None
    if stack in ("keras", "tensorflow"):
        calls = active_calls(run, "fit|predict|evaluate")
        old = whole_number(run.program, calls[0].argument("batch_size")) if calls else None
        return None if old == 1 else _in_keras(run, old, old and old // 2)
    name = f"per_device_{'eval' if phase == EVALUATION else 'train'}_batch_size"
    if old := _trainers_size(run, name):
        return None if old == 1 else _in_trainer(run, name, old, old // 2)
    loaders = feeding(run, "DataLoader") or run.find("DataLoader")
    given = loaders[0].argument("batch_size", 1) if len(loaders) == 1 else None
    old = run.number("loader.batch_size") or whole_number(run.program, given)
    if not old:
        return _recipe("the batch size")
    fix = _recipe("batch_size", old, old // 2)
    if given and _is_used_nowhere_else(run, given):
        fix.changes = with_setting(run.program, loaders[0], "batch_size", old // 2, 1)
    return None if old == 1 else fix


def _is_used_nowhere_else(run: RunFacts, size: Code[ast.expr]) -> bool:
    """A variable may also size other things, such as a view of each batch."""
    return isinstance(size.node, ast.Constant) or run.program.reads(size) == [size]


def _trainers_size(run: RunFacts, name: str) -> int | None:
    arguments = run.only_call(TRAINING_ARGUMENTS)
    return run.number(f"trainer.{name}") or whole_number(run.program, arguments and arguments.argument(name))


def _on_host_in_trainer(run: RunFacts) -> Fix | None:
    in_model = ran_in(run, "/torch/(?:nn|autograd)/") or (run.holder and ".forward()" in run.holder.name)
    trains = not is_evaluating(run)
    name = "per_device_train_batch_size" if trains else "per_device_eval_batch_size"
    old = _trainers_size(run, name) or 8
    is_usual = trains and old <= 8 and run.finding.pattern is not Pattern.SINGLE_ALLOCATION
    if not in_model or old < 2 or is_usual or is_gathering(run):
        return None
    new = next(size for size in range(power_of_two(old / 8, 16), 0, -1) if not trains or old % size == 0)
    return _in_trainer(run, name, old, new)


def _in_trainer(run: RunFacts, name: str, old: int, new: int) -> Fix:
    program, fix, arguments = run.program, _recipe(name, old, new), run.only_call(TRAINING_ARGUMENTS)
    if arguments is None:
        return fix
    given = arguments.argument("gradient_accumulation_steps")
    steps = whole_number(program, given) if given else 1
    if "train" not in name or old % new or not steps:
        fix.changes = with_setting(program, arguments, name, new)
    else:
        values = {name: str(new), "gradient_accumulation_steps": str(steps * old // new)}
        fix.changes, fix.facts = arguments.with_keywords(**values), {**fix.facts, "more": _SUMMED}
    return fix


def _in_keras(run: RunFacts, old: int | None, new: int | None) -> Fix:
    fix, calls = _recipe("batch_size", old, new), active_calls(run, "fit|predict|evaluate")
    if not new or len(calls) != 1 or not calls[0].argument("batch_size"):
        return fix
    # A count of steps would then cover fewer rows, and devices each take an equal part of a batch.
    counts_steps = any("steps" in (each.arg or "") for each in calls[0].node.keywords)
    is_divided = run.on_tpu or run.program.has("distribute", "distribution")
    if not counts_steps and (new % 8 == 0 or not is_divided):
        fix.changes = with_setting(run.program, calls[0], "batch_size", new)
    return fix
