"""A trace survives its folder, a flood of errors and a stalled recorder, and says what it lacks."""

import json
import os
import shutil
from pathlib import Path

import pytest
from harness import FIND_RECORDER, Kernel, mount, recorders, wait_for

from nbguard.recorder.sieve import LATEST, Sieve
from nbguard.trace import folders, writer
from nbguard.trace.reader import TraceReader

CRASH = "import ctypes\nctypes.string_at(0)"


@pytest.fixture(autouse=True)
def no_spares_left(tmp_path):
    yield
    for spare in folders.spare_parents(str(tmp_path / "runs")):
        shutil.rmtree(spare, ignore_errors=True)


@pytest.mark.parametrize("opening", ["%guard on", "pass"])
def test_a_death_outlives_the_deleted_run_folder(kernel, opening):
    kernel.run(opening)
    kernel.run("%%guard\n" * (opening == "pass") + f"import shutil; shutil.rmtree('runs')\n{CRASH}")
    report = kernel.report()
    assert (report["outcome"], report["cause"], report["where"]["source"]) == (
        "kernel-died",
        "native-crash",
        CRASH[14:],
    )
    assert "SIGSEGV" in kernel.restart().html


def test_a_deleted_folder_comes_back_while_the_run_lasts(kernel):
    cell = "%%guard\nimport glob, shutil\nshutil.rmtree('runs')\nwhile not glob.glob('runs/*/trace.jsonl'): pass"
    result = kernel.run(cell)
    assert (result.stderr, "Completed" in result.html) == ("", True)


def test_a_death_outlives_a_full_run_folder_and_temporary_folder(tmp_path):
    (tmp_path / "tmp").mkdir()
    with Kernel(tmp_path, env={"TMPDIR": str(tmp_path / "tmp")}) as kernel:
        mount(kernel, "runs", "size=64k")
        mount(kernel, "tmp", "size=64k")
        fill = "import os\nfor folder in 'runs', 'tmp': os.system(f'cat /dev/zero >{folder}/filler 2>/dev/null')\n"
        kernel.run(f"%%guard\n{fill}for _ in range(60): os.system('sleep .01')\n{CRASH}")
        report = kernel.report()
        assert (report["outcome"], report["first_failure"]["role"]) == ("kernel-died", "kernel")
        assert report["headline"] in kernel.restart().text


def test_a_crash_has_its_stack_after_the_temporary_folder_was_emptied(tmp_path):
    (tmp_path / "tmp").mkdir()
    with Kernel(tmp_path, env={"TMPDIR": str(tmp_path / "tmp")}) as kernel:
        kernel.run("def crash():\n    import ctypes\n    ctypes.string_at(0)")
        recorded = "import nbguard, shutil\nwhile not nbguard.load().lead.statements: pass\n"
        kernel.run(f"%%guard\n{recorded}shutil.rmtree('tmp')\ncrash()")
        assert kernel.report()["where"]["source"] == "ctypes.string_at(0)"


def test_a_reader_follows_a_trace_that_was_put_back(tmp_path):
    trace = Path(folders.create_run_folder(str(tmp_path / "runs/run")), folders.TRACE)
    writer.append(str(trace), {"k": "header", "format": 1})
    output, reader, seen = writer.TraceWriter(str(trace)), TraceReader(trace), []
    for step in range(6):
        output.write({"k": "sample", "t": step, "used": step})
        if step % 2:
            shutil.rmtree(tmp_path / "runs")
            assert output.put_back()
        seen += [record.used for record in reader.read()]
    assert seen == list(range(6))


def test_a_gap_is_reported(kernel):
    kernel.run(FIND_RECORDER)
    kernel.run("%%guard\nimport time\nstalled = recorder()\nstalled.suspend(); time.sleep(2.5); stalled.resume()")
    report = kernel.report()
    assert report["headline"] == "Completed"
    assert "Memory was not recorded for" in report["notes"][0]


def test_a_session_gets_a_new_recorder(kernel):
    kernel.run("%guard on")
    [first] = recorders(kernel.runs)
    first.kill()
    wait_for(lambda: not recorders(kernel.runs))
    assert kernel.run("pass").stderr.count("NbguardWarning") <= 1
    kernel.run(CRASH)
    assert kernel.report()["cause"] == "native-crash"


def test_a_flood_of_caught_errors_leaves_a_small_trace_and_the_last_one(kernel):
    kernel.run("import multiprocessing\ndef parse(row):\n    raise (KeyError if row < 0 else ValueError)('x' * 5000)")
    kernel.run("""%%guard
with multiprocessing.get_context('fork').Pool(2) as pool:
    for task in [pool.apply_async(parse, [row]) for row in range(3000)]:
        task.wait()
    pool.apply(parse, [-1])""")
    [trace] = kernel.runs.glob("*/trace.jsonl")
    assert trace.stat().st_size < 2 << 20
    report = kernel.report()
    assert (report["first_failure"]["role"], "KeyError" in report["headline"]) == ("worker", True)
    assert "left out" in report["notes"][0]


def test_the_sieve_keeps_the_first_and_the_last_and_counts_the_rest():
    kept = []
    sieve = Sieve(kept.append, holds_source=False)
    for number in range(1000):
        sieve.offer({"k": "error", "fatal": False, "n": number, "message": "x" * 110_000})
    sieve.offer({"k": "error", "fatal": True, "n": "fatal"})
    sieve.flush(0)
    *errors, skipped = kept
    assert [error["n"] for error in errors] == [*range(10), "fatal", *range(1000 - LATEST, 1000)]
    assert skipped["count"] == 1000 - 10 - LATEST


def saved(kernel):
    return "".join(path.read_text() for path in kernel.runs.rglob("*") if path.is_file())


def test_only_the_cells_that_a_run_needs_are_saved(kernel):
    cells = ["import os, subprocess", "os.environ['KAGGLE_USERNAME'] = unrelated = 'a'", "rate = needed = 'b'"]
    cells += ["def train():\n    subprocess.run(['sh', '-c', 'sleep .3; :', os.name + 'argument'])\n    {}[rate]"]
    for cell in cells:
        kernel.run(cell)
    kernel.run("%%guard\ntrain()")
    assert [word in saved(kernel) for word in ("rate = needed", "unrelated", "posixargument")] == [
        True,
        False,
        False,
    ]


def test_under_guard_on_a_quiet_cell_is_not_saved(kernel):
    for cell in ("%guard on", "quiet_cell = 1", "{}[404]", "%guard off"):
        kernel.run(cell)
    records = [json.loads(line) for line in next(kernel.runs.glob("*/trace.jsonl")).open()]
    assert [record["text"] for record in records if record["k"] == "source"] == ["{}[404]"]
    assert "quiet_cell" not in saved(kernel)


def test_a_spare_folder_of_another_user_is_not_used(tmp_path):
    if os.geteuid():
        pytest.skip("only root can give a folder away")
    first, *others = folders.spare_parents(str(tmp_path / "runs"))
    os.mkdir(first)
    os.chown(first, 12345, -1)
    assert folders.spare_parents(str(tmp_path / "runs")) == others
