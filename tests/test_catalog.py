"""Finding saved runs, telling whether they still run, and pruning them."""

import os
import sys

import pytest
from harness import nbguard

from nbguard.errors import NbguardError
from nbguard.trace import catalog, folders, machine, writer


@pytest.fixture
def save(tmp_path, monkeypatch):
    monkeypatch.setenv("NBGUARD_DIR", str(tmp_path))

    def save(number, how="ok", **header):
        folder = tmp_path / f"20250101-{number:06}-abc{number:03}"
        folder.mkdir()
        trace = str(folder / folders.TRACE)
        writer.append(trace, {"k": "header", "format": 1, "id": folder.name, "since": number, **header})
        if how:
            writer.append(trace, {"k": "end", "how": how})
        return folder

    return save


def this_process():
    pid = os.getpid()
    return {
        "owner": pid,
        "owner_start": machine.start_time(pid),
        "boot": machine.boot_id(),
        "host": machine.host_name(),
    }


def test_a_run_is_found_by_whatever_the_user_has(save, tmp_path):
    first, second, third = save(1, name="base", job="77"), save(2, name="fix"), save(3, name="fix")
    ways = {None: third, "fix": third, "base": first, "77": first, "abc002": second, second.name: second}
    ways |= {second: second, second / folders.TRACE: second, tmp_path: third}
    assert {wanted: catalog.find(wanted).folder for wanted in ways} == ways


def test_a_run_that_cannot_be_found_says_why(save):
    with pytest.raises(NbguardError, match="no runs in"):
        catalog.find(None)
    save(1), save(2)
    with pytest.raises(NbguardError, match="2 runs match"):
        catalog.find("2025")
    with pytest.raises(NbguardError, match="no run matches 'nope'"):
        catalog.find("nope")


def test_an_unreadable_run_does_not_hide_the_others(save):
    good = save(1)
    (save(2) / folders.TRACE).write_bytes(b"\x89PNG\r\n")
    assert [run.folder for run in catalog.saved_runs()] == [good]


@pytest.mark.parametrize(
    ("change", "running"),
    [({}, True), ({"owner_start": 1.0}, False), ({"boot": "an earlier boot"}, False)],
    ids=["alive", "pid-reused", "rebooted"],
)
def test_a_trace_without_an_end_runs_only_while_its_owner_does(save, change, running):
    run = catalog.find(save(1, how=None, **this_process() | change))
    assert (run.running, run.died) == (running, not running)


def test_a_run_on_another_host_counts_as_dead_once_its_trace_is_silent(save):
    folder = save(1, how=None, owner=1, host="elsewhere", boot="other")
    assert catalog.find(folder).running
    os.utime(folder / folders.TRACE, (0, 0))
    assert catalog.find(folder).died


def test_pruning_spares_what_matters(save, tmp_path, monkeypatch):
    monkeypatch.setattr(catalog, "KEEP_RUNS", 2)
    spared = [save(1, how="died"), save(2, how=None, **this_process()), save(3, job="77"), save(4, id="copied")]
    annotated, seen = save(5), save(6, how="died")
    (annotated / "notes.txt").write_text("mine")
    catalog.find(seen).mark_seen()
    save(7)
    spared += [save(8), save(9)]
    catalog.prune(tmp_path)
    assert [run.folder for run in catalog.saved_runs()] == spared
    assert [path.name for path in annotated.iterdir()] == ["notes.txt"]
    assert not seen.exists()


@pytest.mark.parametrize(
    ("program", "is_kept"),
    [
        ("os.kill(os.getpid(), 9)", True),
        ("worker = Process(target=os.abort); worker.start(); worker.join(); os._exit(1)", True),
        ("raise ValueError", False),
    ],
    ids=["killed", "a worker crashed", "an exception"],
)
def test_a_commands_death_is_kept_until_its_report_is_read(tmp_path, monkeypatch, program, is_kept):
    monkeypatch.setattr(catalog, "KEEP_RUNS", 0)
    program = f"import os; from multiprocessing import Process; {program}"
    assert nbguard("run", "--", sys.executable, "-c", program, cwd=tmp_path).returncode
    catalog.prune(tmp_path / "runs")
    assert (nbguard("report", cwd=tmp_path).returncode == 0) == is_kept
    catalog.prune(tmp_path / "runs")
    assert catalog.saved_runs(tmp_path / "runs") == []


def test_pruning_keeps_to_the_size_budget_and_follows_no_link(save, tmp_path, tmp_path_factory, monkeypatch):
    linked = save(1)
    moved = linked.rename(tmp_path_factory.mktemp("kept") / linked.name)
    linked.symlink_to(moved)
    old, new = save(2), save(3)
    monkeypatch.setattr(catalog, "KEEP_BYTES", (new / folders.TRACE).stat().st_size + 1)
    catalog.prune(tmp_path)
    assert (old.exists(), new.exists(), (moved / folders.TRACE).exists()) == (False, True, True)
