"""A rescue stops only what would have died, and only in its own cell."""

import pytest
from harness import FIND_RECORDER, Kernel, need, recorders

GROW = """
def grow(_=None):
    kept = []
    while True:
        kept.append(b'x' * (1 << 20))
        time.sleep(0.002)
"""
FITTING = {
    "a private mapping": "mmap.mmap(os.open('weights', os.O_RDONLY), 0, access=mmap.ACCESS_COPY)[0]",
    "NumPy's mmap_mode": "numpy.load('table.npy', mmap_mode='c')[0]",
    "a sparse array": "def replay_buffer():\n    return numpy.zeros(2 << 30, 'uint8')\nreplay_buffer()[5] = 1",
    "the same, timed": "%time len(numpy.zeros(2 << 30, 'uint8'))",
    "zero bytes": "len(bytes(2 << 30))",
    "many threads": "done = threading.Event()\nfor _ in range(200): threading.Thread(target=done.wait).start()\n"
    "done.set()",
    "a child that reserves": "subprocess.run([sys.executable, '-S', '-c', 'bytes(2 << 30)'], check=True)",
    "a fork that reserves": "with multiprocessing.get_context('fork').Pool(1) as pool:\n"
    "    pool.apply(eval, ['len(bytes(2 << 30))'])",
    "what a worker has just freed": "code = 'import time; held = b\"x\" * (300 << 20); time.sleep(0.5)'\n"
    "subprocess.run([sys.executable, '-c', code])\nlen(b'x' * (300 << 20))",
}


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    with Kernel(tmp_path_factory.mktemp("fits"), cap_mb=500) as started:
        started.run(f"""
import mmap, multiprocessing, numpy, os, psutil, resource, shutil, subprocess, sys, tempfile, threading, time
open('weights', 'w').truncate(2 << 30)
numpy.lib.format.open_memmap('table.npy', 'w+', 'uint8', (2 << 30,))
{GROW}""")
        yield started


@pytest.mark.parametrize("name", FITTING)
def test_address_space_that_is_never_ram_is_not_refused(kernel, name):
    result = kernel.run("%%guard --rescue\n" + FITTING[name])
    assert result.ended == "ok", result.errors


@pytest.mark.training
@pytest.mark.parametrize(
    ("module", "cell"),
    [
        ("safetensors", "from safetensors.torch import load_file\n    load_file('model.safetensors')['w'][:9].sum()"),
        ("jax", "import jax\n    jax.jit(lambda x: x @ x)(jax.numpy.ones((64, 64))).block_until_ready()"),
    ],
)
def test_libraries_that_reserve_much_run_near_the_limit(tmp_path, module, cell):
    need(module)
    header = b'{"w": {"dtype": "U8", "shape": [2147483648], "data_offsets": [0, 2147483648]}}'.ljust(120)
    with open(tmp_path / "model.safetensors", "wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        file.truncate(128 + (2 << 30))
    with Kernel(tmp_path) as kernel:
        result = kernel.run(
            f"%%guard --rescue --limit {600 if module == 'safetensors' else 260}M\ndef main():\n    {cell}\nmain()"
        )
    assert result.ended == "ok", result.errors


@pytest.mark.parametrize(
    ("cell", "ended"),
    [
        ("raise ValueError('not enough memory entries')", "ValueError"),
        ("raise MemoryError('my own budget')", "MemoryError"),
        ("raise OSError(12, 'Cannot allocate memory')", "OSError"),
        ("int('Cannot allocate memory')", "ValueError"),
        ("numpy.ones(1 << 45)", "MemoryError"),
    ],
)
def test_an_error_that_would_have_happened_anyway_stays_what_it_is(kernel, cell, ended):
    assert kernel.run(f"%%guard --rescue\n{cell}").ended.endswith(ended)
    assert kernel.report()["outcome"] == "failed"


def test_the_programs_own_limit_is_kept(kernel):
    kernel.run("%%guard --rescue\nresource.setrlimit(resource.RLIMIT_DATA, (1 << 40, -1))\npass")
    assert kernel.run("resource.prlimit(0, resource.RLIMIT_DATA, (-1, -1))[0] == 1 << 40").value == "True"


@pytest.mark.parametrize(
    "cell",
    [
        "with multiprocessing.get_context('fork').Pool(4) as pool:\n    pool.map(grow, range(2))",
        "pool = multiprocessing.get_context('fork').Pool(2)\npool.map(grow, range(20), 1)",
        "pool = multiprocessing.get_context('fork').Pool(3)\ntry: pool.apply(grow)\nfinally: pool.close(); pool.join()",
        "from concurrent.futures import *\nwith ProcessPoolExecutor(2, multiprocessing.get_context('fork')) as pool:\n"
        "    pool.submit(grow).result()",
        "from concurrent.futures import *\nwith ThreadPoolExecutor() as pool:\n    pool.submit(grow).result()",
    ],
    ids=["idle workers", "tasks left", "join", "executor", "threads"],
)
def test_pools_end_with_the_rescue(kernel, cell):
    assert kernel.run(f"%%guard --rescue\n{cell}").ended == "Rescued"
    assert kernel.run("multiprocessing.active_children()").value == "[]"


def test_what_earlier_cells_started_is_spared(tmp_path):
    with Kernel(tmp_path, cap_mb=400) as kernel:
        kernel.run("%guard on --rescue")
        kernel.run(f"""import multiprocessing, os, subprocess, time\n{GROW}
server = subprocess.Popen('read go; sleep 999 & echo $!; wait', shell=True, stdin=-1, stdout=-1, bufsize=0)
pool = multiprocessing.get_context('fork').Pool(1)""")
        cell = "server.stdin.write(b'\\n'); handler = int(server.stdout.readline())\n"
        cell += "own = subprocess.Popen(['sleep', '999'])\ngrow()"
        assert kernel.run(cell).ended == "Rescued"
        assert (
            kernel.run("server.poll(), os.kill(handler, 15), own.wait(), pool.apply(abs, [-1])").value
            == "(None, None, -9, 1)"
        )


def test_a_rescue_ends_with_its_cell_whatever_becomes_of_the_temporary_folder(tmp_path):
    (tmp_path / "tmp").mkdir()
    with Kernel(tmp_path, env={"TMPDIR": str(tmp_path / "tmp")}) as kernel:
        assert not kernel.run("%%guard --rescue --limit 200M\nimport shutil; shutil.rmtree('tmp')").stderr
        assert kernel.report()["outcome"] == "completed"
        assert not recorders(kernel.runs)


def test_a_rescue_leaves_no_process_stopped_if_the_recorder_dies(kernel):
    result = kernel.run(f"""import nbguard
{FIND_RECORDER}
try:
    with nbguard.guard(rescue=True, on_danger=lambda _: recorder().kill()):
        len(b'x' * (2 << 30))
except nbguard.Rescued:
    print(resource.getrlimit(resource.RLIMIT_DATA)[0])""")
    assert result.stdout == "-1\n"


@pytest.mark.parametrize("between", ["del kept", "pass"])
def test_a_second_rescue_is_judged_like_the_first(tmp_path, between):
    cell = "%%guard --rescue\nkept = []\nwhile True:\n    kept.append(b'x' * 100_000)\n    time.sleep(0.0002)"
    with Kernel(tmp_path, cap_mb=350) as kernel:
        kernel.run("import psutil, time")
        for _ in range(2):
            assert kernel.run(cell).ended == "Rescued"
            assert (kernel.report()["pattern"], kernel.report()["where"]["line"]) == ("leak", 4)
            kernel.run(between)
        kernel.run("kept = None")
        assert int(kernel.run("psutil.Process().memory_info().rss").value) < 170 << 20
