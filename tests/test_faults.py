"""Whatever happens to nbguard, the cell finishes unchanged, with at most one warning."""

import json
import os
import sys

import pytest
from harness import Kernel, need, unavailable

RECORDER = (
    "import psutil\n[recorder] = [p for p in psutil.Process().children() if 'recorder' in ' '.join(p.cmdline())]\n"
)
# Waits for the recorder to take some samples, whatever becomes of them.
TICKS = """
def ticks(count):
    start = recorder.num_ctx_switches().voluntary
    while recorder.num_ctx_switches().voluntary < start + count: pass
"""


def finishes(kernel, cell, warnings, options=""):
    result = kernel.run(f"%%guard {options}\n{cell}\n6 * 7")
    assert (result.ended, result.value) == ("ok", "42"), result.errors
    assert result.stderr.count("NbguardWarning") == warnings, result.stderr
    assert "Traceback" not in result.stderr
    return result


def mount_runs(kernel, options):
    """Put the runs folder on a file system of its own, seen by this kernel alone."""
    result = kernel.run(f"""
import ctypes, os, subprocess
assert ctypes.CDLL(None).unshare(0x20000) == 0
os.makedirs('runs')
subprocess.run('mount --make-rprivate / && mount -t tmpfs -o {options} tmpfs runs', shell=True, check=True)""")
    if result.ended != "ok":
        unavailable("cannot make a mount namespace here")


def test_read_only_folder(kernel):
    mount_runs(kernel, "ro")
    assert "Read-only" in finishes(kernel, "pass", 1).stderr


def test_full_folder(kernel):
    mount_runs(kernel, "size=64k")
    fill = "import os\nos.system('cat /dev/zero >runs/filler 2>/dev/null')\nfor _ in range(60): os.system('sleep .02')"
    finishes(kernel, fill, 1)
    assert kernel.run("import nbguard; nbguard.load().peak_bytes > 0").value == "True"
    finishes(kernel, "pass", 1)


def test_deleted_folder(kernel):
    finishes(kernel, RECORDER + TICKS + "import shutil; shutil.rmtree('runs'); ticks(5)", 1)
    finishes(kernel, "pass", 0)


def test_a_folder_that_hangs_does_not_delay_samples(tmp_path):
    from nbguard.recorder.output import Output

    os.mkfifo(tmp_path / "trace")  # opening it blocks until somebody reads
    output = Output(str(tmp_path / "trace"))
    for index in range(100):
        output.put({"k": "sample", "t": index, "used": index})
    with open(tmp_path / "trace") as file:
        assert [json.loads(file.readline())["used"] for _ in range(100)] == list(range(100))
    output.close(5)


def test_killed_recorder(kernel):
    cell = RECORDER + "recorder.kill()\nwhile recorder.is_running() and recorder.status() != 'zombie': pass"
    finishes(kernel, cell, 1, "--rescue")
    assert kernel.report()["outcome"] == "completed"
    assert kernel.run("import resource; resource.getrlimit(resource.RLIMIT_DATA)[0]").value == "-1"
    assert not kernel.restart().frames


def test_stopped_recorder(kernel):
    finishes(kernel, RECORDER + "recorder.suspend()", 0)
    assert kernel.report()["outcome"] == "completed"


def test_a_fault_in_drawing(kernel):
    kernel.run("import nbguard.report.live as live; live.strip = live.lasting = None")
    finishes(kernel, "pass", 1)
    assert kernel.report()["outcome"] == "completed"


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
