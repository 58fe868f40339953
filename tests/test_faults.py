"""Whatever happens to nbguard, the cell finishes unchanged, with at most one warning."""

import shutil
import sys
import threading

import pytest
from harness import FAULT, FIND_RECORDER, Kernel, mount, need, script

from nbguard.recorder.output import Output
from nbguard.trace import folders

RECORDER = FIND_RECORDER + "recorder = recorder()\n"
USERS_WAY = {"NBGUARD_DEBUG": ""}


def finishes(kernel, cell, warnings, options=""):
    result = kernel.run(f"%%guard {options}\n{cell}\n6 * 7")
    assert (result.ended, result.value) == ("ok", "42"), result.errors
    assert result.stderr.count("NbguardWarning") == warnings, result.stderr
    assert "Traceback" not in result.stderr
    return result


@pytest.mark.parametrize("options", ["ro", "size=64k"])
def test_a_read_only_or_full_folder(kernel, options):
    mount(kernel, "runs", options)
    fill = "import os\nos.system('cat /dev/zero 2>/dev/null >runs/filler')\nfor _ in range(60): os.system('sleep .02')"
    try:
        for cell in (fill, "pass"):
            assert "cannot be written" in finishes(kernel, cell, 1).stderr
            assert kernel.run("import nbguard; nbguard.load().outcome").value == "'completed'"
    finally:
        for spare in folders.spare_parents(str(kernel.runs)):
            shutil.rmtree(spare, ignore_errors=True)


def test_a_folder_that_hangs_does_not_delay_samples(tmp_path):
    class Hanging(list):
        answering = threading.Event()

        def write(self, record):
            self.answering.wait()
            self.append(record["used"])

        def put_back(self):
            return True

    output = Output(writer := Hanging(), str(tmp_path))
    for index in range(2500):
        output.put({"k": "sample", "t": index, "used": index})
    output.put({"k": "end", "t": 2500, "used": "end"})
    writer.write = lambda record: writer.append(record.get("used", record["k"]))
    writer.answering.set()
    output.close(30)
    assert writer[:2000] == list(range(2000))
    assert writer[-2:] == ["gap", "end"]


def test_killed_recorder(kernel):
    cell = RECORDER + "recorder.kill()\nwhile recorder.is_running() and recorder.status() != 'zombie': pass"
    finishes(kernel, cell, 1, "--rescue")
    assert kernel.report()["outcome"] == "completed"
    assert kernel.run("import resource; resource.getrlimit(resource.RLIMIT_DATA)[0]").value == "-1"
    assert not kernel.restart().frames


def test_stopped_recorder(kernel):
    finishes(kernel, RECORDER + "recorder.suspend()", 0)
    assert kernel.report()["outcome"] == "completed"


def test_a_fault_in_drawing(tmp_path):
    with Kernel(tmp_path, env=USERS_WAY) as kernel:
        kernel.run("import nbguard.report.live as live; live.strip = live.lasting = None")
        finishes(kernel, "pass", 1)
        assert kernel.report()["outcome"] == "completed"


def test_the_monitor_outlives_its_faults_and_a_failed_on_danger_is_shown(tmp_path):
    source = """
import threading, time, nbguard, nbguard.notebook.block, sys
watch, failed, called = sys.modules['nbguard.guard.watch'], threading.Event(), threading.Event()
forecast, watch.forecast = watch.forecast, lambda _: failed.set() or 1 / 0
def save(report):
    called.set()
    open('/no/such/folder/model.pt', 'w')
with nbguard.guard(limit='200M', on_danger=save) as run:
    failed.wait()
    watch.forecast = forecast
    held = b'x' * (190 << 20)
    called.wait()
print(run.report.outcome, *run.report.verdict.notes)"""
    ran = script(source, tmp_path, USERS_WAY)
    assert ran.stderr.count("NbguardWarning") == 1
    assert all(words in ran.stderr for words in ("on_danger failed", "in save", "FileNotFoundError"))
    assert ran.stdout.startswith("completed")
    assert "on_danger failed with FileNotFoundError" in ran.stdout


def test_debugging_reaches_the_recorder_and_a_workers_probe(tmp_path):
    source = """
import os, sys, nbguard
from nbguard.trace.spool import Spool
with nbguard.guard():
    Spool.from_token(os.environ['NBGUARD_PROBE']).write('hello')
    sys.modules['nbguard.probes.probe'].Sampler = None
    os.waitpid(os.fork() or os._exit(0), 0)"""
    with pytest.raises(AssertionError, match=f"(?s)(?=.*{FAULT}.*take a record)(?=.*{FAULT}.*follow a fork)"):
        script(source, tmp_path)


def test_thousands_of_short_lived_children_and_forks_while_drawing(kernel):
    cell = """import os, subprocess
subprocess.run('for i in $(seq 2000); do /bin/true; done', shell=True)
for _ in range(300):
    if (pid := os.fork()) == 0:
        os._exit(0)
    assert os.waitpid(pid, 0)[1] == 0"""
    assert len(finishes(kernel, cell, 0).frames) > 3
    assert kernel.report()["outcome"] == "completed"


def test_several_kernels_in_one_folder(tmp_path):
    with Kernel(tmp_path) as first, Kernel(tmp_path) as second:
        waiting = "%%guard --name first\nimport os\nprint(flush=True)\nwhile not os.path.exists('go'): pass"
        first.run(waiting, until=lambda seen: seen.stdout)
        finishes(second, "pass", 0, "--name second")
        assert (second.report("first")["outcome"], second.report("second")["outcome"]) == ("running", "completed")
        assert [process["pid"] for process in second.report("second")["processes"]] == [second.pid]


def test_many_cells_leak_nothing(kernel):
    """benchmarks/soak.py does this 500 times."""
    count = "p = psutil.Process(); p.num_fds(), p.num_threads(), p.children()"
    kernel.run("import psutil")
    finishes(kernel, "pass", 0)
    before = eval(kernel.run(count).value)
    for _ in range(40):
        finishes(kernel, "pass", 0)
    after = eval(kernel.run(count).value)
    assert after[0] <= before[0] + 4  # ipykernel frees a thread's socket some seconds after the thread
    assert after[1] <= before[1]
    assert after[2] == []
    assert kernel.run("import ipywidgets.widgets.widget as w; len(getattr(w, '_instances', None) or ())").value == "0"


def test_a_users_sitecustomize_still_runs(tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text("mine = True")
    with Kernel(tmp_path, env={"PYTHONPATH": str(tmp_path / "site")}) as kernel:
        child = "import sitecustomize, sys; print(sitecustomize.mine, any('probes' in entry for entry in sys.path))"
        assert "True False" in finishes(kernel, f'!{sys.executable} -c "{child}"', 0).stdout


@pytest.mark.training
def test_torch_compile_is_undisturbed(kernel):
    need("torch")
    cell = """import torch
@torch.compile(backend='eager', fullgraph=True)
def double(x):
    y = x + x
    return y.sum()
assert [double(torch.ones(3)).item() for _ in range(3)] == [6, 6, 6]
assert torch._dynamo.utils.counters['stats']['unique_graphs'] == 1"""
    finishes(kernel, cell, 0)
