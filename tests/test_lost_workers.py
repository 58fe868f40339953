"""What is said while a cell goes on after a worker's death, on recorded runs replayed as the live view sees them."""

from dataclasses import replace

import pytest
from harness import Kernel
from recorded import records, timeline_of, verdict_of

from nbguard.diagnosis.lost_task import lost_task
from nbguard.report.judge import judge
from nbguard.trace import records as r

WAITS = "A worker was killed; the pool will wait for ever"
FROM_HOOKS = (r.Identity, r.Exit, r.Signal, r.Received, r.Growth, r.Census, r.Settings)


def first_said(recorded):
    timeline = timeline_of(recorded[:1])
    for record in recorded[1:]:
        timeline.add(record)
        if not timeline.end and lost_task(timeline):
            return judge(timeline)
    return None


def unhooked(recorded):
    """As where the workers are older than any hook."""
    kept = (record for record in recorded if not isinstance(record, FROM_HOOKS))
    return [record for record in kept if not isinstance(record, r.Stack) or record.pid == recorded[0].root]


def with_frames(recorded, change):
    stacks = (record for record in recorded if isinstance(record, r.Stack) and record.pid == recorded[0].root)
    for stack in stacks:
        stack.frames = change(stack.frames)
    return recorded


@pytest.mark.parametrize(
    ("name", "cause", "words"),
    [
        ("pool_waits_for_victim", "host-oom", "ran out of host RAM"),
        ("pool_worker_crashes", "native-crash", "SIGSEGV"),
        ("old_pool_loses_worker", "killed", "from outside (SIGKILL)"),
    ],
)
def test_a_pool_that_lost_a_task_is_said_to_wait_until_it_is_interrupted(name, cause, words):
    verdict = first_said(records(name))
    assert (verdict.outcome, verdict.cause, verdict.headline) == ("running", cause, WAITS)
    assert words in verdict.summary
    assert "Interrupt the cell" in verdict.summary

    afterwards = verdict_of(name)
    assert words in afterwards.headline
    assert not any("went on" in note for note in afterwards.notes)


def test_it_is_said_without_hooks():
    verdict = first_said(unhooked(records("pool_waits_for_victim")))
    assert (verdict.cause, verdict.headline) == ("host-oom", WAITS)


@pytest.mark.parametrize(
    "name", ["pool_idle_victim", "pool_terminated", "idle_pool_interrupted", "pool_inherits_lock", "loader_cache"]
)
def test_it_is_not_said_of_other_deaths_and_waits(name):
    assert first_said(records(name)) is None
    assert first_said(unhooked(records(name))) is None


@pytest.mark.parametrize(("line", "said"), [("result.get()", True), ("result.get(timeout=60)", False)])
def test_a_wait_with_a_timeout_is_not_for_ever(line, said):
    def get(frames):
        return [replace(frame, source=line) if frame.user else frame for frame in frames if frame.function != "map"]

    assert bool(first_said(with_frames(records("pool_waits_for_victim"), get))) == said


def test_an_executor_raises_instead():
    def result(frames):
        return [replace(f, file=f.file.replace("multiprocessing/pool", "concurrent/futures/_base")) for f in frames]

    assert first_said(with_frames(records("pool_waits_for_victim"), result)) is None


def test_a_new_pool_has_not_lost_the_task_of_the_workers_before_it():
    recorded = records("pool_waits_for_victim")
    at, killed = next((at, each) for at, each in enumerate(recorded) if isinstance(each, r.Exit) and each.code == -9)
    other = next(each for each in recorded if isinstance(each, r.Birth) and not each.before and each.pid != killed.pid)
    recorded[at:at] = [r.Exit(killed.t + 0.1, other.pid, -15), replace(other, t=killed.t + 0.2, pid=1)]
    assert first_said(recorded) is None


def test_a_worker_may_die_in_an_initializer_before_it_has_a_task():
    recorded = unhooked(records("pool_waits_for_victim"))
    for source in (record for record in recorded if isinstance(record, r.Source)):
        source.text = source.text.replace("Pool(2)", "Pool(2, load)")
    assert first_said(recorded) is None


def test_a_thread_pool_gets_the_status_of_its_subprocess():
    recorded = unhooked(records("pool_waits_for_victim"))
    for birth in (record for record in recorded if isinstance(record, r.Birth) and not record.before):
        birth.command = "python job.py"
    assert first_said(recorded) is None


@pytest.mark.oom
def test_the_text_view_tells_of_the_kill_and_then_of_an_older_pool_that_waits(tmp_path):
    """The victim has stopped growing and has no probe, so only the idleness of the others shows that it had a task."""
    with Kernel(tmp_path, cap_mb=450) as kernel:
        kernel.run("""
import multiprocessing, time
full = multiprocessing.Event()
def hold(first):
    first or full.wait()
    block = b"x" * ((230 if first else 170) << 20)
    full.set()
    time.sleep(600 * first)
pool = multiprocessing.get_context("fork").Pool(3)""")
        cell = "%%guard --view text\npool.map(hold, [True, False])"
        told = kernel.run(cell, interrupt_when=lambda seen: WAITS in seen.stderr, again_after_s=15).stderr
    assert 0 < told.index("was killed: the machine ran out of host RAM") < told.index(WAITS)
    assert told.count(WAITS) == 1
