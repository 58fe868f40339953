"""Several nodes: which runs belong together, and which node failed first. The traces are generated."""

import subprocess
import sys

import pytest

import nbguard
from nbguard.trace import catalog, folders, writer
from nbguard.trace.jobs import job_of, same_job

GIB = 1 << 30
STEP = {"SLURM_JOB_ID": "77", "SLURM_STEP_ID": "2", "SLURM_PROCID": "1", "SLURM_STEP_NUM_TASKS": "4"}
NCCL = "NCCL error in: ProcessGroupNCCL.cpp:1970, remote process exited or there was a network error"


@pytest.mark.parametrize(
    ("command", "environ", "expected"),
    [
        ("python train.py", {}, (None, None, None)),
        ("torchrun --nnodes 1 --rdzv-id 5 train.py", {}, (None, None, None)),
        ("torchrun --nnodes=2 --node-rank=1 --master-addr a --master-port 9 t.py --nnodes 5", {}, ("a:9", 1, 2)),
        ("torchrun --nnodes 2:4 --rdzv_id exp --rdzv_endpoint a:9 t.py", {}, ("exp", None, 2)),
        ("accelerate launch --num_machines 3 --machine_rank 2 --main_process_ip a t.py", {}, ("a:29500", 2, 3)),
        ("deepspeed --no_ssh --num_nodes 2 --node_rank 0 --master_addr a t.py", {}, ("a:29500", 0, 2)),
        ("deepspeed --num_nodes 2 --hostfile hosts t.py", {}, (None, None, None)),
        ("python train.py", STEP, ("slurm-77.2", 1, 4)),
        ("srun python train.py", {"SLURM_JOB_ID": "77", "SLURM_NNODES": "4"}, ("slurm-77", 0, 1)),
        ("python train.py", {"NBGUARD_JOB": "mine", "NODE_RANK": "3"}, ("mine", 3, None)),
        ("torchrun --nnodes many --node_rank", {}, (None, None, None)),
    ],
)
def test_the_job_is_read_from_launcher_and_scheduler(command, environ, expected):
    assert job_of(command.split(), environ) == expected


def test_naming_the_job_imports_nothing_heavy():
    code = "import sys, nbguard.trace.jobs; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"dataclasses", "nbguard.trace.catalog"} & set(loaded)


def node_records(number, fate, at_s, ranks):
    pids = range(101, 101 + ranks)
    yield {"k": "limit", "bytes": 16 * GIB, "source": "cgroup-v2", "counter": "cgroup"}
    yield {"k": "birth", "pid": 100, "command": "torchrun train.py"}
    for pid in pids:
        yield {"k": "birth", "pid": pid, "ppid": 100, "command": "python train.py"}
        yield {"k": "identity", "pid": pid, "role": "worker", "rank": number * ranks + pid - 101}
    for tick in range(at_s * 10):
        kib = dict.fromkeys(pids, GIB + tick * 4096 >> 10)
        kib[101] += (16 - ranks) * GIB * tick // (at_s * 10) >> 10 if fate == "oom" else 0
        row = [value for pid in pids for value in (pid, *[kib[pid]] * 4)]
        yield {"k": "sample", "t": tick / 10, "used": sum(kib.values()) << 10, "p": row}
    code = {"oom": -9, "segfault": -11, "stopped": -15, "ok": 0}.get(fate, 1)
    if fate == "vanished":
        return
    if fate == "oom":
        yield {"k": "oom", "t": at_s}
    if fate in ("nccl", "raised"):
        kind, message = ("DistBackendError", NCCL) if fate == "nccl" else ("KeyError", "'labels'")
        yield {"k": "error", "t": at_s, "pid": 101, "type": kind, "message": message}
    yield {"k": "exit", "t": at_s + 0.1, "pid": 101, "code": code}
    for pid in pids[1:]:
        if code:
            yield {"k": "signal", "t": at_s + 0.2, "pid": 100, "target": pid, "signal": 15}
        yield {"k": "exit", "t": at_s + 0.3, "pid": pid, "code": -15 if code else 0}
    signal = 15 if fate == "stopped" else None
    yield {"k": "end", "t": at_s + 1, "how": "error" if code else "ok", "code": int(bool(code)), "signal": signal}


@pytest.fixture
def node(tmp_path, monkeypatch):
    monkeypatch.setenv("NBGUARD_DIR", str(tmp_path))

    def node(number, fate="ok", *, at_s=10, started=0, nodes=2, ranks=2, **header):
        folder = folders.create_run_folder()
        fields = {"k": "header", "format": 1, "mode": "command", "root": 100, "job": "a:29500", "host": f"n{number}"}
        fields |= {"node": number, "nodes": nodes, "started": 1e9 + started, "since": 1e9 + started, **header}
        with open(f"{folder}/{folders.TRACE}", "wb") as file:
            file.writelines(map(writer.encode, [fields, *node_records(number, fate, at_s, ranks)]))
        return folder

    return node


def joined(folder):
    return [str(run.folder) for run in same_job(catalog.find(folder))]


def test_a_rerun_is_another_launch(node):
    first = [node(0), node(1, started=2)]
    second = [node(0, started=31), node(1, started=30)]
    assert [joined(folder) for folder in first + second] == [first, first, second, second]


def test_a_launch_that_lacked_a_node_does_not_borrow_one(node):
    lone, later = node(0), [node(0, started=31), node(1, started=30)]
    assert (joined(lone), joined(later[1])) == ([lone], later)


def test_runs_far_apart_are_joined_only_on_slurms_word(node):
    assert len(joined([node(0), node(1, started=7200)][0])) == 1
    assert len(joined([node(0, job="slurm-7.0"), node(1, started=7200, job="slurm-7.0")][0])) == 2


@pytest.mark.parametrize(
    ("fate", "cause"),
    [("oom", "host-oom"), ("segfault", "native-crash"), ("raised", "exception"), ("vanished", "unknown")],
)
@pytest.mark.parametrize("elsewhere", ["nccl", "stopped"])
def test_the_failure_beats_its_consequences_whatever_the_clocks_say(node, fate, cause, elsewhere):
    node(0, elsewhere, at_s=11)
    node(1, fate, started=40)
    report = nbguard.load()
    assert (report.cause, report.to_dict()["first_failure"]["host"]) == (cause, "n1")
    assert "own clock" in report.to_text()


def test_failures_too_close_to_order_are_said_to_be(node):
    node(0, "segfault", at_s=11), node(1, "raised")
    verdict = nbguard.load().verdict
    assert verdict.first_failure.host == "n1"
    assert any("n0" in note and "may have been first" in note for note in verdict.notes)


def test_a_missing_node_is_named_and_nobody_else_is_blamed(node):
    node(0, "nccl", nodes=3), node(2, "nccl", nodes=3)
    verdict = nbguard.load().verdict
    assert (verdict.cause, verdict.first_failure) == ("unknown", None)
    assert "no trace of node 1 of 3" in verdict.notes[0]


def test_slurms_time_limit_is_named(node):
    for number in range(2):
        node(number, "stopped", job="slurm-7.0", env={"SLURM_JOB_ID": "7", "SLURM_JOB_END_TIME": str(10**9 + 10)})
    report = nbguard.load()
    assert report.cause == "killed"
    assert "time limit" in report.to_text()


def test_a_healthy_job_has_no_failure(node):
    node(0), node(1)
    report = nbguard.load()
    assert (report.outcome, report.cause, report.first_failure) == ("completed", None, None)


def test_a_report_over_64_nodes_stays_short(node):
    for number in range(64):
        node(number, "oom" if number == 41 else "nccl", nodes=64, ranks=8, started=-number % 5)
    report = nbguard.load()
    result = report.to_dict()
    assert (result["cause"], result["first_failure"]["host"], result["first_failure"]["rank"]) == (
        "host-oom",
        "n41",
        328,
    )
    assert len(result["processes"]) >= 512
    assert "59 more" in report.to_text()
    assert len(report.to_text().splitlines()) < 150
    assert len(report.to_html()) < 2 << 20
