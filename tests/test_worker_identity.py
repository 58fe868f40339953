"""Who a worker is: what it says of itself, or its parent of it, and which numbers the recorder takes for ranks."""

import json
import os
import sys

import pytest
from harness import nbguard, need, records
from hypothesis import given, settings
from hypothesis import strategies as st

from nbguard.recorder.numbering import Numbering
from nbguard.trace import permits

seeded = settings(max_examples=60, derandomize=True, database=None, deadline=None)


def worker(pid, number, parent=1, function=7, late=False):
    return {"pid": pid, "number": number, "parent": parent, "function": function, "late": late}


def ranks_of(workers):
    numbering = Numbering()
    return dict(pair for each in workers for pair in numbering.add(each))


TWO_GROUPS = [worker(10 + n, n) for n in range(4)] + [worker(20 + n, n, parent=2) for n in range(3)]


@seeded
@given(st.permutations([*TWO_GROUPS, worker(30, 0, function=8), {"pid": 40}]))
def test_ranks_do_not_depend_on_who_speaks_first(workers):
    assert ranks_of(workers) == {10: 0, 11: 1, 12: 2, 13: 3, 20: 0, 21: 1, 22: 2}


@pytest.mark.parametrize("numbers", [[0], [0, 0, 0], [1, 2, 3], [0, 1000, 2000]])
def test_other_first_arguments_are_not_ranks(numbers):
    assert ranks_of(worker(pid, number) for pid, number in enumerate(numbers)) == {}


def test_a_second_round_of_workers_has_its_own_ranks():
    assert ranks_of([worker(10, 0), worker(11, 1), worker(12, 1), worker(13, 0)]) == {10: 0, 11: 1, 12: 1, 13: 0}


@pytest.mark.parametrize(("first_numbers", "rank"), [([0, 1, 3], 21), ([0, 100], None), ([], None)])
def test_a_worker_that_speaks_late_is_a_rank_if_the_first_ones_counted_up(first_numbers, rank):
    first = [worker(pid, number) for pid, number in enumerate(first_numbers)]
    assert ranks_of([*first, worker(99, 21, late=True)]).get(99) == rank


@seeded
@given(st.text(st.characters()) | st.integers() | st.booleans() | st.none())
def test_what_a_fork_tells_is_json(tmp_path_factory, value):
    spool = tmp_path_factory.mktemp("spool") / "spool"
    spool.touch()
    assert permits.tell(f"0|{spool.stat().st_ino}|{spool}|", "worker", work=value)
    assert json.loads(spool.read_text()) == json.loads(json.dumps({"k": "worker", "pid": os.getpid(), "work": value}))


@pytest.mark.training
def test_the_workers_of_joblib_are_known_as_a_librarys(tmp_path):
    need("joblib")
    code = "import joblib, os; print(*joblib.Parallel(2)(joblib.delayed(os.getpid)() for _ in range(8)))"
    finished = nbguard("run", "--", sys.executable, "-c", code, cwd=tmp_path)
    workers = {each["pid"] for each in records(tmp_path, "identity") if each.get("managed")}
    assert workers >= set(map(int, finished.stdout.splitlines()[0].split())) > set()


def test_a_fork_has_its_rank_when_another_tool_wraps_its_start(tmp_path):
    code = """
import multiprocessing.process
original = multiprocessing.process.BaseProcess._bootstrap
multiprocessing.process.BaseProcess._bootstrap = lambda *args, **kwargs: original(*args, **kwargs)
def work(index): pass
workers = [multiprocessing.get_context('fork').Process(target=work, args=(index,)) for index in range(2)]
for worker in workers: worker.start()
for worker in workers: worker.join()"""
    assert nbguard("run", "--", sys.executable, "-c", code, cwd=tmp_path).returncode == 0
    assert {each.get("rank") for each in records(tmp_path, "identity")} == {None, 0, 1}
