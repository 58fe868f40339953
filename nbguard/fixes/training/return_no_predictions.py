"""Having Lightning drop the predictions that it would keep for a return value."""

from __future__ import annotations

import re

from ...diagnosis.facts import Pattern
from ..evidence import active_calls, is_inside_call, ran_in
from ..examples import Examples, kept
from ..rule import Fix, Rank, Rule, Safety
from ..run_facts import RunFacts


@Rule(
    "return-no-predictions",
    evidence="Lightning's `predict` keeps every batch's output",
    rank=Rank.FIRST,
    safety=Safety.TRAINER,
    text="Pass return_predictions=False to predict(): Lightning keeps every batch's output for its return value.",
    condition='a BasePredictionWriter whose write_interval is "batch" saves what you need. Or return less from '
    "predict_step, such as the argmax",
    examples=[
        Examples(
            pattern=Pattern.EVAL_ACCUMULATION,
            holder=kept("trainer.predict_loop._predictions[0]", "Tensor"),
            edits={"trainer.predict(model, loader)  # here\nprint('done')": "loader, return_predictions=False)"},
            recipes={"out = trainer.predict(model, loader)": "Writer", "trainer.predict(model, loader)": "Writer"},
        )
    ],
)
def return_no_predictions(run: RunFacts) -> Fix | None:
    if run.holder:
        is_kept = bool(re.search(r"(?:loop|self)\._?predictions", run.holder.name))
    else:
        seen = run.measured_call(r"(?:pytorch_)?lightning", r"\w+\.predict") or ran_in(run, "/loops/prediction_loop")
        is_kept = bool(seen) and is_inside_call(run)
    calls = active_calls(run, "predict") or run.find("predict")
    if not is_kept or any(run.program.constant(call.argument("return_predictions", 3)) is False for call in calls):
        return None
    fix = Fix(saves_bytes=run.held_bytes)
    # A writer that waits for the epoch's end has Lightning keep them, whatever is returned.
    if len(calls) == 1 and calls[0].is_discarded and not run.program.has("epoch", "batch_and_epoch"):
        fix.changes = calls[0].with_argument("return_predictions", 3, "False")
    return fix
