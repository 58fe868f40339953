"""TPU hosts as fixture trees and written traces. The errors' wording is from Google's guide and from users' reports."""

import ast
import os
import subprocess
import sys

import pytest
from advising import advised, applied, explained, fix, ids, worded
from harness import script
from recorded import timeline_of

from nbguard.diagnosis.facts import Cause, Diagnosis, Outcome, Part, Wait, Waiting
from nbguard.diagnosis.run import diagnose
from nbguard.fixes.run_facts import MARGIN, RunFacts
from nbguard.recorder import devices
from nbguard.report.judge import judge
from nbguard.report.saved import open_report
from nbguard.trace import frames
from nbguard.trace import records as r
from nbguard.trace.chips import has_tpu_open, tpu_chips
from nbguard.units import GIB, MIB

KERNEL = 100
XLA = {"version.torch": "2.8.0", "version.torch_xla": "2.8.0"}
SPAWN = "import torch_xla.distributed.xla_multiprocessing as xmp\ndef run(index):\n    work()\nxmp.spawn(run)"
FULL = (
    "Allocating buffer from premmaped region failed with: RESOURCE_EXHAUSTED: Attempting to allocate 5.00G. "
    "That was not possible. There are 3.50G free."
)
BUSY = (
    "TPU initialization failed: open(/dev/vfio/0): Device or resource busy: Device or resource busy; "
    "Couldn't open iommu group /dev/vfio/0"
)
ADDRESSES = (
    "TPU initialization failed: Invalid --2a886c8_slice_builder_worker_addresses specified. "
    "Expected 8 worker addresses, got 1."
)
HBM = "XLA:TPU compile permanent error. Ran out of memory in memory space hbm. Used 21.95G of 15.48G hbm."


def everything_said(verdict):
    return " ".join(f"{advice.text} {advice.code} {advice.cost}" for advice in verdict.advice)


def host(code=SPAWN, limit_gib=30, tpu="v5e", settings=XLA, source="cgroup-v2", **env):
    return [
        r.Header(root=KERNEL, tpu=tpu, tpu_chips=tpu and 8, env=env, started=1.7e9),
        r.Limit(bytes=limit_gib * GIB, source=source, counter="cgroup"),
        r.Cell(text=code),
        r.Source(file="/cell.py", label="cell 1", text=code),
        r.Birth(pid=KERNEL, command="python", before=True),
        r.Settings(pid=KERNEL, values=settings),
        sample(0, {}),
    ]


def sample(t, sizes_mib):
    sizes_mib = {KERNEL: 200, **sizes_mib}
    row = [number for pid, size in sizes_mib.items() for number in (pid, *[size << 10] * 4)]
    return r.Sample(t=t, used=sum(sizes_mib.values()) * MIB, p=row)


def ranks(count):
    pids = range(KERNEL + 1, KERNEL + 1 + count)
    births = [r.Birth(t=0.1, pid=pid, ppid=KERNEL, command="python") for pid in pids]
    roles = [r.Identity(t=0.1, pid=pid, role="worker", start_method="fork") for pid in pids]
    return pids, [*births, *roles, sample(0.1, dict.fromkeys(pids, 1))]


def test_two_threads_indexes_are_both_kept_in_whatever_order_they_arrive():
    [pid], records = ranks(1)
    records += [r.Identity(pid=pid, indexes=[1]), r.Identity(pid=pid, indexes=[0])]
    timeline = timeline_of([*host(), *records])
    assert [process.label for process in timeline.processes if process.pid == pid] == ["rank 0+1"]


def ranks_that_build(pinned_mib, built_mib, count=4):
    """Each starts its runtime, then builds the same thing. The last is killed."""
    pids, records = ranks(count)
    records += [sample(1, dict.fromkeys(pids, pinned_mib + 1))]
    records += [r.Growth(t=1, pid=pid, bytes=pinned_mib * MIB, phase=frames.STARTING) for pid in pids]
    for index, pid in enumerate(pids):
        records += [r.Settings(t=1, pid=pid, values={"runtime.torch_xla": True}), r.Identity(pid=pid, indexes=[index])]
    records += [sample(1 + n / 2, dict.fromkeys(pids, pinned_mib + 1 + built_mib * n // 4)) for n in range(1, 5)]
    line = r.Frame("/cell.py", 3, "run", "work()", user=True)
    records += [r.Growth(t=3, pid=pid, frame=line, bytes=built_mib * MIB) for pid in pids]
    return [*records, r.Oom(t=3.05), r.Exit(t=3.05, pid=pids[-1], code=-9), r.End(t=3.1, how="error")]


def raised(message, pid=KERNEL):
    error = r.Error(t=1, pid=pid, type="RuntimeError", message=message)
    return [error, *[r.Exit(t=1, pid=pid, code=1)] * (pid != KERNEL), r.End(t=1.1, how="error")]


@pytest.mark.parametrize(
    ("devices_there", "chips"),
    [
        ({f"0000:00:0{n}.0": "0x0027" for n in range(4)}, ("v2 or v3", 4)),
        ({"0000:00:04.0": "0x0063", "0000:00:05.0": "0x0042"}, ("v5e", 1)),
        ({"0000:00:04.0": "0x0076", "0000:00:04.1": "0x0076"}, ("7x", 1)),
        ({"0000:00:05.0": "0x0042"}, None),
    ],
)
def test_the_generation_is_read_from_the_pci_id(tmp_path, devices_there, chips):
    for address, number in devices_there.items():
        (folder := tmp_path / "sys/bus/pci/devices" / address).mkdir(parents=True)
        (folder / "vendor").write_text("0x1ae0\n")
        (folder / "device").write_text(f"{number}\n")
    assert tpu_chips(f"{tmp_path}/") == chips


@pytest.mark.parametrize(("file", "is_chip"), [("/dev/vfio/3", True), ("/dev/accel0", True), ("/dev/vfio/vfio", False)])
def test_a_chip_is_found_among_a_process_descriptors(tmp_path, file, is_chip):
    (folder := tmp_path / "proc/7/fd").mkdir(parents=True)
    (folder / "5").symlink_to(file)
    assert has_tpu_open(7, f"{tmp_path}/") == is_chip
    assert not has_tpu_open(8, f"{tmp_path}/")


def test_the_generation_is_recorded_and_shown(tmp_path):
    on_v5e = "import nbguard, sys\nimport nbguard.guard.recording\n"
    on_v5e += "sys.modules['nbguard.guard.recording'].tpu_chips = lambda: ('v5e', 8)\n"
    assert script(f"{on_v5e}with nbguard.guard():\n    pass", tmp_path).returncode == 0
    report = open_report(next(tmp_path.glob("runs/*/trace.jsonl")).parent)
    assert report.to_dict()["tpu"] == {"generation": "v5e", "chips": 8}
    assert "TPU v5e, 8 chips" in report.to_text()


def test_tpu_infos_command_line_is_never_imported(tmp_path):
    (package := tmp_path / "tpu_info").mkdir()
    (package / "__init__.py").write_text("raise SystemExit('this would load libtpu')")
    (package / "device.py").write_text("def get_local_chips(): return 'v5e', 8")
    (package / "metrics.py").write_text("def get_chip_usage(*_): return []")
    code = f"from {devices.__name__} import tpu; print(tpu()())"
    assert subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True) == "[]\n"


def test_the_pinned_buffer_is_a_part_of_its_own_and_no_copy_of_the_users():
    diagnosis = diagnose(timeline_of([*host(limit_gib=36), *ranks_that_build(4096, 5000)]))
    assert diagnosis.pattern == "per-rank-copy"
    assert diagnosis.parts[Part.PINNED] == 16 * GIB
    assert diagnosis.findings[0].bytes == pytest.approx(4 * 5000 * MIB, rel=0.01)
    assert sum(diagnosis.parts.values()) == diagnosis.top.used_bytes


@pytest.mark.parametrize(
    ("records", "pinned_mib"),
    [
        (host(PJRT_DEVICE="CPU"), 4096),
        (host(tpu=None), 4096),
        (host(limit_gib=14), 100),  # a libtpu that pinned less than it is documented to
    ],
)
def test_no_buffer_is_made_up(records, pinned_mib):
    diagnosis = diagnose(timeline_of([*records, *ranks_that_build(pinned_mib, 3400)]))
    assert diagnosis.pattern == "per-rank-copy" and Part.PINNED not in diagnosis.parts


def test_the_buffer_has_the_size_that_was_set():
    records = [*host(limit_gib=18, TPU_PREMAPPED_BUFFER_SIZE=str(GIB)), *ranks_that_build(1024, 3500)]
    assert diagnose(timeline_of(records)).parts[Part.PINNED] == 4 * GIB


def test_buffers_that_fill_the_limit_lead_and_are_made_smaller():
    verdict = judge(timeline_of([*host(limit_gib=17), *ranks_that_build(4096, 200)]))
    assert verdict.pattern == "pinned-buffer"
    assert "pins 4.0 GiB of host RAM for transfers in each of 4 processes, 16.0 GiB in all" in verdict.why
    advice = verdict.advice[0]
    assert advice.edits[0].new.endswith(f'["TPU_PREMAPPED_BUFFER_SIZE"] = "{2 * GIB}"') and not advice.changes_results
    assert advice.predicted_peak_bytes is None


def test_the_ranks_own_copies_lead_although_the_buffers_are_larger():
    verdict = judge(timeline_of([*host(limit_gib=22), *ranks_that_build(4096, 1450)]))
    assert verdict.pattern == "per-rank-copy" and any("16.0 GiB in all" in line for line in verdict.evidence)


def test_a_prediction_counts_the_buffers_that_were_still_to_come():
    pids, records = ranks(4)
    records += [r.Settings(t=0.2, pid=pid, values={"xla.spawned": True}) for pid in pids]
    records += [sample(1, dict.fromkeys(pids, 1) | {pids[0]: 4097}), r.Oom(t=1), r.Exit(t=1, pid=pids[1], code=-9)]
    timeline = timeline_of([*host(limit_gib=4), *records, r.End(t=1.1, how="error")])
    diagnosis = diagnose(timeline)
    assert list(diagnosis.pinned.values()) == [4 * GIB, 0, 0, 0]
    diagnosis.outcome = Outcome.COMPLETED  # only a run that reached all of its work has predictions
    assert RunFacts(timeline, diagnosis, diagnosis.findings[0]).predict(5 * GIB) == int(17 * GIB * MARGIN)


def test_a_run_that_completed_has_a_prediction_for_smaller_buffers():
    *records, _, _, _ = [*host(limit_gib=18), *ranks_that_build(4096, 200)]
    advice = judge(timeline_of([*records, r.End(t=3.1)])).advice[0]
    assert advice.predicted_peak_bytes == pytest.approx((4 * 2 * GIB + 1004 * MIB) * MARGIN)


def test_a_limit_that_was_only_asked_for_is_raised_first():
    *records, _, _, _ = [*host(limit_gib=4, source="option"), *ranks_that_build(4096, 10, count=1)]
    verdict = judge(timeline_of([*records, r.End(t=3.1)]))
    assert ids(verdict) == ["raise-limit", "pinned-buffer"]


def test_the_users_own_setting_of_the_buffer_is_edited():
    code = f'import os\nos.environ["TPU_PREMAPPED_BUFFER_SIZE"] = "{GIB}"\nmove()'
    verdict = judge(timeline_of([*host(code, TPU_PREMAPPED_BUFFER_SIZE=str(GIB)), *raised(FULL)]))
    assert applied(code, verdict.advice[0]) == code.replace(str(GIB), str(8 * GIB))


def test_a_full_buffer_is_host_memory_in_runs_and_logs():
    for verdict in (judge(timeline_of([*host(), *raised(FULL)])), explained(f"XlaRuntimeError: {FULL}")):
        assert (verdict.cause, verdict.pattern) == ("host-oom", None)
        assert "host RAM, not TPU memory" in verdict.headline
        assert ids(verdict) == ["pinned-buffer", "smaller-transfers"]
        assert str(16 * GIB) in verdict.advice[0].code


def test_a_full_buffer_is_not_enlarged_past_the_limit():
    assert ids(judge(timeline_of([*host(limit_gib=12), *raised(FULL)]))) == ["smaller-transfers"]


def test_kaggles_worker_addresses_are_removed(monkeypatch):
    pids, records = ranks(2)
    for verdict in (
        judge(timeline_of([*host(), *records, *raised(ADDRESSES, pids[0])])),
        explained(f"RuntimeError: Bad StatusOr access: UNKNOWN: {ADDRESSES}"),
    ):
        assert verdict.cause == "exception" and "expected 8 worker addresses, and got 1" in verdict.headline
        monkeypatch.setenv("TPU_PROCESS_ADDRESSES", "local")
        exec(verdict.advice[0].edits[0].new, {})
        assert "TPU_PROCESS_ADDRESSES" not in os.environ


@pytest.mark.parametrize(
    ("first_line", "message", "name"),
    [
        ('os.environ["TPU_PROCESS_ADDRESSES"] = "local"', ADDRESSES, "unset-tpu-addresses"),
        ('os.environ.pop("TPU_PROCESS_ADDRESSES")', ADDRESSES, "match-tpu-addresses"),
        ("", ADDRESSES.replace("got 1", "got 4"), "match-tpu-addresses"),
    ],
)
def test_removing_the_addresses_is_no_edit_where_it_would_not_work(first_line, message, name):
    advice = judge(timeline_of([*host(f"import os\n{first_line}\n{SPAWN}"), *raised(message)])).advice[0]
    assert (advice.id, advice.edits) == (name, [])


def test_a_kernel_that_took_the_tpu_before_its_job_is_named():
    code = "import jax\nprint(jax.devices())\n!python train.py"
    records = host(code, settings={"version.jax": "0.7.2", "runtime.jax": "tpu"})
    pids, workers = ranks(1)
    verdict = judge(timeline_of([*records, *workers, *raised(BUSY, pids[0])]))
    assert "could not start the TPU: the kernel has it" in verdict.headline
    assert ids(verdict) == ["free-the-tpu"] and "jax.devices() takes it, in cell 1, line 2" in verdict.advice[0].text


def test_another_process_that_has_the_tpu_is_named_and_left_running():
    seen = r.System(t=0.5, tpu_users=[r.Neighbour(4242, "python3", GIB)])
    verdict = judge(timeline_of([*host(), seen, *raised(BUSY)]))
    assert "python3 (pid 4242) has it" in verdict.headline
    assert ("PID 4242" in verdict.advice[0].text, verdict.advice[0].edits) == (True, [])


def test_a_busy_tpu_in_a_log():
    report = explained(f"RuntimeError: Unable to initialize backend 'tpu': FAILED_PRECONDITION: {BUSY}")
    assert "another process has it" in report.headline and ids(report) == ["free-the-tpu"]


@pytest.mark.parametrize(
    "line",
    [
        "EAL: Cannot open /dev/vfio/151: Device or resource busy",
        "OSError: Failed to open /dev/vfio/10: [Errno 16] Device or resource busy",
    ],
)
def test_another_busy_device_is_no_tpu(line):
    assert "TPU" not in repr(explained(line))


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("RuntimeError: Out of memory allocating 4398046511104 bytes.", "host-oom"),
        ("JaxRuntimeError: INTERNAL: Error dispatching computation: Out of memory allocating 549 bytes.", "host-oom"),
        ("RuntimeError: Error allocating device buffer: Attempting to allocate 64.00M. (0x0x0_HBM0)", "device-oom"),
        ("RuntimeError: Error loading program: Attempting to reserve 9.10G at the bottom of memory.", "device-oom"),
    ],
)
def test_xlas_errors_are_read_without_their_status(line, cause):
    assert explained(line).cause == cause


TRAINS = "import torch_xla\ndevice = torch_xla.device()\nfor batch in loader:\n    model(batch).backward()  # here\n"


def test_device_memory_on_xla_gets_xlas_remedies():
    verdict = advised(None, TRAINS, XLA, cause="device-oom", workers=False)
    assert ids(verdict) == ["sync-each-step", "recompute-activations", "smaller-batch"]
    synced = advised(None, f"{TRAINS}    torch_xla.sync()", XLA | {"model.dtype": "bfloat16"}, cause="device-oom")
    assert ids(synced) == ["recompute-activations", "smaller-batch", "shard-the-model"]


def test_an_imported_torch_xla_changes_no_advice():
    code = "import torch, transformers\nmodel(batch).backward()"
    assert ids(advised(None, code, XLA, cause="device-oom"))[0] == "recompute-activations"
    pool = "from multiprocessing import Pool\nwith Pool(4) as pool:\n    pool.apply(work)  # here"
    assert "fewer-workers" in ids(advised("per-rank-copy", pool, XLA))
    assert not any("nprocs" in myth for myth in advised("per-rank-copy", pool, XLA).will_not_help)


@pytest.mark.parametrize("pattern", [None, "copy-on-write", "offload", "per-rank-copy"])
def test_no_count_of_ranks_is_advised_that_xla_refuses(pattern):
    verdict = advised(pattern, SPAWN.replace("spawn(run)", "spawn(run, nprocs=8)"), XLA)
    assert "fewer-workers" not in ids(verdict)
    assert not any(f"nprocs={count}" in everything_said(verdict) for count in range(2, 8))


@pytest.mark.parametrize(
    ("traceback", "remedy"),
    [
        (f"RuntimeError: {HBM}", "checkpoint_module"),
        (f"RuntimeError: Bad StatusOr access: RESOURCE_EXHAUSTED: {HBM}", "checkpoint_module"),
        (
            f'  File "/v/site-packages/torch_xla/core/xla_model.py", line 9, in f\nValueError: {HBM}',
            "checkpoint_module",
        ),
        (f"jaxlib.xla_extension.XlaRuntimeError: RESOURCE_EXHAUSTED: {HBM}", "jax.checkpoint"),
        (f'  File "/v/site-packages/keras/src/a.py", line 9, in f\nXlaRuntimeError: {HBM}', "RematScope"),
        (f"ResourceExhaustedError: {HBM}", "recompute_grad"),
        ("torch.OutOfMemoryError: CUDA out of memory on an H100 80GB HBM3 in /home/tpu/job", "gradient_checkpointing"),
    ],
)
def test_a_log_gets_the_remedies_of_its_framework(traceback, remedy):
    verdict = explained(traceback)
    assert (verdict.cause, ids(verdict)[0]) == ("device-oom", "recompute-activations")
    assert remedy in verdict.advice[0].text


@pytest.mark.parametrize(
    ("code", "role", "for_a_lock", "for_a_crash"),
    [
        (SPAWN, "worker", "same-collectives", "check-versions"),
        (f"{SPAWN}\nDataLoader(rows, num_workers=2)", "loader", "fewer-loader-workers", "check-versions"),
        ("import torch_xla\ntorch_xla.device()\nPool(2)", "worker", "fork-before-device", "fork-before-device"),
    ],
)
def test_forks_on_a_tpu_are_not_told_to_spawn_or_to_debug_nccl(code, role, for_a_lock, for_a_crash):
    pids, records = ranks(2)
    records += [r.Identity(pid=pids[0], role=role), r.Exit(t=1, pid=pids[0], code=-11)]
    timeline = timeline_of([*host(code), *records])
    wait = Wait(timeline.by_pid[pids[0]], 0, Waiting.STUCK, after_fork=True)
    hung = worded(timeline, Diagnosis(Outcome.INTERRUPTED, Cause.HANG, waits=[wait]))
    crashed = worded(timeline, Diagnosis(Outcome.FAILED, Cause.NATIVE_CRASH, message="libnccl.so.2 was not found"))
    forked = worded(timeline, Diagnosis(Outcome.FAILED, Cause.INIT_BEFORE_FORK))
    assert (ids(hung), ids(crashed)[0], ids(forked)) == ([for_a_lock], for_a_crash, ["device-in-worker"])
    assert not {"nccl-debug", "spawn-workers"} & set(ids(crashed))


def test_xm_save_is_not_said_to_wait():
    code = SPAWN.replace("work()", "if index == 0:\n        xm.save(state, path)")
    assert "call xm.rendezvous" in fix(advised(None, code, XLA, cause="hang"), "save-on-every-rank").text


def test_slurms_warning_comes_with_a_handler_that_survives_it():
    verdict = explained("slurmstepd: error: *** JOB 7 ON n1 CANCELLED AT 2026-01-01T00:00:00 DUE TO TIME LIMIT ***")
    assert "USR1" not in fix(verdict, "more-time").code
    code = fix(verdict, "save-at-warning").code
    assert "--signal=USR1" in code and ast.parse(code)
    warned = f"{code}\nsignal.raise_signal(signal.SIGUSR1)\nassert time_is_up.is_set()"
    subprocess.run([sys.executable, "-c", warned], check=True)
