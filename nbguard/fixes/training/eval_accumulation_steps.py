"""Moving Trainer's predictions off the device as evaluation goes."""

from __future__ import annotations

from ...diagnosis.facts import Cause
from ...source.settings import with_setting
from ...trace.frames import EVALUATION
from ...trace.records import Error, Phase
from ..examples import Examples
from ..frameworks import failed_phase
from ..rule import Fix, Rank, Rule, Safety
from ..run_facts import TRAINING_ARGUMENTS, RunFacts

NAME = "eval_accumulation_steps"


@Rule(
    "eval-accumulation-steps",
    evidence="Trainer's evaluation fills the device",
    causes=[Cause.DEVICE_OOM],
    rank=Rank.FIRST,
    safety=Safety.SETTING,
    text=f"Move predictions off the device as evaluation goes, with {NAME}=1.",
    cost="They gather in host RAM instead.",
    examples=[
        Examples(
            cause=Cause.DEVICE_OOM,
            pattern=None,
            records=[Phase(pid=1, name=EVALUATION), Error(pid=1)],
            edits={"import transformers\nargs = TrainingArguments('out')\ntrainer.evaluate()": f"{NAME}=1"},
        )
    ],
)
def eval_accumulation_steps(run: RunFacts) -> Fix | None:
    if failed_phase(run) != EVALUATION or not run.uses("transformers") or run.enabled(f"trainer.{NAME}"):
        return None
    arguments = run.only_call(TRAINING_ARGUMENTS)
    return Fix(changes=with_setting(run.program, arguments, NAME, 1) if arguments else [])
