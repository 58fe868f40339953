"""`--rescue` under a real cap: the kernel, its variables and the report remain."""

import pytest
from harness import Kernel, need

from nbguard.guard.ceiling import Untouched

WORKERS = """
import multiprocessing, time
def work(rank):
    model = b'x' * (200 << 20)
    time.sleep(100)
ranks = [multiprocessing.get_context('fork').Process(target=work, args=(rank,)) for rank in range(4)]
for rank in ranks: rank.start()
for rank in ranks: rank.join()"""
IN_FUNCTION = "def grow():\n    kept = []\n    while True:\n        {line}\ngrow()"
CELLS = {
    "loop": IN_FUNCTION.format(line="kept.append(b'x' * (1 << 20))"),
    "one call": "table = b'x' * (2000 << 20)",
    "many allocations in one call": "table = list(map(str, range(10**9)))",
    "a clean-up that fails too": "import os\ntry:\n    table = b'x' * (2000 << 20)\n"
    "finally:\n    os.write(os.open('/dev/full', os.O_WRONLY), b'x')",
    "swallowed": IN_FUNCTION.format(line="try: kept.append(b'x' * 100_000)\n        except Exception: pass"),
    "awaiting": "import asyncio\nasync def grow():\n    kept = []\n    while True:\n"
    "        kept.append(b'x' * (2 << 20))\n        await asyncio.sleep(0.005)\nawait grow()",
    "workers": WORKERS,
}


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    """One kernel for all, so each test also shows that the rescue has re-armed."""
    with Kernel(tmp_path_factory.mktemp("rescue"), cap_mb=500) as started:
        started.run(
            "import psutil, resource, subprocess\nprecious = 42\nbystander = subprocess.Popen(['sleep', '999'])"
        )
        yield started


@pytest.mark.parametrize("name", CELLS)
def test_the_cell_is_stopped_and_the_kernel_lives(kernel, name):
    result = kernel.run("%%guard --rescue\n" + CELLS[name])
    assert result.ended == "Rescued", result.errors
    assert len(result.errors) == 1
    report = kernel.report()
    assert (report["outcome"], report["cause"]) == ("rescued", "host-oom")
    assert report["advice"]
    after = (
        "precious, bystander.poll(), resource.getrlimit(resource.RLIMIT_DATA)[0], psutil.Process().memory_info().rss"
    )
    *state, rss = eval(kernel.run(after).value)
    assert state == [42, None, -1]
    assert rss < 200 << 20


# Leaves about 70 MiB: more than a rescue's margin, and less than the stacks of several thread pools.
NEARLY_FULL = """%%guard --rescue
import nbguard, time
def fill():
    report, kept = nbguard.load(), []
    for _ in range((report.lead.limit_bytes - report.lead.points[-1].used_bytes >> 20) - 70):
        kept.append(b'x' * (1 << 20))
        time.sleep(0.002)
    return kept
kept = fill()
"""


def test_a_call_that_is_little_larger_than_the_headroom_is_refused(tmp_path):
    with Kernel(tmp_path, cap_mb=300) as kernel:
        result = kernel.run(NEARLY_FULL + "print('full')\ntable = b'x' * (100 << 20)")
        assert (result.stdout, result.ended) == ("full\n", "Rescued")


@pytest.mark.training
@pytest.mark.parametrize("imports", ["torch", "torch, pyarrow"])
def test_weights_that_are_little_larger_than_the_headroom_are_refused(tmp_path, imports):
    need(*imports.split(", "))
    with Kernel(tmp_path, cap_mb=800) as kernel:
        kernel.run(f"import {imports}\ntorch.save(torch.ones(25 << 20), 'weights.pt')")
        result = kernel.run(NEARLY_FULL + "print('full')\nweights = torch.load('weights.pt')")
        assert (result.stdout, result.ended) == ("full\n", "Rescued")


@pytest.mark.training
def test_a_thread_pool_starts_near_the_limit(tmp_path):
    need("torch")
    with Kernel(tmp_path, cap_mb=800) as kernel:
        kernel.run("import torch")
        assert kernel.run(NEARLY_FULL + "(torch.ones(500, 500) @ torch.ones(500, 500)).sum()").ended == "ok"


@pytest.mark.parametrize(
    ("readings_mib", "lasting_mib"),
    [
        ([100, 160, 130, 130, 145], 100),
        ([100, 400, 400, 400], 400),
        ([100, 400, 400, 400, 90], 90),
        ([100, *[400, 420] * Untouched.READINGS], 400),
    ],
    ids=["buffers being filled", "a lasting reservation", "one that is given back", "one under a training loop"],
)
def test_the_ceiling_allows_only_for_address_space_that_stays_untouched(readings_mib, lasting_mib):
    untouched = Untouched()
    assert [untouched.lasting_bytes(size << 20) for size in readings_mib][-1] == lasting_mib << 20


def test_a_librarys_clean_up_after_a_refusal_is_not_cut_short(kernel):
    library = """
class Archive:
    def __enter__(self):
        return self
    def __exit__(self, *error):
        kept = []
        while not nbguard.load().lead.rescues:
            kept.append(b'x' * (2 << 20))
        self.closed = True"""
    kernel.run(f"import nbguard\nexec(compile({library!r}, '/site-packages/archives.py', 'exec'))")
    result = kernel.run("%%guard --rescue --limit 200M\nwith Archive() as archive:\n    b'x' * (2000 << 20)")
    assert (result.ended, kernel.run("archive.closed").value) == ("Rescued", "True")


def test_a_healthy_run_is_left_alone(kernel):
    cell = "for _ in range(5):\n    block = b'x' * (300 << 20)\n    del block"
    assert kernel.run(f"%%guard --rescue\n{cell}").ended == "ok"


def test_children_do_not_keep_the_kernels_lowered_limit(kernel):
    result = kernel.run("%%guard --rescue\n!until [ $(ulimit -d) = unlimited ]; do :; done; echo free")
    assert "free" in result.stdout


def test_on_danger_runs_first_in_the_main_thread(kernel):
    result = kernel.run("""
import nbguard, threading
calls = []
def save(report):
    calls.append((threading.current_thread().name, len(kept)))
try:
    with nbguard.guard(rescue=True, on_danger=save):
        kept = []
        while True:
            kept.append(b'x' * (1 << 20))
except nbguard.Rescued:
    del kept
[(name, count > 100) for name, count in calls]""")
    assert result.value == "[('MainThread', True)]"


def test_a_limit_can_be_rehearsed_without_a_cap(tmp_path):
    with Kernel(tmp_path) as kernel:
        assert kernel.run("%%guard --rescue --limit 400M\n" + WORKERS.replace("100", "5")).ended == "Rescued"


@pytest.mark.oom
def test_by_default_linux_takes_a_worker_before_a_larger_kernel(tmp_path):
    cell = """%%guard
import subprocess, sys, time
code = "import time; held = b'x' * (60 << 20); print(flush=True); time.sleep(100)"
worker = subprocess.Popen([sys.executable, '-c', code], stdout=subprocess.PIPE)
worker.stdout.readline()
kept = []
while worker.poll() is None:
    kept.append(b'x' * (2 << 20))
    time.sleep(0.01)"""
    with Kernel(tmp_path, cap_mb=400) as kernel:
        assert kernel.run(cell).ended == "ok"
        report = kernel.report()
    assert (report["cause"], report["first_failure"]["role"]) == ("host-oom", "worker")


@pytest.mark.training
def test_a_trainer_checkpoints_and_stops_when_a_leak_will_not_let_it_finish(tmp_path):
    need("torch", "transformers", "accelerate")
    with Kernel(tmp_path, cap_mb=1300, env={"USE_TORCH_XLA": "0"}) as kernel:
        kernel.run("""
import time, torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments
kept = []
class Leak(TrainerCallback):
    def on_step_end(self, *args, **kwargs):
        kept.append(b'x' * (3 << 20))
        time.sleep(0.05)
rows = [{'input_ids': ids, 'labels': ids} for ids in torch.randint(100, (64, 8))]
model = GPT2LMHeadModel(GPT2Config(n_layer=1, n_head=1, n_embd=8, vocab_size=100))
arguments = TrainingArguments('out', max_steps=5000, report_to=[], use_cpu=True, disable_tqdm=True)
trainer = Trainer(model, arguments, train_dataset=rows, callbacks=[Leak()])""")
        result = kernel.run("%%guard --stop-trainer\ntrainer.train();")
        assert result.ended == "ok"
        assert any("of 5,000" in frame.get("text/html", "") for frame in result.frames)
        step = kernel.run("trainer.state.global_step").value
        assert (tmp_path / f"out/checkpoint-{step}/model.safetensors").exists()
        assert kernel.report()["outcome"] == "rescued"
