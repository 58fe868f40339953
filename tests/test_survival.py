"""The evidence survives the death, and finds the right notebook."""

import json
import os
import signal
import subprocess
import sys

import nbformat
import pytest
from harness import Kernel, cap, environment, recorders, wait_for

from nbguard.trace.machine import start_time

LEAK = "import time\nkept = []\nwhile True:\n    kept.append(b'x' * (2 << 20))\n    time.sleep({pause})"
ALMOST_FULL = """%%guard
import psutil, time
kept = []
while (memory := psutil.Process().memory_info()).rss - memory.shared < 290 << 20:
    kept.append(b'x' * (2 << 20))
    time.sleep(0.02)
print('full', flush=True)
time.sleep(100)"""


@pytest.mark.oom
def test_an_oom_kill_leaves_reports_and_is_shown_once(tmp_path):
    with Kernel(tmp_path, cap_mb=350) as kernel:
        result = kernel.run("%%guard\n" + LEAK.format(pause=0.02))
        assert result.ended == "kernel-died"
        assert "<img" in result.html
        [folder] = kernel.runs.glob("2*")
        wait_for((folder / "verdict.html").exists)  # the last file that the recorder writes
        assert "kept.append" in (folder / "report.txt").read_text()
        assert "<img" in (folder / "report.html").read_text()
        assert "ran out of host RAM" in kernel.restart().html
        assert not kernel.restart().frames
        report = kernel.report()
    assert (report["outcome"], report["cause"], report["confidence"]) == ("kernel-died", "host-oom", "confirmed")
    assert (report["where"]["line"], report["limit_bytes"]) == (5, 350 << 20)


@pytest.mark.parametrize("names", [("a.ipynb", "b.ipynb"), (None, None)])
def test_two_notebooks_never_get_each_others_deaths(tmp_path, names):
    with Kernel(tmp_path, name=names[0]) as first:
        first.run("%%guard\nimport ctypes; ctypes.string_at(0)")
        with Kernel(tmp_path, name=names[1]) as second:
            assert not second.loaded.frames
        assert "SIGSEGV" in first.restart().html


def test_a_new_kernel_for_the_same_notebook_gets_its_death(tmp_path):
    with Kernel(tmp_path, name="a.ipynb") as kernel:
        kernel.run("%%guard\nimport ctypes; c = ctypes.PyDLL(None); c.write(2, b'double free\\n', 12); c.abort()")
        wait_for(lambda: not recorders(kernel.runs))
    with Kernel(tmp_path, name="a.ipynb") as kernel:
        assert "SIGABRT" in kernel.loaded.html
        assert "double free" in kernel.loaded.html


@pytest.mark.parametrize(("now", "work"), [(True, "time.sleep(100)"), (False, "time.sleep(100)"), (True, "deaf()")])
def test_a_restart_that_the_user_asked_for_is_no_crash(kernel, now, work):
    kernel.run("import time\ndef deaf():\n    while True:\n        try: time.sleep(100)\n        except: pass")
    kernel.run(f"%%guard\nprint('busy', flush=True)\n{work}", until=lambda seen: seen.stdout)
    assert not kernel.restart(now=now).frames
    kernel.run("%guard off")
    wait_for(lambda: not recorders(kernel.runs))
    report = kernel.report()
    assert (report["outcome"], report["cause"]) == ("interrupted", None)


def test_a_crash_after_a_survived_interrupt_is_still_a_crash(kernel):
    cell = "import ctypes, time\ntry:\n    print(flush=True); time.sleep(100)\nfinally:\n    ctypes.string_at(0)"
    assert kernel.run(f"%%guard\n{cell}", interrupt_when=lambda seen: seen.stdout).ended == "kernel-died"
    assert "SIGSEGV" in kernel.restart().html


def test_a_kill_from_outside_is_no_restart(kernel):
    kernel.run("%%guard\nimport time; print(flush=True); time.sleep(100)", until=lambda seen: seen.stdout)
    os.kill(kernel.pid, signal.SIGKILL)
    wait_for(lambda: not recorders(kernel.runs))
    assert "SIGKILL" in kernel.restart().html
    assert kernel.report()["cause"] == "killed"


def test_the_trace_alone_gives_a_verdict_when_the_recorder_dies_too(tmp_path):
    with Kernel(tmp_path, cap_mb=320, name="a.ipynb") as kernel:
        kernel.run(ALMOST_FULL, until=lambda seen: seen.stdout)
        [trace] = kernel.runs.glob("*/trace.jsonl")
        wait_for(lambda: max(json.loads(line).get("used", 0) for line in trace.open() if line[-1] == "\n") > 295 << 20)
        [recorder] = recorders(kernel.runs)
        recorder.kill()
        os.kill(kernel.pid, signal.SIGKILL)
    # After a reboot, a live process has the old kernel's PID and even its start time.
    header, *rest = trace.read_text().splitlines(keepends=True)
    reused = {"boot": "another", "owner": os.getpid(), "owner_start": start_time(os.getpid())}
    trace.write_text(json.dumps({**json.loads(header), **reused}) + "\n" + "".join(rest))
    with Kernel(tmp_path, name="a.ipynb") as kernel:
        assert "likely" in kernel.loaded.html
        report = kernel.report()
    assert (report["outcome"], report["cause"], report["confidence"]) == ("kernel-died", "host-oom", "likely")
    assert not os.path.exists(json.loads(header)["scratch"])


@pytest.mark.oom
def test_a_batch_run_logs_the_warning_and_the_verdict(tmp_path):
    cells = ["%load_ext nbguard", "%%guard\n" + LEAK.format(pause=0.05), "print('never')"]
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(cell) for cell in cells])
    notebook.metadata.kernelspec = {"name": "python3", "language": "python", "display_name": "Python 3"}
    nbformat.write(notebook, tmp_path / "in.ipynb")
    with cap(500) as prefix:
        command = [*prefix, sys.executable, "-m", "papermill", "--no-progress-bar", "in.ipynb", "out.ipynb"]
        ran = subprocess.run(command, cwd=tmp_path, env=environment(tmp_path), capture_output=True, text=True)
    assert ran.returncode
    ours = [line for line in ran.stderr.splitlines() if "nbguard" in line and "File " not in line]
    assert 2 <= len(ours) <= 8, ran.stderr
    assert "confirmed" not in ours[0]
    assert any("confirmed" in line for line in ours[1:])
    assert "kept.append" in ran.stderr
    saved = next(cell for cell in nbformat.read(tmp_path / "out.ipynb", 4).cells if cell.source.startswith("%%guard"))
    [frame] = [output.data["text/html"] for output in saved.outputs if "text/html" in output.get("data", {})]
    assert 'src="data:image/svg+xml' in frame
    assert not any(tag in frame for tag in ("<svg", "<style", "<script"))  # an untrusted notebook loses these
