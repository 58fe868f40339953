"""One long guarded cell with workers that come and go, then many short ones. Nothing may grow.

python benchmarks/soak.py [--minutes 30] [--cells 500]
"""

import argparse
import json
import sys
import tempfile
import time
from pathlib import Path

import psutil

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
import harness

MIB = 1 << 20
JOB = """%%guard
import multiprocessing, time
def work():
    for size in range(30):
        block = b"x" * ((1 + size % 8) << 20)
        time.sleep(0.5)
deadline = time.monotonic() + {seconds}
while time.monotonic() < deadline:
    workers = [multiprocessing.get_context("fork").Process(target=work) for _ in range(8)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
"""


def anon_mib(process):
    memory = process.memory_info()
    return round((memory.rss - memory.shared) / MIB, 1)


def long_cell(kernel, minutes):
    began, due = time.monotonic(), [0.1, 0.5, 0.95]

    def watch(seen):
        if due and time.monotonic() - began > due[0] * minutes * 60:
            [recorder], [trace] = harness.recorders(kernel.runs), kernel.runs.glob("*/trace.jsonl")
            print(
                f"{due.pop(0) * minutes:4.1f} min: recorder {anon_mib(recorder)} MiB, {recorder.num_fds()} files,"
                f" kernel {anon_mib(psutil.Process(kernel.pid))} MiB, trace {trace.stat().st_size / 1e6:.1f} MB,"
                f" {len(seen.frames)} frames",
                flush=True,
            )

    harness.TIMEOUT_S += minutes * 60
    result = kernel.run(JOB.format(seconds=minutes * 60), until=watch)
    output_kb = len(json.dumps(result.displays)) / 1000
    print(f"ended {result.ended}, {kernel.report()['outcome']}, output {output_kb:.0f} KB, stderr {result.stderr!r}")


def many_cells(kernel, count):
    process = psutil.Process(kernel.pid)
    for number in range(1, count + 1):
        result = kernel.run("%%guard\npass")
        assert (result.ended, result.stderr) == ("ok", ""), result
        if number in (10, count):
            print(
                f"after {number} cells: {process.num_fds()} descriptors, {process.num_threads()} threads,"
                f" {len(process.children())} children, {anon_mib(process)} MiB,"
                f" {len(list(kernel.runs.glob('2*')))} runs kept",
                flush=True,
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=30)
    parser.add_argument("--cells", type=int, default=500)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, harness.Kernel(folder) as started:
        if options.minutes:
            long_cell(started, options.minutes)
        many_cells(started, options.cells)
