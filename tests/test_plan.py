"""Plans: from recorded short runs against their measured full runs, from a real kernel, and from real objects."""

import gc
import gzip
import json
import re
import sys
import tracemalloc
import weakref
from pathlib import Path

import numpy as np
import pytest
from harness import nbguard, need
from recorded import timeline_of

from nbguard.cli import main
from nbguard.plan.cast import Cast
from nbguard.probes.census import inventory
from nbguard.probes.census.legacy import NO_LEGACY
from nbguard.timeline.tpu import PINNED_BYTES
from nbguard.trace import records as r
from nbguard.units import GIB, MIB

HERE = Path(__file__).parent
# By `python benchmarks/plan.py --record`: each job's full size, and the peak that it then had.
FULL = json.loads((HERE / "traces/plans.json").read_text())


@pytest.fixture
def trace(tmp_path):
    def unpack(name, change=None):
        path = HERE / (f"{name}.jsonl.gz" if "/" in name else f"traces/plan_{name}.jsonl.gz")
        records = [json.loads(line) for line in gzip.decompress(path.read_bytes()).splitlines()]
        lines = [json.dumps(record, separators=(",", ":")) for record in (change(records) if change else records)]
        (tmp_path / "trace.jsonl").write_text("\n".join(lines) + "\n")
        return str(tmp_path / "trace.jsonl")

    return unpack


@pytest.fixture
def said(capsys):
    def run(*words):
        assert main(["plan", *map(str, words)]) == 0
        return capsys.readouterr().out

    return run


@pytest.fixture
def plan(trace, said):
    def run(name, *words, change=None):
        return json.loads(said(trace(name, change), *words, "--json"))

    return run


def full_size(name):
    return "--ranks", FULL[name]["ranks"], "--rows", FULL[name]["rows"]


def parts(found):
    return {part["kind"]: part["bytes"] for part in found["parts"]}


def ids(notes):
    return [note["id"] for note in notes]


def replaced(pattern, new):
    return lambda records: json.loads(re.sub(pattern, new, json.dumps(records)))


@pytest.mark.parametrize("name", FULL)
def test_the_full_runs_peak_is_predicted(plan, name):
    found, measured_bytes = plan(name, *full_size(name)), FULL[name]["peak_bytes"]
    assert found["run"]["ranks"] * 3 == found["ranks"]
    assert found["run"]["rows"] * 20 == found["rows"]
    assert found["predicted_peak_bytes"] == pytest.approx(measured_bytes, rel=0.15)
    assert found["low_bytes"] <= measured_bytes <= found["high_bytes"]
    assert sum(parts(found).values()) == found["predicted_peak_bytes"]


def test_a_rank_that_had_no_probe_is_planned_like_one_that_had(plan):
    def without_last_probe(records):
        pid = max(record["pid"] for record in records if record["k"] == "inventory")
        kept = [record for record in records if not (record["k"] in ("inventory", "progress") and record["pid"] == pid)]
        return [*kept[:-1], {"k": "identity", "t": kept[-1]["t"], "pid": pid, "unwatched": True}, kept[-1]]

    found = plan("numpy_per_rank", *full_size("numpy_per_rank"), change=without_last_probe)
    assert found["predicted_peak_bytes"] == pytest.approx(FULL["numpy_per_rank"]["peak_bytes"], rel=0.15)


@pytest.mark.parametrize("name", FULL)
def test_a_plan_for_the_runs_own_size_is_its_peak(plan, name):
    found = plan(name)
    assert found["predicted_peak_bytes"] == pytest.approx(found["run"]["peak_bytes"], rel=0.15)


@pytest.mark.parametrize(
    ("name", "kind", "fix"),
    [
        ("numpy_per_rank", "per-rank-data", "share-before-fork"),
        ("dicts_per_rank", "per-rank-data", "share-before-fork"),
        ("torchrun_tensors", "per-rank-data", "map-from-file"),
        ("numpy_shared", "shards", None),
        ("lists_shared", "copied-pages", "pack-list"),
        ("pool_writes", "copied-pages", "pack-list"),
        ("leak_per_step", "leak", "keep-less"),
        ("xla_per_rank", "building", "share-before-fork"),
    ],
)
def test_what_grows_has_its_part_and_its_fix(plan, name, kind, fix):
    found = plan(name, *full_size(name), "--limit", "1G")
    assert parts(found)[kind] > found["predicted_peak_bytes"] / 5
    assert (found["fix"] or {}).get("id") == fix
    assert not fix or found["fix"]["predicted_peak_bytes"] < 0.85 * found["predicted_peak_bytes"]


def test_the_plan_for_sharing_is_that_of_the_job_that_shares(plan):
    after = plan("xla_csv_per_rank", *full_size("xla_csv_per_rank"))["fix"]
    assert after["id"] == "share-before-fork"
    assert after["predicted_peak_bytes"] == pytest.approx(FULL["xla_csv_shared"]["peak_bytes"], rel=0.15)


def test_a_table_of_another_length_does_not_grow(plan):
    found = plan("numpy_shared", *full_size("numpy_shared"))
    assert next(part["holders"] for part in found["parts"] if part["kind"] == "shared-data") == ["tokens"]
    assert "`vectors`" in next(note["text"] for note in found["assumptions"] if note["id"] == "fixed")


def test_the_runs_rows_can_be_given(plan):
    found = plan("numpy_shared", "--run-rows", "120,000", "--rows", "1.2M")
    assert (found["run"]["rows"], found["rows"]) == (120_000, 1_200_000)
    assert "vectors" in next(part["holders"] for part in found["parts"] if part["kind"] == "shared-data")


@pytest.mark.parametrize("name", ["numpy_shared", "folds", "lists_shared", "leak_per_step"])
def test_names_decide_nothing(plan, name):
    renamed = replaced(r"\b(vectors|tokens|labels|mine|frame\b(?!\")|train|valid|reviews|seen|work)\b", r"x\1x")
    one, other = (plan(name, *full_size(name), change=change) for change in (None, renamed))
    assert (parts(one), one["high_bytes"]) == (parts(other), other["high_bytes"])


def test_fits_goes_by_the_top_of_the_range(plan):
    size = "numpy_per_rank", *full_size("numpy_per_rank")
    found = plan(*size)
    limits = found["high_bytes"], found["high_bytes"] - 1, found["predicted_peak_bytes"] - 1
    assert [plan(*size, "--limit", limit)["fits"] for limit in limits] == [True, None, False]


@pytest.mark.parametrize("name", ["numpy_per_rank", "lists_shared", "numpy_shared"])
def test_the_most_that_fits_does_and_more_does_not(plan, name):
    def fits(ranks, rows):
        return plan(name, "--ranks", ranks, "--rows", rows, "--limit", "8G")["fits"]

    found = plan(name, "--ranks", 4, "--rows", 100_000, "--limit", "8G")
    ranks, rows = found["most_ranks"], found["most_rows"]
    assert fits(ranks, 100_000) and not fits(ranks + 1, 100_000)
    assert fits(4, rows) and not fits(4, int(rows * 1.02))


def test_a_leak_follows_the_steps(plan):
    found = plan("leak_per_step", "--steps", 10_000)
    assert found["steps"] == 10_000
    assert parts(found)["leak"] == pytest.approx(2 * 10_000 * 25 * 4096 * 4, rel=0.15)
    assert "leak" not in parts(plan("dicts_per_rank", "--steps", 10_000))


def test_a_heap_that_settles_in_jumps_is_no_leak(plan):
    """The sizes, in MiB, are those of a rank of the XLM-R example."""
    sizes = [2897, 2555, 2556, 2631, 2650, 2660, 2660, 2672, 2685, 2671, 2682, 2679, 2682, 2682, 2679, 2682, 2723]
    sizes += [2683] * 3 + [2684] + [2736] * 9 + [2744, 2745, 2750, 2751, 2752] + [2757] * 5

    def with_sizes(sizes):
        marks = {"steps": list(range(1, 41)), "anon_kib": [size << 10 for size in sizes]}
        return lambda records: [{**each, **marks} if each.get("steps") else each for each in records]

    assert "leak" not in parts(plan("xla_per_rank", "--rows", "2M", change=with_sizes(sizes)))
    assert "leak" in parts(plan("xla_per_rank", "--rows", "2M", change=with_sizes(range(2600, 2680, 2))))


def test_a_tpu_pins_a_buffer_in_each_rank_and_takes_the_weights(plan):
    here, there = (plan("xla_per_rank", "--ranks", 8, *flag) for flag in ((), ("--tpu",)))
    assert "tpu-buffer" not in parts(here) and "device-counted" in ids(here["assumptions"])
    assert parts(there)["tpu-buffer"] == pytest.approx(8 * PINNED_BYTES)
    assert (parts(here)["per-rank"] - parts(there)["per-rank"]) / 8 == pytest.approx(2.2 * MIB, rel=0.1)
    assert there["high_bytes"] > here["high_bytes"] + 8 * PINNED_BYTES
    assert {"tpu-buffer", "tpu-unmeasured", "device-left-out"} <= set(ids(there["assumptions"]))


def test_a_run_that_names_a_tpu_is_planned_for_one(plan):
    change = replaced(
        '"env.PJRT_DEVICE": "CPU"', '"env.PJRT_DEVICE": "TPU", "env.TPU_PREMAPPED_BUFFER_SIZE": "1073741824"'
    )
    found = plan("xla_per_rank", "--ranks", 8, change=change)
    assert found["tpu"] and parts(found)["tpu-buffer"] == pytest.approx(8 * GIB)
    assert not {"tpu-unmeasured", "device-left-out"} & set(ids(found["assumptions"]))


def few_steps(records):
    return [{**each, "steps": each["steps"][:5]} if "steps" in each else each for each in records]


@pytest.mark.parametrize(
    ("change", "gap"),
    [
        (replaced('"how": "ok"', '"how": "interrupted"'), "unfinished"),
        (lambda records: [each for each in records if each["k"] != "end"], "unfinished"),
        (few_steps, "few-steps"),
        (replaced('"whole": true', '"whole": false'), "unsized"),
    ],
)
def test_nothing_is_promised_that_the_run_did_not_show(plan, change, gap):
    size = "dicts_per_rank", *full_size("dicts_per_rank"), "--limit", "1T"
    found = plan(*size, change=change)
    assert plan(*size)["fits"] and found["fits"] is None and found["most_rows"] is None
    assert ids(found["missing"]) == [gap] and found["predicted_peak_bytes"]
    assert found["fix"]["fits"] is None


@pytest.mark.parametrize("name", ["ranks_read_data", "session_death", "command_crash"])
def test_a_trace_of_the_first_release_is_told_what_to_run(plan, said, trace, name):
    found = plan(f"formats/1-585154d/{name}", "--ranks", 8, "--rows", "2M")
    assert [found[key] for key in ("predicted_peak_bytes", "low_bytes", "high_bytes", "fits")] == [None] * 4
    assert found["parts"] == [] and ids(found["missing"]) == ["not-recorded"]
    assert "with 2 ranks" in " ".join(said(trace(f"formats/1-585154d/{name}")).split())


def test_what_the_run_did_not_have_is_not_scaled(plan):
    no_rows = lambda records: [{**each, "collections": []} for each in records]  # noqa: E731
    assert ids(plan("numpy_per_rank", "--rows", "1M", change=no_rows)["missing"]) == ["no-rows"]
    assert plan("numpy_per_rank", "--ranks", 8, change=no_rows)["fits"]
    assert plan("numpy_per_rank", "--rows", "1M", "--run-rows", 777)["fits"] is None
    assert ids(plan("numpy_per_rank", "--steps", 100)["missing"]) == ["no-steps"]


@pytest.mark.parametrize("name", ["folds", "loader_workers", "leak_per_step"])
def test_a_trace_that_is_cut_or_has_wild_numbers_gives_a_plan(plan, name):
    for share in (0.05, 0.3, 0.5, 0.7, 0.9):
        assert not plan(name, "--rows", "1M", change=lambda all, s=share: all[: int(len(all) * s)])["fits"]
    for number in ("0", "-5", str(1 << 61)):
        for field in [
            "bytes",
            "batches",
            "pass_batches",
            "replicas",
            "total",
            "batch_size",
            "shown",
            "step",
            "anon_bytes",
            "pieces",
        ]:
            found = plan(
                name,
                "--ranks",
                8,
                "--rows",
                "1M",
                "--steps",
                99,
                change=replaced(rf'"{field}": [\d.]+', f'"{field}": {number}'),
            )
            assert found["missing"] or found["low_bytes"] <= found["predicted_peak_bytes"] <= found["high_bytes"]


def test_the_text_has_a_bar_against_the_limit(said, trace):
    text = said(trace("numpy_per_rank"), *full_size("numpy_per_rank"), "--limit", "1", "gb")
    assert re.match(r"Does not fit: about 1\.\d GiB of 1\.0 GiB for 6 ranks and 100,000 rows\n", text)
    before, after = re.findall(r"^ +([a-z+.]+)\|([a-z+]*)$", text, re.M)
    assert before[1] and not after[1] and len(before[0]) == len(after[0])
    assert "Build `work().features` once, before the ranks are forked" in text


@pytest.mark.parametrize(
    ("words", "problem"),
    [
        ("--ranks 0", "'0' is not a whole number"),
        ("--rows 1.5", "'1.5' is not a whole number"),
        ("--rows many", "'many' is not a whole number"),
        ("--rows 1e99", "'1e99' is not a whole number"),
        ("--limit 30", "Did you mean 30G"),
        ("--rank 8", "unrecognized arguments: --rank"),
    ],
)
def test_a_bad_argument_is_named(capsys, words, problem):
    with pytest.raises(SystemExit) as ended:
        main(["plan", *words.split()])
    assert ended.value.code == 2 and problem in capsys.readouterr().err


WORKERS = """
import glob, multiprocessing as mp, os, time, numpy as np
def is_recorded():
    lines = [line for trace in glob.glob('runs/*/trace.jsonl') for line in open(trace)]
    return any(f'"pid":{os.getpid()},' in line and '"pieces":2' in line for line in lines)
def work(rank, count):
    mine = np.full((4000, 500), 7.0), np.arange(4000)
    while not is_recorded():
        time.sleep(0.02)
    count.wait()
def launch():
    count = mp.Barrier(2)
    workers = [mp.get_context('fork').Process(target=work, args=(rank, count)) for rank in range(2)]
    [worker.start() for worker in workers], [worker.join() for worker in workers]
"""


def test_the_magic_plans_from_a_guarded_cell_and_from_a_session(kernel):
    assert "no runs" in kernel.run("%guard plan").stderr
    kernel.run(WORKERS)
    for cells in (["%%guard --name <b>two</b>\nlaunch()"], ["%guard on", "launch()", "1 + 1"]):
        assert all(kernel.run(cell).ended == "ok" for cell in cells)
        found = json.loads(kernel.run("%guard plan --ranks 8 --rows 400k --limit 1 tb --json  # and so on").stdout)
        assert (found["run"]["ranks"], found["run"]["rows"], found["fits"]) == (2, 4000, True)
        assert parts(found)["per-rank-data"] == pytest.approx(8 * 400_000 * 501 * 8, rel=0.02)
    shown = kernel.run("%guard plan <b>two</b> --ranks 8 --rows 400k --limit 4G")
    assert "Does not fit" in shown.text and "limit 4.0 GiB" in shown.html
    assert "&lt;b&gt;two" in shown.html and "<b>two" not in shown.html
    assert "The line is %guard plan [RUN] [--ranks N]" in kernel.run("%guard plan --rank 8").stderr


LOADERS = """
import os, torch, torch.multiprocessing as mp
calls = []
class Texts(torch.utils.data.Dataset):
    def __init__(self): self.texts = [str(n) * 100 for n in range(10_000, 13_000)]
    def __len__(self): calls.append('len'); return 3000
    def __getitem__(self, index): return len(self.texts[index])
def work(rank):
    loader = torch.utils.data.DataLoader(TEXTS, 50, sampler=torch.utils.data.DistributedSampler(TEXTS, 2, rank))
    os.write(1, b'%d %d;' % (sum(int(batch.sum()) for batch in loader), len(calls)))
TEXTS = Texts()
mp.start_processes(work, nprocs=2, start_method='fork')
"""


@pytest.mark.training
def test_a_brief_job_with_loaders_records_enough(tmp_path):
    need("torch")
    (tmp_path / "job.py").write_text(LOADERS)
    assert nbguard("run", "--", "python", "job.py", cwd=tmp_path).stdout == "750000 2;" * 2
    found = json.loads(nbguard("plan", "--rows", "3M", "--ranks", 8, "--json", cwd=tmp_path).stdout)
    assert (found["run"]["rows"], found["run"]["steps"], found["steps"]) == (3000, 30, 7500)
    assert parts(found)["shared-data"] == pytest.approx(3_000_000 * (sys.getsizeof("1" * 500) + 24), rel=0.1)
    assert parts(found)["copied-pages"] > parts(found)["shared-data"]


def test_brief_ranks_of_one_launch_count_as_side_by_side():
    launches = [r.Header(root=1), r.Birth(pid=1, command="python")]
    for pid, rank in enumerate([0, 1, 0, 1], 2):
        identity = r.Identity(t=pid, pid=pid, role="worker", rank=rank, start_method="fork", managed=True)
        launches += [r.Birth(t=pid, pid=pid, ppid=1, command="python"), identity, r.Death(t=pid + 0.5, pid=pid)]
    assert [[rank.pid for rank in ranks] for ranks in Cast(timeline_of(launches)).rounds] == [[2, 3], [4, 5]]


@pytest.fixture
def listed(monkeypatch):
    for name in ("WALK_S", "SAMPLE_S", "LONGEST_S"):
        monkeypatch.setattr(inventory, name, 30)
    monkeypatch.setattr(inventory, "thread_tops", dict)

    def take(**namespace):
        return {each["name"]: each for each in inventory.take(namespace, False, NO_LEGACY)[0]["collections"]}

    return take


def test_rows_are_weighed_as_the_allocator_has_them(listed):
    tracemalloc.start()
    rows = [{"ids": list(range(1000, 1040 + n % 50)), "mask": [1] * 64, "text": "a" * n} for n in range(1000)]
    size_bytes = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    found = listed(rows=rows)["rows"]
    assert found["shape"][0] == 1000 and found["bytes"] == pytest.approx(size_bytes, rel=0.1)


def test_a_copy_has_the_same_mark_and_a_shard_another(listed):
    whole = np.arange(80_000.0).reshape(-1, 20)
    found = listed(a=whole[::2].copy(), b=whole[::2].copy(), c=whole[1::2].copy(), view=whole[::4])
    assert found["a"]["mark"] == found["b"]["mark"] != found["c"]["mark"]
    assert (found["a"]["shown"], found["view"]["shown"]) == (1, 0.25)


def test_an_inventory_runs_no_code_and_keeps_no_object_or_value(listed):
    calls = []

    def spy(self, *_):
        calls.append(self)

    methods = dict.fromkeys(
        ("__len__", "__iter__", "__getitem__", "__getattr__", "__sizeof__", "__repr__", "__eq__"), spy
    )
    row, table = type("Row", (), methods), type("Table", (list,), methods)
    rows = [row() for _ in range(500)]
    alive, data = weakref.ref(rows[0]), {"hunter2": ["password" * 9] * 500, "rows": rows, "table": table(rows)}
    gc.disable()
    try:
        found = listed(data=data)
        del rows, data
        assert alive() is None
    finally:
        gc.enable()
    assert found and not calls and not re.search("hunter|password", json.dumps(found))
