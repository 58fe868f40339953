"""Each general fix's edit, and each way in which the rest of the notebook must stop it."""

import os
import pickle
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from advising import advised, applied, edited_ids, fix, ids

from nbguard.diagnosis.patterns.files_in_ram import FilesInRam
from nbguard.trace import records as r
from nbguard.units import GIB, MIB


def listed(name="kept", item_type="ndarray", **fields):
    kind = "local" if "()" in name else "variable"
    fields = {"type": "list", "rows": 300, "item_bytes": 10 * MIB, **fields}
    return r.Holder(name, 3 * GIB, kind=kind, item_type=item_type, **fields)


def leaking(code, holder=None, **options):
    return advised("leak", code, holder=holder or listed(), workers=False, **options)


LOOP = "kept = []\nfor x in xs:\n    y = f(x)\n    kept.append(y)  # here"
GRAPHS = {"graph": True, "parts": {"graph": 3 * GIB}}
TOTAL = r.Holder("total", 3 * GIB, "Tensor", detail="float32", **GRAPHS)


@pytest.mark.parametrize(
    ("later", "first"),
    [
        ([], "drop-unused"),
        (None, "items-on-disk"),
        (["print(kept[0])"], "items-on-disk"),
        (["def show():\n    return len(kept)"], "items-on-disk"),
        (["%store kept"], "items-on-disk"),
        (["globals()['ke' + 'pt']"], "items-on-disk"),
        (["for x in kept"], "items-on-disk"),
        (["def other(kept):\n    return kept"], "drop-unused"),
    ],
)
def test_items_are_dropped_only_if_the_whole_notebook_never_reads_them(later, first):
    advice = leaking(LOOP, later=later).advice[0]
    assert (advice.id, advice.changes_results) == (first, False)
    assert ("kept.append" in applied(LOOP, advice)) == (first != "drop-unused")


@pytest.mark.parametrize("made", ["kept = other = []", "kept = other", "kept = load()"])
def test_a_list_with_another_name_is_not_dropped(made):
    assert "drop-unused" not in ids(leaking(LOOP.replace("kept = []", made), later=[]))


def test_what_made_a_dropped_item_still_runs():
    code = "kept = []\nfor x in xs:\n    kept.append(train(x))  # here"
    assert applied(code, leaking(code, later=[]).advice[0]).endswith("\n    train(x)  # here")


def test_items_on_disk_come_back_equal_and_writable(tmp_path, monkeypatch):
    numpy = pytest.importorskip("numpy")
    monkeypatch.chdir(tmp_path)
    items = [numpy.arange(7.0), numpy.ones((3, 5), "int8").T, numpy.zeros(0), numpy.array([None]), "text"]
    names = {"xs": items, "f": lambda x: x}
    exec(applied(LOOP, leaking(LOOP).advice[0]), names)
    assert all(numpy.array_equal(a, b) and type(a) is type(b) for a, b in zip(items, names["kept"], strict=True))
    names["kept"][0] += 1
    assert (names["kept"][1] == 1).all()
    assert not names["kept"][0].flags.owndata
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("code", "changes"),
    [
        (LOOP, False),
        (LOOP + "\n    y[0] = 0", True),
        (LOOP + "\n    y -= 1", True),
        (
            "kept = []\ndef hook(layer, x, y):\n    kept.append(y.detach())  # here\nnet.register_forward_hook(hook)",
            True,
        ),
    ],
)
def test_a_copy_that_would_miss_a_later_write_says_so(code, changes):
    assert fix(leaking(code), "items-on-disk").changes_results == changes


@pytest.mark.parametrize(("item_type", "method"), [("Tensor", "clone"), ("ndarray", "copy")])
def test_a_view_is_copied_where_it_is_stored_whatever_the_list_is_called_there(item_type, method):
    code = "def run(into):\n    for x in xs:\n        into.append(f(x)[:, 0])  # here\n# %%\nkept = []\nrun(kept)"
    advice = leaking(code, listed(item_type=item_type, parts={"views": 3 * GIB})).advice[0]
    assert f"into.append(f(x)[:, 0].{method}())" in applied(code, advice)


SUM = "total = 0\nfor x in xs:\n    error = f(x)\n    total += error / 2  # here\n"


@pytest.mark.parametrize(
    ("rest", "later", "first", "edited"),
    [
        ("    error.backward()", None, "detach", True),
        ("print(total)", None, "detach", True),
        ("", [], "detach", True),
        ("", None, "detach", False),
        ("total.backward()", None, "backward-each-pass", False),
        ("mean = total / 9\nscaler.scale(mean).backward()", None, "backward-each-pass", False),
        ("def step(t):\n    t.backward()\nstep(t=total)", None, "backward-each-pass", False),
        ("print(total)", ["torch.autograd.grad(total, w)"], "backward-each-pass", False),
    ],
)
def test_a_sum_is_detached_only_if_it_is_not_differentiated(rest, later, first, edited):
    advice = leaking(SUM + rest, TOTAL, later=later).advice[0]
    assert (advice.id, bool(advice.edits)) == (first, edited)
    assert not edited or "total += (error / 2).detach()" in applied(SUM + rest, advice)


def test_a_meter_is_fixed_at_the_one_call_that_gives_it_a_tensor():
    code = "class Meter:\n    def add(self, value, n):\n        self.total += value * n  # here\n# %%\n"
    code += "a, b = Meter(), Meter()\nnet.eval()\nfor x in xs:\n    a.add(f(x), len(x))\n    b.add(accuracy, len(x))"
    holder = r.Holder("a.total", 3 * GIB, "Tensor", detail="float32", **GRAPHS)
    assert applied(code, leaking(code, holder).advice[0]) == code.replace("f(x)", "f(x).detach()")


CACHE = (
    "kept = {}\ndef get(k):\n    if k in kept:\n        return kept[k]\n    kept[k] = f(k)  # here\n    return kept[k]"
)


def test_a_cache_is_bounded_unless_it_is_also_read_as_a_table():
    holder = listed(type="dict", item_type="Image")
    names = {"f": str}
    exec(applied(CACHE, fix(leaking(CACHE, holder), "bound-container")), names)
    assert ([names["get"](n) for n in range(99)], len(names["kept"])) == (list(map(str, range(99))), 50)
    assert edited_ids(leaking(CACHE + "\nprint(len(kept))", holder)) == []
    drawn = "import random\n" + CACHE.replace("f(k)", "random.random()")
    assert fix(leaking(drawn, holder), "bound-container").changes_results


@pytest.mark.parametrize(
    ("rest", "mapped"),
    [
        ("table.sum()", True),
        ("table[0] = 1", False),
        ("part = table[:9].T\npart /= 2", False),
        ("def centre(t):\n    t -= 1\ncentre(table)", False),
        ("np.random.shuffle(table)", False),
        ("np.save('a.npy', table + 1)", False),
        ("other = table + 1\nother[0] = 1", True),
    ],
)
def test_an_array_is_mapped_only_if_neither_it_nor_its_file_is_written(rest, mapped):
    code = f"import numpy as np\nnp.save('a.npy', x)\ntable = np.load('a.npy')  # here\n{rest}"
    assert ("map-the-file" in edited_ids(advised("dataset-in-ram", code, workers=False))) == mapped


@pytest.mark.parametrize("made", ["ones((3, 2), 'int8')", "zeros(4)", "full([2, 2], 0.5)", "full(3, 7, dtype='int16')"])
def test_an_array_in_a_file_is_the_same_array(made, tmp_path, monkeypatch):
    numpy = pytest.importorskip("numpy")
    monkeypatch.chdir(tmp_path)
    code, plain, mapped = f"import numpy as np\ntable = np.{made}  # here", {}, {}
    exec(code, plain)
    exec(applied(code, fix(advised("single-allocation", code, workers=False), "memmap")), mapped)
    assert numpy.array_equal(plain["table"], mapped["table"])
    assert (mapped["table"].dtype, mapped["table"].flags.owndata) == (plain["table"].dtype, False)


@pytest.mark.parametrize(
    ("use", "later", "lazy"),
    [
        ("for row in rows:\n    g(row)", [], True),
        ("for row in rows:\n    g(row)", None, False),
        ("for row in rows:\n    ps.append(row)", [], False),
        ("for _ in epochs:\n    for row in rows: g(row)", [], False),
        ("def f():\n    return sum(rows)", [], False),
        ("rows[0]", [], False),
    ],
)
def test_a_list_that_may_be_read_twice_stays_a_list(use, later, lazy):
    code = f"ps = load()\nrows = [f(p) for p in ps]  # here\n{use}"
    assert ("generator" in ids(advised("dataset-in-ram", code, later=later))) == lazy


def test_a_mapped_checkpoint_never_takes_the_parameters_place():
    code = "import torch\nopt = torch.optim.SGD(net.parameters())\n# %%\nnet.load_state_dict(torch.load(path))  # here"
    assert applied(code, advised("load-spike", code).advice[0]) == code.replace("(path)", "(path, mmap=True)")


def idle(code, later, kind="DataFrame"):
    holders = [r.Holder(name, GIB, kind, detail="float32, 9") for name in ("raw", "table")]
    return advised("held-before-cell", code, extra=[r.Holders(pid=1, holders=holders)], later=later).advice[0]


def test_a_variable_is_freed_only_if_no_later_cell_reads_it():
    code = "raw, table = load()\n# %%\nf(table)  # here"
    assert idle(code, []).edits[0].new.startswith("raw = None\nimport gc")
    assert idle(code, ["raw = load()\nraw.head()"]).edits
    for later in (None, ["raw.head()"], ["del raw"], ["raw = raw[:9]"]):
        assert (idle(code, later).id, idle(code, later).edits) == ("free-if-unused", [])
        assert "raw = on_disk(raw)" in idle(code, later, "ndarray").edits[0].new


@pytest.mark.parametrize(
    ("code", "moved"),
    [
        ("OUT = '/dev/shm/run'\nsave(OUT)", True),
        ("OUT = '/dev/shm/run'\n!cp a /dev/shm/run\nsave(OUT)", False),
        ("OUT = '/dev/shm'\nsave(OUT)\nshutil.rmtree(OUT)", False),
        ("save('/dev/shm/a')", False),
    ],
)
def test_files_leave_tmpfs_only_with_every_mention_of_their_folder(code, moved):
    advice = advised("files-in-ram", code, finding=FilesInRam, folder="/dev/shm").advice[0]
    assert (advice.id, bool(advice.edits), advice.changes_results) == ("write-to-disk", moved, True)
    assert not moved or "OUT = './run'" in applied(code, advice)


def test_the_arrays_inside_a_stored_dict_go_to_disk():
    code = "import numpy\n" + LOOP.replace("append(y)", "append({'step': 1, 'map': y})")
    assert "append({'step': 1, 'map': on_disk(y)})" in applied(code, leaking(code, listed(item_type="dict")).advice[0])


RECORDS = "def read():\n    kept = []\n    for n in range(9):\n        kept.append({'n': n})  # here\n    return kept\n"
RECORDS += "rows = read()\n"


@pytest.mark.parametrize(
    ("use", "moved"),
    [
        ("total = sum(row['n'] for row in rows)", True),
        ("def first(items):\n    return items[0]['n']\nfirst(rows)", True),
        ("for row in rows:\n    row['n'] += 1", True),
        ("some = [row for row in rows if row['n']]\nsome[0]['n'] = 2", False),
        ("pandas.DataFrame(rows)", False),
        ("json.dump(rows, file)", False),
    ],
)
def test_a_list_goes_to_disk_only_if_the_known_code_just_reads_it(use, moved):
    assert ("list-on-disk" in edited_ids(leaking(RECORDS + use, listed("read().kept", "dict")))) == moved


@pytest.mark.parametrize("seed", range(20))
def test_a_list_on_disk_does_what_a_list_does(seed, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    advice = leaking(RECORDS, listed("read().kept", "dict")).advice[0]
    exec(RECORDS, plain := {})
    exec(applied(RECORDS, advice), stored := {})
    steps = ["rows.append({'n': 20})", "rows[-1]['n'] += 3", "for row in rows: row['m'] = row['n'] * 2", "rows.pop(1)"]
    steps += [
        "rows.sort(key=lambda row: -row['n'])",
        "rows.reverse()",
        "rows[2] = {'n': 0}",
        "rows.insert(1, {'n': 5})",
    ]
    for step in random.Random(seed).choices(steps, k=6):
        exec(step, plain)
        exec(step, stored)
        assert plain["rows"] == list(stored["rows"]) == pickle.loads(pickle.dumps(stored["rows"])), step
    assert (advice.changes_results, type(stored["rows"]).__name__) == (True, "ListOnDisk")


def test_a_librarys_threads_lose_nothing_in_a_list_on_disk(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(applied(RECORDS, leaking(RECORDS, listed("read().kept", "dict")).advice[0]), stored := {})
    rows = stored["ListOnDisk"]()
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(rows.append, range(3000)))
    assert sorted(rows) == list(range(3000))


def test_threads_and_forks_never_get_the_same_room_on_disk(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(applied(LOOP, fix(leaking(LOOP), "items-on-disk")), stored := {"xs": [1], "f": np.ones})
    on_disk = stored["on_disk"]
    with ThreadPoolExecutor(8) as pool:
        kept = list(pool.map(lambda number: on_disk(np.full(9, number)), range(3000)))
    assert [item[0] for item in kept] == list(range(3000))
    reading, writing = os.pipe()
    if (child := os.fork()) == 0:
        try:
            os.read(reading, 1)
            on_disk(np.full(9, 2.0))
        finally:
            os._exit(0)
    parents = on_disk(np.full(9, 1.0))
    os.write(writing, b"!")
    os.waitpid(child, 0)
    os.close(reading)
    os.close(writing)
    assert parents.tolist() == [1.0] * 9


@pytest.mark.parametrize(
    "join",
    [
        "np.concatenate(kept, axis=0)",
        "np.stack(kept)",
        "np.vstack(kept)",
        "np.array(kept, 'float32')",
        "np.asarray(kept)",
    ],
)
@pytest.mark.parametrize(
    "item",
    [
        "rng.random((3, 5))",
        "rng.random((5, 3)).T",
        "rng.integers(9, size=4).astype('uint8' if x else 'float64')",
        "rng.random((1 + x % 2, 5))",
        "rng.random((0, 5))",
        "[x, 2 * x]",
        "np.array([x, x], 'M8[D]')",
    ],
)
def test_a_join_on_disk_equals_the_join(tmp_path, monkeypatch, join, item):
    monkeypatch.chdir(tmp_path)
    start = "import numpy as np\nrng, xs = np.random.default_rng(0), range(9000)\n"
    code = f"{start}{LOOP.replace('f(x)', item)}\nwhole = {join}"
    edited = applied(code, fix(leaking(code), "items-on-disk"))
    assert "whole = array_on_disk(" in edited
    try:
        exec(code, plain := {})
    except ValueError as error:
        with pytest.raises(ValueError, match=str(error)[:25]):
            exec(edited, {})
    else:
        exec(edited, stored := {})
        np.testing.assert_array_equal(stored["whole"], plain["whole"], strict=True)
        assert type(stored["whole"]) is np.ndarray and stored["whole"].flags.writeable


@pytest.mark.parametrize(
    "join",
    [
        "np.concatenate(kept, 1)",
        "np.stack(kept, axis=-1)",
        "np.hstack(kept)",
        "np.stack(kept, out=whole)",
        "mine.stack(kept)",
    ],
)
def test_a_join_along_another_axis_stays(join):
    code = f"import numpy as np\n{LOOP}\nwhole = {join}"
    assert applied(code, fix(leaking(code), "items-on-disk")).endswith(f"whole = {join}")


def test_a_name_that_is_no_longer_the_list_is_joined_as_before(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    code = f"import numpy as np\n{LOOP}\nkept = {{'first': kept[0]}}\nwhole = np.array(kept)"
    exec(applied(code, fix(leaking(code), "items-on-disk")), stored := {"xs": [1], "f": np.ones})
    assert list(stored["whole"].item()) == ["first"]


def test_a_join_that_takes_the_memory_goes_to_disk_by_itself():
    def advice_for(code, **options):
        return advised("single-allocation", code, workers=False, **options)

    code = f"import numpy as np\n{LOOP.replace('  # here', '')}\n# %%\nwhole = np.stack(kept)  # here"
    verdict = advice_for(code, holder=listed(item_bytes=800), spike=True)
    assert "whole = array_on_disk(np.stack, kept)" in applied(code, fix(verdict, "join-on-disk"))
    assert "join-on-disk" not in ids(advice_for(code))
    assert "join-on-disk" not in ids(advice_for(code.replace("stack(kept)", "stack([f(x) for x in xs])")))
    assert "join-on-disk" in edited_ids(advice_for(f"class OnDisk: pass\n{code}"))
