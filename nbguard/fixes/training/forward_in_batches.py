"""The recipe for a model that is given all of its rows at once."""

from __future__ import annotations

import ast
import re

from ...diagnosis.facts import Pattern
from ...source.code import Code
from ...source.flow import may_be_differentiated
from ...trace.records import Call
from ..evidence import active_calls, active_loops, feeding, is_inside_call, power_of_two, ran_in, result_name, shown
from ..examples import Examples
from ..rule import Fix, Rule
from ..run_facts import RunFacts

MIN_ROWS = 5  # fewer may be the channels of one image
_NO_MODEL = re.compile(r"Loss|Tokenizer|Processor|Extractor|pipeline|transforms|torchmetrics")
_KERAS = r"tensorflow|keras|tf_keras"
_JOINED = """\
with torch.no_grad():
    parts = [{model}({rows}[start : start + {size}]) for start in range(0, len({rows}), {size})]
{made} = torch.cat(parts)"""


def torch_forward(run: RunFacts) -> tuple[Code[ast.Call], int] | None:
    """The call of a torch model whose one pass took the memory, and a batch size for it."""
    grows_by_steps = run.finding.pattern in (Pattern.LEAK, Pattern.RECOMPILATION) and active_loops(run)
    measured = run.measured_call(r"torch\w*|transformers|timm|peft", r".*\.forward")
    if grows_by_steps or not is_inside_call(run) or not (measured or ran_in(run, "/torch/nn/modules/", "_call_impl")):
        return None
    shape = next(iter(measured.shapes.values()), None) if measured else None
    if (call := _model_call(run)) is None or (shape and shape[0] < MIN_ROWS):
        return None
    return call, max(2, power_of_two(shape[0] / 32 if shape else 16, 128))


def _model_call(run: RunFacts) -> Code[ast.Call] | None:
    """The innermost call of an object, not of a function, outside the model itself."""
    program = run.program
    for statement in run.active:
        if statement.function and statement.function.node.name in ("forward", "__call__"):
            continue
        for call in reversed([call for part in statement.head for call in part.under(ast.Call)]):
            name, function = program.callee(call), call.at(call.node.func)
            is_object = name.endswith(")") or (name[0] == "?" and program.bindings(function))
            if is_object and not _NO_MODEL.search(name) and not program.definitions(function):
                return call
    return None


@Rule(
    "forward-in-batches",
    evidence="One forward pass, `generate`, pipeline or `vmap` is given all the rows",
    text="`{call}` makes every layer's activations for all of its rows at once. {remedy}",
    condition="each row's result depends on that row alone, as in eval() mode",
    examples=[
        Examples(
            call=Call("torch", "Sequential.forward", shapes={"input": [4096, 9]}),
            recipes={"net = nn.Linear(9, 9)\nout = net(rows)": "[net(rows[start : start + 128]) for start"},
            silent=["net = nn.Linear(9, 9)\nloss = net(rows)  # here\nloss.backward()"],
        ),
        Examples(call=Call("transformers", "GPT2.generate"), recipes={"model.generate(ids)": "a few prompts"}),
        Examples(call=Call("keras", "Sequential.__call__"), recipes={"out = model(rows)": "predict()"}),
        Examples(call=Call("jax", "vmap"), recipes={"import jax\nout = jax.vmap(score)(rows)": "jax.lax.map"}),
    ],
)
def forward_in_batches(run: RunFacts) -> Fix | None:
    if not is_inside_call(run):
        return None
    is_generating = run.measured_call("transformers|peft", r"\w+\.generate") or ran_in(run, "/generation/utils")
    if is_generating and (calls := active_calls(run, "generate")):
        remedy = "Give it a few prompts at a time, and leave output_scores and output_hidden_states off."
        return Fix({"call": shown(calls[0]), "remedy": remedy}, changes_results=True)
    if run.measured_call("transformers", r"\w+Pipeline\.__call__") or ran_in(run, "/transformers/pipelines/"):
        remedy = "Give it a generator and a small batch_size, and reduce each output as it comes."
        return Fix({"call": "pipeline()", "remedy": remedy})
    if run.measured_call(_KERAS, r"(?:Sequential|Functional|Model)\.(?:__call__|call)"):
        if run.program.has("GradientTape") or run.measured_call(_KERAS, r"\w+\.(?:predict|evaluate|fit)"):
            return None
        name = run.diagnosis.why.callee or "the model"
        return Fix({"call": name, "remedy": "Use its predict(), which runs in batches."})
    return _vmap(run) or _torch(run)


def _vmap(run: RunFacts) -> Fix | None:
    if not run.uses("jax") or (active_loops(run) and run.finding.rate_bytes_per_s):
        return None
    calls = [call for call in active_calls(run, "vmap") or feeding(run, "vmap") if "jax" in run.program.callee(call)]
    if not calls or run.measured_call("(?!jax).*"):
        return None
    remedy = "Call it on a slice of the rows at a time."
    if not run.older("jax", 0, 4, 31):
        remedy = "Use jax.lax.map(function, rows, batch_size=16) in its place."
    return Fix({"call": shown(calls[0]), "remedy": remedy})


def _torch(run: RunFacts) -> Fix | None:
    if (found := torch_forward(run)) is None or may_be_differentiated(run.program, found[0]):
        return None
    call, size = found
    remedy = f"Run it on batches of {size} under torch.no_grad(), and join what you need of the outputs."
    fix = Fix({"call": shown(call), "remedy": remedy})
    match call.node.args, call.node.keywords, call.parent.node:
        case [ast.Name() | ast.Attribute() as rows], [], ast.Assign():
            names = {"model": call.at(call.node.func).text, "rows": call.at(rows).text, "made": result_name(run, call)}
            fix.example, fix.instead_of = _JOINED.format(size=size, **names), call.statement
    return fix
