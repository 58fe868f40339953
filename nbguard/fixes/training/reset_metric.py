"""Dropping the earlier epochs of a torchmetrics metric that keeps every prediction."""

from __future__ import annotations

import ast
import re

from ...diagnosis.facts import Pattern
from ...source.calls import method
from ...source.code import Changes, Code
from ...source.program import assigned_value
from ..evidence import active_calls, ran_in
from ..examples import Examples, kept
from ..rule import Fix, Rank, Rule, Safety
from ..run_facts import RunFacts

_METRIC = r"torchmetrics\.(?:\w+\.)*[A-Z]\w+\(\)(?:\.(?:to|cpu|cuda|clone)\(\))*"
_MADE = "import torchmetrics\nauc = torchmetrics.AUROC('binary')\n"


@Rule(
    "reset-metric",
    evidence="A metric of torchmetrics keeps every prediction",
    rank=Rank.FIRST,
    safety=Safety.TRADE,
    text="`{holder}` keeps the predictions and targets of every update. Call {holder}.reset() once an epoch. "
    "If one epoch is too much, give a curve such as AUROC thresholds=200, so that it keeps only counts.",
    cost="Each value is then of its own epoch alone. With thresholds it is approximate.",
    examples=[
        Examples(
            pattern=Pattern.LEAK,
            holder=kept("auc.preds", "Tensor"),
            edits={
                f"{_MADE}for epoch in range(9):\n    for x, y in rows:\n        auc.update(x, y)  # here\n"
                "    print(auc.compute())": "    auc.reset()\n    for x, y"
            },
            recipes={f"{_MADE}for x, y in rows:\n    auc.update(x, y)  # here\nauc.compute()": "thresholds=200"},
        )
    ],
)
def reset_metric(run: RunFacts) -> Fix | None:
    if not run.uses("torchmetrics") or (metric := _metric(run)) is None:
        return None
    uses = [each.parent.parent for each in run.program.reads(metric) if isinstance(each.parent.node, ast.Attribute)]
    computes = [use for use in uses if method(use.node) == "compute"]
    is_reset = any(method(use.node) == "reset" for use in uses)
    return Fix(
        {"holder": metric.shown}, _reset(run, metric, computes[0]) if len(computes) == 1 and not is_reset else []
    )


def _metric(run: RunFacts) -> Code[ast.AST] | None:
    """The nearest name on a holder's path that the user has given to a metric."""
    program, why = run.program, run.diagnosis.why
    # compute() joins and sorts the state, so the death often comes there, with the state a small part of the peak.
    is_computing = run.measured_call("torchmetrics", r"\w+\.compute") or ran_in(run, "/torchmetrics/", "compute")
    paths = [call.receiver.text for call in active_calls(run, "compute") if call.receiver and is_computing]
    keepers = why.keepers if is_computing else why.leading or list(filter(None, [why.suspect]))
    paths += [keeper.holder.name for keeper in keepers]
    for name in (part.partition("[")[0] for path in paths for part in reversed(path.split("."))):
        for target in (*program.named(f".{name}"), *program.named(name)):
            value = assigned_value(target) if isinstance(getattr(target.node, "ctx", None), ast.Store) else None
            if value and re.fullmatch(_METRIC, program.qualified(value)):
                return target
    return None


def _reset(run: RunFacts, metric: Code[ast.AST], compute: Code[ast.AST]) -> Changes:
    """Where compute() follows a loop of updates, or ends a Lightning epoch, and runs more than once."""
    function, statement = compute.function, compute.statement
    owner = compute.receiver.text if compute.receiver else metric.text
    if function and re.fullmatch(r"on_\w+_epoch_end", function.node.name):
        return [] if isinstance(statement.node, ast.Return) else statement.after(f"{owner}.reset()")
    is_repeated = compute.loops or (function and any(call.loops for call in run.program.callers(function)))
    around = compute.loops[0] if compute.loops else function
    updates = [each for each in run.program.reads(metric) if each.loops and around and around.holds(each)]
    steps = [each.loops[-1 - len(compute.loops)] for each in updates if len(each.loops) > len(compute.loops)]
    # Before the updates, so that the last epoch can still be computed afterwards.
    return steps[0].before(f"{owner}.reset()") if is_repeated and steps else []
