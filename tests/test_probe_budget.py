"""Probes take their memory from a budget, so many workers are not killed by them, and are still explained."""

import subprocess
import sys
from collections import deque
from types import SimpleNamespace

import pytest
from harness import Kernel, cap, nbguard, records

from nbguard.probes import forking
from nbguard.recorder.probe_budget import PROBE_BYTES, affordable_probes
from nbguard.units import GIB, MIB

SETUP = """
import glob, json, multiprocessing, os, time
context = multiprocessing.get_context('fork')
def with_census():
    lines = (line for trace in glob.glob('runs/*/trace.jsonl') for line in open(trace) if line.endswith('\\n'))
    return {json.loads(line)['pid'] for line in lines if line.startswith('{"k":"census"')}
def await_censuses(workers, count):
    while len(with_census() & {worker.pid for worker in workers}) < count:
        time.sleep(0.05)
def start(function, count):
    workers = [context.Process(target=function, args=(index,)) for index in range(count)]
    for worker in workers:
        worker.start()
    return workers
"""
MODES = pytest.mark.parametrize("magic", ["", "%%guard\n"], ids=["standby", "guard"])


@pytest.mark.parametrize(("headroom_bytes", "count"), [(-MIB, 0), (20 * MIB, 0), (100 * MIB, 2), (2 * GIB, 8)])
def test_a_small_headroom_affords_few_probes(headroom_bytes, count):
    assert affordable_probes(headroom_bytes) == count


def test_many_probes_take_a_hundredth_of_the_headroom():
    assert affordable_probes(100 * GIB) * PROBE_BYTES == GIB


@pytest.mark.parametrize(
    ("count", "gap_s", "since_s", "looked_ago_s", "waits"),
    [
        (20, 0.01, 0.01, 0.5, True),
        (8, 0.01, 0.01, 0.5, False),
        (20, 0.2, 0.01, 0.5, False),
        (20, 0.01, 0.1, 0.5, False),
        (20, 0.01, 0.01, 1.5, False),
    ],
    ids=["crowd", "one-hosts-ranks", "slow-stream", "crowd-has-started", "forks-without-end"],
)
def test_threads_wait_only_while_a_crowd_is_forked(monkeypatch, count, gap_s, since_s, looked_ago_s, waits):
    forks_s = [100 + gap_s * number for number in range(count)]
    now_s = forks_s[-1] + since_s
    monkeypatch.setattr(forking, "_latest_forks_s", deque(forks_s, maxlen=forking.CROWD))
    monkeypatch.setattr(forking, "time", SimpleNamespace(monotonic=lambda: now_s))
    assert forking.waits_for_a_crowd(now_s - looked_ago_s) is waits


def test_a_fork_is_noted_in_its_parent_alone():
    program = """
import os
from nbguard.probes.forking import _latest_forks_s
for _ in range(3):
    if os.fork() == 0:
        os._exit(len(_latest_forks_s))
    print(os.wait()[1], len(_latest_forks_s))"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True).splitlines() == ["0 1", "0 2", "0 3"]


CROWD = """
gate, filled, done = context.Event(), context.Semaphore(0), context.Event()
def work(index):
    gate.wait()
    table = b'x' * (6 << 20)
    filled.release()
    done.wait()
workers = start(work, 80)
gate.set()
for worker in workers:
    while not filled.acquire(timeout=0.1):
        assert all(worker.is_alive() for worker in workers)
{meanwhile}
done.set()
for worker in workers:
    worker.join()
assert not any(worker.exitcode for worker in workers)
"""


@pytest.fixture(scope="module")
def crowds_need_mib(tmp_path_factory):
    with Kernel(tmp_path_factory.mktemp("bare"), load=False) as kernel:
        kernel.run(SETUP + "import psutil")
        processes = "map(psutil.Process, [None, *(worker.pid for worker in workers)])"
        measure = f"print(sum(process.memory_full_info().pss for process in {processes}) >> 20)"
        return int(kernel.run(CROWD.format(meanwhile=measure)).stdout)


@pytest.mark.parametrize(("magic", "spare_mib"), [("", 190), ("%%guard\n", 240)], ids=["standby", "guard"])
def test_a_crowd_that_fits_is_not_killed(tmp_path, crowds_need_mib, magic, spare_mib):
    """A probe in each of the 80 would take 280 MiB or more, beside the recorder and the kernel's own."""
    with Kernel(tmp_path, cap_mb=crowds_need_mib + spare_mib) as kernel:
        kernel.run(SETUP)
        meanwhile = "while os.getpid() not in with_census(): time.sleep(0.05)\nprint(len(with_census()))"
        result = kernel.run(magic + CROWD.format(meanwhile=meanwhile))
    assert result.ended == "ok", result.errors
    assert int(result.stdout) < 16


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_a_command_has_probes_in_few_of_its_workers(tmp_path, method):
    (tmp_path / "job.py").write_text(f"""
import multiprocessing
def work(index, barrier):
    barrier.wait()
if __name__ == '__main__':
    context = multiprocessing.get_context({method!r})
    barrier = context.Barrier(20)
    workers = [context.Process(target=work, args=(index, barrier)) for index in range(20)]
    for worker in workers: worker.start()
    for worker in workers: worker.join()""")
    with cap(800) as prefix:
        assert nbguard("run", "--", sys.executable, "job.py", cwd=tmp_path, prefix=prefix).returncode == 0
    identities = records(tmp_path, "identity")
    assert len({each["pid"] for each in identities if each.get("unwatched")}) >= 10
    assert {each.get("rank") for each in identities} >= set(range(20))


@pytest.mark.oom
@MODES
def test_the_one_that_leaks_among_many_is_asked(tmp_path, magic):
    cell = """
gate, done = context.Event(), context.Event()
def work(index):
    history = []
    while index == 21:
        history.append(b'x' * (4 << 20))
        time.sleep(0.01)
        if len(history) == 70:
            gate.wait()
    done.wait()
workers = start(work, 24)
await_censuses([workers[21]], 1)
gate.set()
workers[21].join()
for worker in workers: worker.terminate(); worker.join()"""
    with Kernel(tmp_path, cap_mb=600) as kernel:
        kernel.run(SETUP)
        kernel.run(magic + cell)
        report = kernel.report()
    assert (report["cause"], report["first_failure"]["rank"]) == ("host-oom", 21)
    assert report["where"]["source"] == "history.append(b'x' * (4 << 20))"
    assert report["holders"][0]["path"] == "work().history"


@pytest.mark.oom
@MODES
def test_those_that_were_asked_speak_for_the_ranks_that_were_not(tmp_path, magic):
    cell = """
import psutil
def work(index):
    turns[index].wait()
    table = b'x' * (50 << 20)
    time.sleep(999)
def fill_in_turn():
    for index, worker in enumerate(workers):
        if index == 10:
            await_censuses(workers, 2)
        before_bytes = psutil.Process(worker.pid).memory_info().rss
        turns[index].set()
        while psutil.Process(worker.pid).memory_info().rss < before_bytes + (50 << 20):
            time.sleep(0.1)
            if not all(each.is_alive() for each in workers):
                return
turns = [context.Event() for _ in range(16)]
workers = start(work, 16)
fill_in_turn()
for worker in workers: worker.terminate(); worker.join()"""
    with Kernel(tmp_path, cap_mb=800) as kernel:
        kernel.run(SETUP)
        kernel.run(magic + cell)
        report = kernel.report()
    assert len({census["pid"] for census in records(tmp_path, "census")}) < 11
    assert (report["pattern"], report["where"]["source"]) == ("per-rank-copy", "table = b'x' * (50 << 20)")
    assert report["holders"][0]["path"] == "work().table" and report["holders"][0]["bytes"] > 550 * MIB


@MODES
def test_a_crash_in_a_fork_without_a_dump_is_not_the_kernels(tmp_path, magic):
    cell = """
import ctypes
done = context.Event()
workers = start(lambda index: done.wait() if index < 23 else ctypes.string_at(0), 24)
workers[23].join()
done.set()
for worker in workers: worker.join()
dumps = glob.glob(f'tmp/*/fault-{os.getpid()}')
workers[23].exitcode, [os.path.getsize(dump) for dump in dumps]"""
    (tmp_path / "tmp").mkdir()
    with Kernel(tmp_path, cap_mb=500, env={"TMPDIR": str(tmp_path / "tmp")}) as kernel:
        kernel.run(SETUP)
        assert kernel.run(magic + cell).value == "(-11, [0])"


@MODES
def test_children_that_were_forked_from_a_thread_end_with_it(tmp_path, magic):
    """Some of them have a probe, and the others a sleeping thread."""
    cell = """
import threading
children, (gate, opener) = [], os.pipe()
def fork():
    for _ in range(12):
        if (child := os.fork()) == 0:
            os.read(gate, 1)
            return
        children.append(child)
(thread := threading.Thread(target=fork)).start()
thread.join()
os.write(opener, bytes(12))
{os.waitpid(child, 0)[1] for child in children}"""
    with Kernel(tmp_path, cap_mb=500) as kernel:
        kernel.run(SETUP)
        assert kernel.run(magic + cell).value == "{0}"
