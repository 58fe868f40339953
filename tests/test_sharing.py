"""What moves before the fork in a TPU notebook, and that every rank then does what it did before."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import tpu_notebooks
from advising import advised, applied, edited_ids, fix, ids
from harness import need
from tpu_notebooks import HEAD, SHAPES, SPAWN

from nbguard.trace import records as r
from nbguard.units import GIB, MIB

ON_CPU = {"version.torch_xla": "2.9.0", "version.transformers": "5.1.0", "env.PJRT_DEVICE": "CPU", "model.bytes": GIB}
SHARE = "share-before-fork"


def verdict(code, tpu=False, **options):
    settings = {**ON_CPU, "env.PJRT_DEVICE": "TPU"} if tpu is not False else ON_CPU
    return advised("per-rank-copy", HEAD + code, settings, tpu=tpu or None, **options)


def worker(*lines, above="", launch=SPAWN):
    return f"{above}\ndef _mp_fn(index, *given):\n" + "".join(f"    {line}\n" for line in lines) + launch


def shared(code, **options):
    """The fix, what is left of the worker, and the cell with the launch."""
    advice = fix(verdict(code, **options), SHARE)
    return advice, *applied(HEAD + code, advice).split("# %%\n")[-2:]


ROWS = 'rows = Rows(pd.read_csv("rows.csv"))  # here'
MODEL = "model = Net().to(xm.xla_device())  # here"
FORWARD = worker(
    "torch.manual_seed(0)",
    MODEL,
    "scores = model(torch.ones(1, 2, dtype=torch.long).to(xm.xla_device())).detach().cpu().numpy()",
    "report([str(each.dtype) for each in model.parameters()], scores)",
)
COUNTS = worker(ROWS, "report(DataLoader(rows, sampler=DistributedSampler(rows, FLAGS['cores'], index)))")
COUNTS = "FLAGS = {'cores': 4}" + COUNTS


@pytest.fixture(scope="module")
def ran(tmp_path_factory):
    """By name: what a program logged, and what it logged after a fix. One interpreter imports torch for them all."""
    need("torch_xla", "transformers", "pandas")
    fixes = {name: (code, verdict(code).advice[0]) for name, (code, _) in SHAPES.items()}
    assert {(advice.id, advice.changes_results) for _, advice in fixes.values()} == {(SHARE, False)}
    fixes["bfloat16"] = FORWARD, fix(verdict(FORWARD), "bfloat16")
    fixes["one-process"] = COUNTS, fix(verdict(COUNTS), "one-process")
    programs = [text for code, advice in fixes.values() for text in (HEAD + code, applied(HEAD + code, advice))]
    folder = tmp_path_factory.mktemp("shapes")
    (folder / "in.json").write_text(json.dumps(programs))
    subprocess.run([sys.executable, tpu_notebooks.__file__, "in.json", "out.json"], cwd=folder, check=True)
    logs = json.loads(Path(folder, "out.json").read_text())
    assert [entry[1] for log in logs for entry in log if entry[0] == "error"] == []
    return dict(zip(fixes, zip(logs[::2], logs[1::2], strict=True), strict=True))


def reports(log):
    return sorted((entry[1:] for entry in log if entry[0] == "report"), key=lambda report: report[0])


@pytest.mark.training
@pytest.mark.parametrize("name", SHAPES)
def test_each_rank_gets_the_same_weights_rows_and_random_numbers_from_one_load(ran, name):
    before, after = ran[name]
    assert reports(after) == reports(before)
    assert {"0", "1", "2", "3"} <= {rank for rank, _ in reports(after)}
    for path in SHAPES[name][1].split():
        assert {entry[2] for entry in before if entry[:2] == ["load", path]} == {False}
        assert {entry[2] for entry in after if entry[:2] == ["load", path]} == {True}


@pytest.mark.training
def test_bfloat16_works_beside_a_custom_head_and_gives_numpy_floats(ran):
    (_, (_, exact)), (_, (_, scores)) = (reports(log)[0] for log in ran["bfloat16"])
    assert scores[0] == pytest.approx(exact[0], abs=0.02)


@pytest.mark.training
def test_one_process_trains_on_every_row(ran):
    before, after = ([row for _, (rows,) in reports(log) for row in rows] for log in ran["one-process"])
    assert (len(reports(ran["one-process"][1])), len(after)) == (1, 16)
    assert sorted(after) == sorted(before)


STAYS = {
    "the index": worker('rows = Rows(pd.read_csv(f"{index}.csv"))  # here'),
    "the ordinal, in a helper": worker(
        "rows = Rows(mine())  # here", above="def mine():\n    return xr.global_ordinal()"
    ),
    "the rank, from the environment": worker('rows = Rows(os.environ["RANK"])  # here'),
    "the rank, by way of a table": worker(
        "CFG.part = index",
        "rows = make()  # here",
        above="class CFG: part = 0\ndef make():\n    return np.ones(CFG.part)",
    ),
    "the rank, by way of a global": worker(
        "global PART", "PART = index", "rows = np.ones(PART)  # here", above="PART = 0"
    ),
    "the rank, put into a list": worker("parts = []", "parts.append(index)", "rows = np.ones(parts)  # here"),
    "the rank, put into another name for it": worker("a = {}", "b = a", "b[0] = index", "rows = np.ones(a)  # here"),
    "the rank, put in by a helper": worker(
        "a = {}", "put(a, index)", "rows = np.ones(a)  # here", above="def put(a, b):\n    a[0] = b"
    ),
    "a branch on the rank": worker("size = 1", "if index:", "    size = 2", "rows = np.ones(size)  # here"),
    "the last pass of a loop": worker("size = 1", "while more():", "    rows = np.ones(size)  # here", "    size += 1"),
    "a seed of the rank's own": worker("np.random.seed(index)", "rows = np.random.rand(9)  # here", "use(rows)"),
    "a generator of the rank's own": worker("draw = np.random.default_rng(index)", "rows = draw.random(9)  # here"),
    "the device": worker('rows = torch.ones(9, device="xla")  # here'),
    "the device, in a helper": worker(
        "rows = make()  # here", above="def make():\n    return torch.ones(9).to(xm.xla_device())"
    ),
    "a queue": worker(
        "rows = np.ones(TASKS.get())  # here", above="import multiprocessing\nTASKS = multiprocessing.Queue()"
    ),
    "the time": worker("rows = np.ones(time.time())  # here", above="import time"),
    "an open file": worker('rows = h5py.File("rows.h5")  # here', above="import h5py"),
    "an iterator": worker('rows = pd.read_csv("rows.csv", chunksize=9)  # here'),
    "a file that a rank writes": worker("if index == 0:", '    frame.to_csv("rows.csv")', "xm.rendezvous('a')", ROWS),
    "a download": worker('os.system("wget x")', ROWS),
    "a library's setting": worker("torch.set_default_dtype(torch.float64)", MODEL),
    "a context": worker('with torch.device("meta"):', "    rows = Net()  # here"),
    "what the rank fills": worker("rows = np.empty(9)", "rows[:] = index  # here"),
    "as many folds as ranks": worker("for fold in range(4):", "    rows = np.ones(fold)  # here", "    use(rows)"),
    "data that each fold changes": worker(
        "for fold in range(2):", "    rows = np.ones(9)  # here", "    rows[index] = 0"
    ),
}


@pytest.mark.parametrize("code", STAYS.values(), ids=STAYS)
def test_nothing_moves_that_depends_on(code):
    found = verdict(code.replace("# %%", "    print(rows)\n# %%"))
    assert SHARE not in edited_ids(found)
    assert ids(found)[0] != "one-process"


@pytest.mark.parametrize(
    "line",
    [
        "xm.master_print('start')",
        "gc.collect()",
        "seed_everything(1)",
        "os.makedirs('out', exist_ok=True)",
        "os.environ['MASTER_PORT'] = '1'",
        "json.dump({}, open('flags.json', 'w'))",
        "FLAGS['rate'] *= xr.world_size()",
        "FLAGS['device'] = xm.xla_device()",
        "xm.rendezvous('start')",
    ],
)
def test_what_the_load_cannot_notice_is_no_obstacle(line):
    code = worker(
        line,
        "rows = Rows(pd.read_csv(FLAGS['path']))  # here",
        "use(rows)",
        above="import json\nFLAGS = {'path': 'rows.csv'}",
    )
    advice, left, _ = shared(code)
    assert (advice.changes_results, "read_csv" in left, line in left) == (False, False, True)


def test_a_change_that_a_rank_has_seen_the_data_without_stays_behind():
    code = worker(
        'frame = pd.read_csv("a")  # here', "mine = frame[index::4].sum()", "frame.dropna(inplace=True)", "use(frame)"
    )
    assert "dropna" in shared(code)[1]


def test_only_the_branch_that_was_taken_moves():
    _, left, parent = shared(
        worker("if index < 9:", f"    {ROWS}", "else:", '    rows = Rows(pd.read_csv("b"))', "use(rows)")
    )
    assert ('"b"' in left, '"b"' in parent, "rows.csv" in parent) == (True, False, True)


@pytest.mark.parametrize(
    ("tpu", "wrapper", "said"),
    [
        ("v5e", "xmp.MpModelWrapper(Net())", "MpModelWrapper also moves"),
        ("v2 or v3", "SharedModel(Net())", "On this TPU v2 or v3"),
        (None, "SharedModel(Net())", "generation is not known"),
    ],
)
def test_the_generation_chooses_the_wrapper(tpu, wrapper, said):
    advice, _, parent = shared(worker(MODEL), tpu=tpu)
    assert (f"SHARED_MODEL = {wrapper}" in parent, said in advice.text, "v2" in advice.cost) == (True, True, False)


def test_a_model_used_before_its_move_is_shared_but_not_wrapped():
    _, left, parent = shared(worker("model = Net()  # here", "use(model, index)", "model.to(xm.xla_device())"))
    assert ("model = SHARED_MODEL" in left, "Wrapper" in parent) == (True, False)


@pytest.mark.parametrize(
    "lines",
    [
        ["torch.manual_seed(index)", MODEL],
        ["torch.manual_seed(0)", "noise = torch.rand(index)", MODEL],
        ["torch.manual_seed(0)", "for fold in range(2):", f"    {MODEL}"],
        ["rows = np.random.default_rng().random(9)  # here", "use(rows)"],
    ],
)
def test_numbers_that_cannot_be_drawn_as_before_are_said_to_change(lines):
    advice = shared(worker(*lines))[0]
    assert advice.changes_results
    assert "drawn once for all" in advice.cost


def test_with_a_seed_for_each_rank_the_head_is_left_to_the_rank():
    _, _, parent = shared(worker("torch.manual_seed(index)", MODEL))
    assert ("from_pretrained" in parent, "Linear" in parent, "Net()" in parent) == (True, False, False)


def test_every_launch_gets_its_own_build_and_a_fork():
    code = "def _mp_fn(index, path):\n    rows = Rows(pd.read_csv(path))  # here\n    use(rows)\n"
    code += "# %%\nxmp.spawn(_mp_fn, args=('a',))\nxmp.spawn(_mp_fn, ('b',))"
    parent = shared(code, start="spawn")[2]
    assert """build_shared_rows('b')\nxmp.spawn(_mp_fn, ('b',), start_method="fork")\ndel SHARED_ROWS""" in parent
    assert "build_shared_rows('a')" in parent


def test_an_argument_is_inherited_instead_of_pickled():
    code = "def _mp_fn(index, frame):\n    use(frame[index])  # here\n# %%\n"
    code += "data = pd.read_csv('a')\nxmp.spawn(_mp_fn, args=(data,), start_method='fork')"
    _, left, parent = shared(code, holder=r.Holder("_mp_fn().frame", 900 * MIB, "DataFrame", "local"))
    assert "    frame = SHARED_FRAME\n" in left
    assert "SHARED_FRAME = data\nxmp.spawn(_mp_fn, args=(None,)" in parent


def test_a_backbone_is_not_moved_in_place_of_the_holder():
    above = "class Toxic(nn.Module):\n    def __init__(self, rank):\n        self.backbone = Net()\n"
    code = worker("model = Toxic(index)", above=above + "        self.vectors = np.load(f'{rank}.npy')  # here")
    holder = r.Holder("_mp_fn().model.vectors", 900 * MIB, "ndarray", "local")
    assert SHARE not in edited_ids(verdict(code, holder=holder))


def test_the_trades_stay_on_offer_and_say_that_they_change_results():
    first, *others = verdict(FORWARD).advice
    assert (first.id, first.changes_results) == (SHARE, False)
    assert [(each.id, each.changes_results, bool(each.edits)) for each in others] == [
        (name, True, True) for name in ("one-process", "bfloat16")
    ]
    assert "SPMD" in others[0].text
