"""Which uses of a Trainer's predictions let it keep only their argmax, or only the first output."""

import pytest
from advising import advised, applied, fix

from nbguard.fixes.training.preprocess_logits import GATHERED

READING = "guesses = np.argmax(logits, axis=-1)"
TRAINER = f"""import numpy as np
from transformers import Trainer
def score(result):
    logits, labels = result
    {READING}
    return {{"right": (guesses == labels).mean()}}
trainer = Trainer(model, args, compute_metrics=score)
# %%
trainer.evaluate()  # here"""


def advice_for(code, later=None):
    return fix(advised("eval-accumulation", code, holder=GATHERED, workers=False, later=later), "preprocess-logits")


@pytest.mark.parametrize(
    ("old", "new", "becomes"),
    [
        (READING, READING, "guesses = logits.clip(min=0)"),
        (READING, "logits = logits.argmax(2)\n    guesses = logits.ravel()", "logits = logits.clip(min=0)\n"),
        (READING, "guesses = logits[:, :-1, :].argmax(-1)", "guesses = logits[:, :-1].clip(min=0)"),
        (READING, f"if isinstance(logits, tuple):\n        logits = logits[0]\n    {READING}", "= logits.clip(min=0)"),
        ("= result", "= result.predictions, result.label_ids", "guesses = logits.clip(min=0)"),
        ("trainer.evaluate()", "trainer.predict(test).predictions.argmax(-1)", "(test).predictions.clip(min=0)"),
    ],
)
def test_the_argmax_moves_into_the_trainer(old, new, becomes):
    code = TRAINER.replace(old, new)
    advice = advice_for(code)
    assert becomes in applied(code, advice) and "preprocess_logits_for_metrics=lambda" in applied(code, advice)
    assert advice.changes_results  # a cell that is yet to be written may call predict()


@pytest.mark.parametrize(
    ("old", "new", "later"),
    [
        (READING, "guesses = softmax(logits).argmax(-1)", []),
        (READING, f"{READING}\n    print(logits.max())", []),
        ("axis=-1", "axis=0", []),
        ("axis=-1", "axis=-1, keepdims=True", []),
        (", axis=-1", "", []),
        ("# %%", "other = Trainer(model, args, compute_metrics=score)\n# %%", []),
        ("trainer.evaluate()", "out = trainer.predict(test)", []),
        (READING, READING, ["np.save('logits', trainer.predict(test).predictions)"]),
    ],
)
def test_any_other_use_leaves_a_recipe(old, new, later):
    assert advice_for(TRAINER.replace(old, new), later).edits == []


def test_hidden_states_are_dropped_if_only_the_first_output_is_read():
    code = "config.output_hidden_states = True\n" + TRAINER.replace(READING, "guesses = logits[0].mean(-1)")
    assert "logits[:1] if isinstance(logits, tuple)" in applied(code, advice_for(code))
    assert advice_for(code.replace("logits[0]", "logits[1]")).edits == []
