"""The training libraries' fixes: each edit, and each precondition that must stop it. Nothing is run."""

import pytest
from advising import advised, applied, edited_ids, fix, ids

from nbguard.diagnosis.patterns.recompilation import Recompilation
from nbguard.trace import records as r
from nbguard.units import GIB, MIB


def advice_for(pattern, code, settings=None, **options):
    return advised(pattern, code, settings, workers=False, **options)


def changed(code, change):
    old, new = change
    assert old in code
    return code.replace(old, new)


def stack(file, function):
    return [r.Stack(t=1, pid=1, frames=[r.Frame(f"/usr/site-packages/{file}", 1, function)])]


def kept(name, kind="variable", **fields):
    return r.Holder(name, 3 * GIB, fields.pop("type", "list"), kind, rows=300, root=name.partition(".")[0], **fields)


LOADER = """import torch
from torch.utils.data import DataLoader
class Tiles(torch.utils.data.Dataset):
    def __getitem__(self, index):
        return torch.ones(9) * index
loader = DataLoader(Tiles(), batch_size=64, num_workers=8)
other = DataLoader(Tiles(), num_workers=0)
# %%
for batch in loader:  # here
    pass"""


def queued(code):
    return advice_for("queued-batches", code, {"loader.workers": 8, "loader.prefetch": 2})


def test_a_loader_without_random_items_gets_fewer_workers():
    first = queued(LOADER).advice[0]
    assert "num_workers=2, prefetch_factor=1)\nother = DataLoader(Tiles(), num_workers=0)" in applied(LOADER, first)
    assert not first.changes_results


@pytest.mark.parametrize("change", [("torch.ones(9)", "torch.rand(9)"), ("data.Dataset", "data.IterableDataset")])
def test_the_workers_stay_where_their_count_decides_the_data(change):
    verdict = queued(code := changed(LOADER, change))
    assert "num_workers=8, prefetch_factor=1" in applied(code, verdict.advice[0])
    assert [each.changes_results for each in verdict.advice] == [False, True]


def test_trainer_has_its_own_name_for_the_depth():
    code = "import torch, transformers\nargs = transformers.TrainingArguments('o', dataloader_num_workers=8)"
    assert "dataloader_prefetch_factor=1" in applied(code, queued(code).advice[0])


HOOK = """import torch
maps = []
def save(module, inputs, output):
    maps.append(output)  # here
net[0].register_forward_hook(save)
net(x)
first = maps[0]
# %%
for x in data:  # running
    net(x)"""


def test_a_hook_is_removed_once_the_notebook_has_read_its_outputs():
    first = advice_for("leak", HOOK, holder=kept("maps"), later=["print(first)"]).advice[0]
    assert "handle = net[0].register_forward_hook(save)" in applied(HOOK, first)
    assert "handle.remove()\nfor x in data" in applied(HOOK, first)
    assert not first.changes_results


@pytest.mark.parametrize(
    ("code", "later"),
    [
        (HOOK, None),
        (HOOK, ["print(maps[-1])"]),
        (changed(HOOK, ("# here\n", "# here\n    return output * 2\n")), []),
    ],
)
def test_a_hook_stays_if_it_may_still_be_needed(code, later):
    advice = fix(advice_for("leak", code, holder=kept("maps"), later=later), "hook-left-on")
    assert (advice.edits, advice.changes_results) == ([], True)


HOOKS = """import torch
def look(x):
    found = []
    net.register_forward_hook(lambda module, inputs, output: found.append(output))
    return net(x).sum() + found[0]  # here
# %%
for x in data:
    look(x)  # running"""


def test_a_hook_of_each_call_is_removed_after_the_model_has_run():
    first = advice_for("leak", HOOKS, holder=kept("net._forward_hooks")).advice[0]
    assert "    with handle:  # removes the hook\n        return net(x)" in applied(HOOKS, first)
    assert not first.changes_results
    shared = "found = []\n" + HOOKS.replace("    found = []\n", "")
    assert fix(advice_for("leak", shared, holder=kept("net._forward_hooks")), "remove-hook").changes_results


def test_a_hook_that_a_function_registers_once_is_not_said_to_pile_up():
    code = """import torch
def train():
    found = []
    net.register_forward_hook(lambda module, inputs, output: found.append(output))
    for x in data:
        net(x)  # here
train()  # running"""
    verdict = advice_for("leak", code, holder=kept("train().found", "local"))
    assert "hook-left-on" in ids(verdict) and "remove-hook" not in ids(verdict)


def test_hooks_pile_up_where_a_loop_makes_the_object_that_registers_them():
    code = """import torch
class Maps:
    def __init__(self, net):
        net.register_forward_hook(self.keep)
        net(example)
for x in data:
    Maps(net)
    net(x)  # here"""
    first = advice_for("leak", code, holder=kept("net._forward_hooks")).advice[0]
    assert (first.id, first.edits) == ("remove-hook", [])
    once = code.replace("for x in data:\n    Maps(net)", "Maps(net)\nfor x in data:")
    assert ids(advice_for("leak", once, holder=kept("net._forward_hooks")))[0] == "hook-left-on"


FORWARD = """import torch
from torch import nn
class Net(nn.Module):
    def __init__(self):
        self.body = nn.Sequential(nn.Conv1d(1, 8, 3), nn.BatchNorm1d(8))
    def forward(self, x):
        return self.body(x).mean(dim=2)  # here
net = Net()
net.eval()
# %%
classes = net(inputs).argmax(1).numpy()  # running"""


def forward(code, pattern="single-allocation", **options):
    return advice_for(pattern, code, call=r.Call("torch", "Conv1d.forward", shapes={"input": [4096, 1, 9]}), **options)


def test_a_forward_pass_is_cut_into_batches_that_are_reduced_at_once():
    first = forward(FORWARD).advice[0]
    assert "classes = in_batches(net, 128, lambda out: out.argmax(1))(inputs).numpy()" in applied(FORWARD, first)
    assert not first.changes_results


@pytest.mark.parametrize("step", [".mean(0)", ".argmax()", ".sum(1).sum(-1)", "[0]"])
def test_a_step_across_rows_is_left_until_they_are_joined(step):
    code = changed(FORWARD, (".argmax(1)", step))
    rest = ".sum(-1)" if "sum" in step else step
    assert f"(inputs){rest}.numpy()" in applied(code, forward(code).advice[0])


@pytest.mark.parametrize(
    "change",
    [
        ("net.eval()", "net.eval()\nnet.train()"),
        ("mean(dim=2)", "mean(dim=0)"),
        ("mean(dim=2)", "mean()"),
        (".mean(dim=2)", " @ x.T"),
        ("mean(dim=2)", "view(4096, -1)"),
        ("self.body(x)", "self.body(x['image'])"),
        ("nn.Conv1d(1, 8, 3)", "nn.LSTM(1, 8)"),
        ("net(inputs)", "net(inputs, labels=y)"),
        ("net = Net()", "net = torch.load('unknown.pt')"),
    ],
)
def test_a_model_that_may_mix_its_rows_gets_a_sentence(change):
    advice = fix(forward(changed(FORWARD, change)), "forward-in-batches")
    assert (advice.edits, advice.changes_results) == ([], True)


def test_dropout_outside_eval_is_announced():
    code = FORWARD.replace("BatchNorm1d(8)", "Dropout()").replace("net.eval()", "")
    advice = fix(forward(code), "forward-in-batches")
    assert advice.edits and advice.changes_results


def test_a_training_pass_keeps_its_gradients():
    verdict = forward(changed(FORWARD, ("classes = net(inputs).argmax(1).numpy()", "net(inputs).sum().backward()")))
    assert (ids(verdict)[0], edited_ids(verdict)) == ("smaller-training-batch", [])


def test_a_forward_pass_is_not_blamed_for_what_a_variable_holds():
    assert "forward-in-batches" not in ids(forward(FORWARD, holder=kept("history")))


DISTANCES = """import torch
# %%
distances = torch.cdist(a, b)  # here
near = distances.topk(5, largest=False).indices"""


def distances(code, later, shape=(9000, 8)):
    call = r.Call("torch", "cdist", shapes={"x1": shape, "x2": shape})
    return advice_for("single-allocation", code, call=call, later=later)


def test_a_matrix_is_reduced_in_blocks_only_if_nothing_else_reads_it():
    code = applied(DISTANCES, distances(DISTANCES, []).advice[0])
    assert (
        "(lambda block: torch.cdist(block, b).topk(5, largest=False).indices, 1024)(a)  # here\nnear = distances"
        in code
    )
    by_column = changed(DISTANCES, ("largest=False", "dim=0"))
    for code, later in ((DISTANCES, None), (DISTANCES, ["print(distances)"]), (by_column, [])):
        whole = "distances = rows_to_file(lambda block: torch.cdist(block, b), a, 1024)  # here\nnear = distances.topk"
        assert whole in applied(code, distances(code, later).advice[0])


def test_batches_of_matrices_are_not_cut():
    assert not fix(distances(DISTANCES, [], shape=[4, 9000, 8]), "reduce-in-blocks").edits


def test_a_profiler_gets_a_schedule_and_its_steps():
    code = "import torch\nwith torch.profiler.profile() as p:\n    for x in data:\n        net(x)  # here"
    first = advice_for("leak", code).advice[0]
    assert "active=5, repeat=1)) as p:\n    for x in data:\n        p.step()\n" in applied(code, first)
    assert "profile-some-steps" not in ids(advice_for("leak", code.replace("profile()", "profile(schedule=s)")))


def test_a_retained_graph_is_named():
    code = (
        "import torch\nfor x in data:\n    state = cell(x, state)  # here\n    state.sum().backward(retain_graph=True)"
    )
    holder = r.Holder("state", MIB, "Tensor", graph=True, whole=False, detail="float32, 8")
    assert "retain_graph=True" in fix(advice_for("leak", code, holder=holder), "free-the-graph").text


PREDICT = "import lightning\ntrainer = lightning.Trainer()\n# %%\ntrainer.predict(model, loader)  # here"


@pytest.mark.parametrize(
    ("start", "later", "is_edited"),
    [("", None, True), ("out = ", [], True), ("out = ", None, False), ("out = ", ["print(out)"], False)],
)
def test_lightning_returns_no_predictions_only_if_none_are_read(start, later, is_edited):
    code = changed(PREDICT, ("trainer.predict", f"{start}trainer.predict"))
    holder = kept("trainer.predict_loop._predictions[0]")
    first = advice_for("eval-accumulation", code, holder=holder, later=later).advice[0]
    assert "return_predictions=False" in first.text
    assert (bool(first.edits), first.changes_results) == (is_edited, not is_edited)


def test_predictions_that_are_read_go_to_files():
    step = "class System:\n    def predict_step(self, batch):\n        return self.net(batch)\n"
    code = step + changed(PREDICT, ("trainer.predict", "out = trainer.predict"))
    holder = kept("trainer.predict_loop._predictions[0]", item_type="Tensor", item_bytes=MIB)
    first = advice_for("eval-accumulation", code, holder=holder).advice[0]
    assert "return on_disk(self.net(batch))" in applied(code, first) and not first.changes_results


STEPS = """import lightning
class System(lightning.LightningModule):
    def validation_step(self, batch):
        self.seen.append({"out": self(batch)})  # here
    def on_validation_epoch_end(self):
        print(len(self.seen))"""


def test_step_outputs_are_cleared_when_the_next_epoch_starts():
    advice = fix(advice_for("leak", STEPS, holder=kept("system.seen")), "clear-step-outputs")
    assert "super().on_validation_epoch_start()\n        self.seen.clear()" in applied(STEPS, advice)
    assert advice.changes_results
    for end in ("\n        self.seen.clear()", "\nprint(system.seen)\ndef plot():\n    return system.seen"):
        assert "clear-step-outputs" not in ids(advice_for("leak", STEPS + end, holder=kept("system.seen")))


METRIC = """import torchmetrics
area = torchmetrics.AUROC(task="binary")
for epoch in range(9):
    for x, y in data:
        area.update(x, y)  # here
    print(area.compute())"""


def test_a_metric_is_reset_each_epoch_or_else_binned():
    verdict = advice_for("leak", METRIC, holder=kept("area.preds"))
    assert "range(9):\n    area.reset()\n    for" in applied(METRIC, verdict.advice[0])
    assert 'AUROC(task="binary", thresholds=200)' in applied(METRIC, verdict.advice[1])
    assert all(each.changes_results for each in verdict.advice)
    running = METRIC.replace("    print(", "        print(").replace("AUROC", "SpearmanCorrCoef")
    assert ids(advice_for("leak", running, holder=kept("area.preds"))) == ["metric-keeps-inputs"]


def test_a_death_in_compute_is_the_metrics_too():
    code = METRIC.replace("  # here", "") + "  # here"
    verdict = advice_for("single-allocation", code, call=r.Call("torchmetrics", "BinaryAUROC.compute"))
    assert edited_ids(verdict) == ["reset-metric", "metric-thresholds"]


TRAINER = """import numpy as np
from transformers import Trainer
def score(result):
    logits, labels = result
    guesses = np.argmax(logits, axis=-1)
    return {"right": (guesses == labels).mean()}
trainer = Trainer(model, args, compute_metrics=score)
# %%
trainer.evaluate()  # here"""


def gathered(code, **options):
    holder = kept("Trainer.evaluation_loop().all_preds.tensors", "library-local", type="Tensor", detail="float32")
    return advice_for("eval-accumulation", code, holder=holder, **options).advice[0]


@pytest.mark.parametrize(
    ("reading", "becomes"),
    [
        ("guesses = np.argmax(logits, axis=-1)", "guesses = logits.clip(min=0)"),
        ("logits = logits.argmax(2)\n    guesses = logits.ravel()", "logits = logits.clip(min=0)\n"),
        ("guesses = logits[:, :-1, :].argmax(-1)", "guesses = logits[:, :-1].clip(min=0)"),
        (
            "if isinstance(logits, tuple):\n        logits = logits[0]\n    guesses = logits.argmax(-1)",
            "guesses = logits.clip(min=0)",
        ),
    ],
)
def test_the_argmax_moves_from_the_metrics_into_the_trainer(reading, becomes):
    code = changed(TRAINER, ("guesses = np.argmax(logits, axis=-1)", reading))
    first = gathered(code, later=[])
    assert becomes in applied(code, first) and "preprocess_logits_for_metrics=lambda" in applied(code, first)
    assert not first.changes_results


@pytest.mark.parametrize(
    ("change", "later"),
    [
        (("    return {", "    print(logits.max())\n    return {"), []),
        (("axis=-1", "axis=0"), []),
        ((", axis=-1", ""), []),
        (("np.argmax(logits, axis=-1)", "top(logits)"), []),
        (("score)", "score)\nother = Trainer(model, args, compute_metrics=score)"), []),
        (("score)", "score)"), ["chances = softmax(trainer.predict(test).predictions)"]),
        (("trainer.evaluate()", "out = trainer.predict(test)"), None),
    ],
)
def test_logits_that_are_needed_whole_get_a_sentence(change, later):
    first = gathered(changed(TRAINER, change), later=later)
    assert (first.id, first.edits, first.changes_results) == ("preprocess-logits", [], True)


def test_later_predictions_are_changed_to_match_or_announced():
    edits = gathered(TRAINER, later=["best = trainer.predict(test).predictions.argmax(-1)"]).edits
    assert edits[-1].new == "best = trainer.predict(test).predictions.clip(min=0)"
    assert gathered(TRAINER).edits and gathered(TRAINER).changes_results


def test_hidden_states_are_left_out_only_if_unread():
    code = "settings = dict(output_hidden_states=True)\n" + changed(
        TRAINER, ("np.argmax(logits, axis=-1)", "f(logits[0])")
    )
    assert "logits[:1]" in applied(code, gathered(code))
    assert not gathered(code.replace("logits[0]", "logits[1]")).edits


def test_a_training_batch_becomes_accumulated_steps():
    code = """from transformers import Trainer, TrainingArguments
args = TrainingArguments("o", per_device_train_batch_size=96, gradient_accumulation_steps=2)
Trainer(model, args).train()  # here"""
    options = {"call": r.Call("transformers", "Trainer.train"), "extra": stack("torch/nn/modules/linear.py", "forward")}
    first = advice_for("single-allocation", code, **options).advice[0]
    assert "batch_size=8, gradient_accumulation_steps=24" in applied(code, first) and first.changes_results
    assert "smaller-batch" not in ids(advice_for("leak", code, **options))


FOLDS = """from transformers import Trainer, TrainingArguments
finished = []
for fold in range(5):
    current = Trainer(build(), TrainingArguments("o", per_device_train_batch_size=96))
    current.train()  # here
    finished.append(current)"""
LAYERS = """from transformers import Trainer, TrainingArguments
finished = []
for depth in range(5):
    finished.append(build())
Trainer(join(finished), TrainingArguments("o", per_device_train_batch_size=96)).train()  # here"""


@pytest.mark.parametrize(
    ("code", "later", "first"),
    [(FOLDS, None, "keep-less"), (FOLDS, [], "drop-unused"), (LAYERS, None, "smaller-batch")],
    ids=["folds", "folds that nothing reads", "layers of one model"],
)
def test_the_batch_is_not_blamed_for_the_models_of_earlier_passes(code, later, first):
    options = {"call": r.Call("transformers", "Trainer.train"), "extra": stack("torch/nn/modules/linear.py", "forward")}
    holder = kept("finished", parts={"weights": GIB}, item_type="Trainer")
    found = ids(advice_for("single-allocation", code, holder=holder, later=later, spike=True, **options))
    assert found[0] == first and ("smaller-batch" in found) == (code == LAYERS)


@pytest.mark.parametrize(("version", "is_offered"), [("4.42.4", True), ("4.43.0", False)])
def test_low_cpu_mem_usage_is_for_the_versions_that_it_helps(version, is_offered):
    code = "import transformers\nmodel = transformers.AutoModel.from_pretrained('m')  # here"
    settings = {"version.transformers": version, "version.accelerate": "1.0"}
    verdict = advice_for("load-spike", code, settings, extra=stack("transformers/modeling_utils.py", "from_pretrained"))
    assert ("low-cpu-mem-usage" in edited_ids(verdict)) == is_offered


@pytest.mark.parametrize(
    ("arguments", "is_edited"),
    [
        ("texts, padding=True, return_tensors='pt')", True),
        ("texts, seconds, padding=True)", False),
        ("texts, truncation=True, return_overflowing_tokens=True)", False),
        ("texts, padding=True)\nprint(batch.word_ids(0))", False),
    ],
)
def test_a_corpus_is_tokenised_in_parts(arguments, is_edited):
    code = f"import transformers\n# %%\nbatch = split({arguments}"
    verdict = advice_for("dataset-in-ram", code, call=r.Call("transformers", "BertTokenizerFast.__call__"))
    assert bool(fix(verdict, "tokenize-in-parts").edits) == is_edited


@pytest.mark.parametrize(("padding", "is_edited"), [("length=9", True), ("", False)])
def test_encodings_are_made_lazily_unless_padded_to_the_longest(padding, is_edited):
    code = f"t.enable_padding({padding})\nids = [each.ids for each in t.encode_batch(texts)]  # here"
    assert bool(fix(advice_for("single-allocation", code), "encode-in-parts").edits) == is_edited


MAP = """import datasets, transformers
tokenizer = transformers.AutoTokenizer.from_pretrained("m")
rows = datasets.load_from_disk("rows")
def prepare(batch):
    return tokenizer(batch["text"], padding="max_length")
# %%
rows = rows.map(prepare, batched=True)  # here"""


def mapped(code, **numbers):
    call = r.Call("datasets", "Dataset.map", numbers={"batched": True, "batch_size": 1000, **numbers})
    return advice_for("dataset-in-ram", code, call=call)


@pytest.mark.parametrize(
    ("result", "changes_results"),
    [
        ('tokenizer(batch["text"], padding="max_length")', False),
        ('{"wave": [read(path) for path in batch["path"]]}', False),
        ('tokenizer(batch["text"], padding=True)', True),
        ('{"ids": [sum(batch["ids"], [])]}', True),
        ('{"x": [x - batch["x"][0] for x in batch["x"]]}', True),
    ],
)
def test_a_smaller_map_batch_says_if_the_function_sees_it(result, changes_results):
    code = changed(MAP, ('tokenizer(batch["text"], padding="max_length")', result))
    advice = fix(mapped(code), "map-batch-size")
    assert "batched=True, batch_size=32, writer_batch_size=32)" in applied(code, advice)
    assert advice.changes_results == changes_results


def test_a_column_that_may_begin_with_none_keeps_its_batch():
    code = changed(MAP, ("    return tok", "    batch['y'] = [None for _ in batch['text']]\n    return tok"))
    assert not fix(mapped(code), "map-batch-size").edits


def test_a_map_in_memory_is_sent_to_a_file():
    code = changed(MAP, ('load_from_disk("rows")', "Dataset.from_pandas(frame)"))
    assert "cache_file_name=tempfile.mkdtemp" in applied(code, mapped(code).advice[0])
    splits = code.replace("(frame)", "(frame).train_test_split()")
    assert "for split in rows}" in applied(splits, mapped(splits).advice[0])
    asked = changed(MAP, ("batched=True", "batched=True, keep_in_memory=True"))
    assert "keep_in_memory" not in applied(asked, mapped(asked, keep_in_memory=True).advice[0])
    assert "map-to-file" not in ids(mapped(MAP))


@pytest.mark.parametrize(
    ("call", "name", "text"),
    [
        ("load_from_disk('d', keep_in_memory=True)", "leave-on-disk", "load_from_disk('d')"),
        ("Dataset.from_generator(rows)", "map-batch-size", "(rows, writer_batch_size=32)"),
        ("Dataset.from_list(rows)", "from-generator", None),
    ],
)
def test_a_table_is_made_through_a_file(call, name, text):
    code = f"import datasets\ntable = datasets.{call}  # here"
    advice = fix(advice_for("dataset-in-ram", code), name)
    assert text in applied(code, advice) if text else not advice.edits


ADAPTERS = """import peft
for name in names:
    model.load_adapter(name, adapter_name=name)  # here
    model.set_adapter(name)
    score(model)"""


def test_an_adapter_is_deleted_once_the_next_is_active():
    first = advice_for("leak", ADAPTERS, later=[]).advice[0]
    assert "model.delete_adapter(last_adapter)\n    last_adapter = name\n    score" in applied(ADAPTERS, first)
    assert not first.changes_results and advice_for("leak", ADAPTERS).advice[0].changes_results
    assert not fix(advice_for("leak", ADAPTERS, later=["model.set_adapter(best)"]), "delete-adapter").edits
    assert not fix(advice_for("leak", ADAPTERS.replace("load_", "add_"), later=[]), "delete-adapter").edits


@pytest.mark.parametrize(
    ("maker", "version", "is_edited"),
    [
        ("transformers.AutoModel", "4.47.1", False),
        ("transformers.AutoModel", "4.48.0", True),
        ("peft.PeftModel", "4.47.1", True),
    ],
)
def test_an_adapter_is_deleted_only_by_a_model_that_can(maker, version, is_edited):
    code = f"import peft, transformers\nmodel = {maker}.from_pretrained(path)\n{ADAPTERS}"
    assert ("delete-adapter" in edited_ids(advice_for("leak", code, {"version.transformers": version}))) == is_edited


PIPELINE = """import tensorflow as tf
data = tf.data.Dataset.from_tensor_slices(paths).map(decode).shuffle(5000, seed=1).batch(8)
unused = tf.data.Dataset.range(9).map(decode).cache()
# %%
model.fit(data)  # here"""


def test_a_shuffle_moves_before_the_map():
    verdict = advice_for("leak", PIPELINE)
    assert "(paths).shuffle(5000, seed=1).map(decode).batch(8)" in applied(PIPELINE, verdict.advice[0])
    assert [(each.id, each.changes_results) for each in verdict.advice] == [
        ("shuffle-before-map", False),
        ("smaller-shuffle", True),
    ]
    assert "smaller-shuffle" not in ids(advice_for("leak", applied(PIPELINE, verdict.advice[0])))


def test_a_shuffle_under_a_condition_moves_with_it():
    code = """import tensorflow as tf
data = tf.data.Dataset.list_files(pattern)
data = data.map(decode)
if training:
    data = data.shuffle(5000)
model.fit(data)  # here"""
    moved = "(pattern)\nif training:\n    data = data.shuffle(5000)\ndata = data.map(decode)\nmodel"
    assert moved in applied(code, advice_for("leak", code).advice[0])


@pytest.mark.parametrize("step", [".filter(keep)", ".unbatch()", ".cache('file')"])
def test_a_shuffle_does_not_pass_other_steps(step):
    code = changed(PIPELINE, (".shuffle", f"{step}.shuffle"))
    assert ".shuffle(256, seed=1)" in applied(code, first := advice_for("leak", code).advice[0])
    assert first.changes_results


def test_a_cache_goes_to_a_file_unless_an_iterator_would_lock_it():
    code = changed(PIPELINE, (".shuffle(5000, seed=1)", ".cache()"))
    assert applied(code, advice_for("leak", code).advice[0]).count("cache(tempfile") == 1
    assert not fix(advice_for("leak", code.replace("unused", "peek = iter(data)\nunused")), "cache-to-file").edits


def test_a_deep_prefetch_is_shortened():
    code = changed(PIPELINE, (".shuffle(5000, seed=1)", ".prefetch(500)"))
    assert ".prefetch(1)" in applied(code, advice_for("leak", code).advice[0])


MODELS = """import tensorflow as tf
def build():
    return tf.keras.Sequential()
for rate in rates:
    model = build()
    model.fit(x, y)  # here"""


def test_the_session_is_cleared_before_each_model():
    first = advice_for("leak", MODELS).advice[0]
    assert "rates:\n    tf.keras.backend.clear_session()\n" in applied(MODELS, first) and not first.changes_results
    assert advice_for("leak", MODELS.replace("def ", "tf.random.set_seed(1)\ndef ")).advice[0].changes_results
    mixed = MODELS.replace("def ", "tf.keras.mixed_precision.set_global_policy('mixed_float16')\ndef ")
    assert not fix(advice_for("leak", mixed), "clear-session").edits
    shared = MODELS.replace("def ", "body = tf.keras.layers.Dense(1)\ndef ")
    assert not fix(advice_for("leak", shared), "clear-session").edits
    assert "clear-session" not in ids(advice_for("leak", MODELS.replace("    model = build()\n", "")))


@pytest.mark.parametrize(("name", "changes_results"), [("predict", False), ("fit", True)])
def test_a_keras_batch_is_made_smaller(name, changes_results):
    code = f"import keras\nmodel.{name}(x, batch_size=len(x))  # here"
    call = r.Call("keras", f"Sequential.{name}", numbers={"batch_size": 4096})
    first = advice_for("single-allocation", code, call=call).advice[0]
    assert "batch_size=128" in applied(code, first) and first.changes_results == changes_results


def test_a_direct_keras_call_becomes_predict():
    code = "import tensorflow as tf\nmodel = tf.keras.Sequential()\nout = model(x)  # here"
    assert "model.predict(x, verbose=0)" in applied(code, advice_for("single-allocation", code).advice[0])
    assert not fix(advice_for("single-allocation", code.replace("(x)", "(x, training=True)")), "keras-predict").edits


@pytest.mark.parametrize(("rows", "is_offered"), [(1, True), (5000, False)])
def test_predict_in_a_loop_takes_one_batch(rows, is_offered):
    code = "import keras\nfor x in states:\n    model.predict(x, verbose=0)  # here"
    verdict = advice_for("leak", code, call=r.Call("keras", "Sequential.predict", shapes={"x": [rows, 4]}))
    assert ("predict-on-batch" in edited_ids(verdict)) == is_offered


def test_a_model_or_a_layer_from_outside_the_loop_is_not_taken_to_be_built_in_it():
    start = "import keras\ndef build():\n    return keras.Sequential()\nmodel, stem = build(), keras.layers.Dense(4)\n"
    assert "clear-session" not in ids(advice_for("leak", f"{start}for x in parts:\n    model.fit(x)  # here"))
    verdict = advice_for("leak", f"{start}for x in parts:\n    keras.Sequential([stem]).fit(x)  # here")
    assert not fix(verdict, "clear-session").edits


def test_jax_caches_are_cleared_outside_the_compiled_function():
    code = """import jax
@jax.jit
def encode(x):
    for layer in layers:
        x = layer(x)  # here
    return x
for doc in docs:
    encode(doc)  # running"""
    options = {"finding": Recompilation, "graphs": 20, "compiler": "JAX"}
    first = advice_for("recompilation", code, **options).advice[0]
    assert "jax.clear_caches()\n    encode(doc)" in applied(code, first) and not first.changes_results
    noisy = "import numpy\n" + changed(code, ("return x", "return x + numpy.random.rand()"))
    assert fix(advice_for("recompilation", noisy, **options), "clear-jax-caches").changes_results


def test_vmap_is_not_blamed_for_what_numpy_does_with_its_result():
    code = "import jax, numpy\nout = jax.vmap(f)(a)\nnumpy.outer(out, out)  # here"
    assert "map-in-batches" not in ids(advice_for("single-allocation", code))


@pytest.mark.parametrize(
    ("mapping", "version", "is_edited"),
    [
        ("(f)(a, b)", "0.6.0", True),
        ("(f, in_axes=(None, 0))(a, b)", "0.6.0", True),
        ("(f)(a, b)", "0.4.30", False),
        ("(f, in_axes=1)(a)", "0.6.0", False),
        ("(f, out_axes=1)(a)", "0.6.0", False),
        ("(f)(a, scale=b)", "0.6.0", False),
    ],
)
def test_vmap_over_first_axes_becomes_a_batched_map(mapping, version, is_edited):
    verdict = advice_for("single-allocation", f"import jax\nout = jax.vmap{mapping}  # here", {"version.jax": version})
    assert bool(fix(verdict, "map-in-batches").edits) == is_edited
