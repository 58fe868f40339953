"""How often `--rescue` stops a run before Linux does, under a real 500 MiB cap, and whether it stops healthy runs.

python benchmarks/rescue.py [--trials 20] [--busy 8]
"""

import argparse
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
from harness import Kernel

SETUP = """
import multiprocessing, time
def paced(rate, total=10**12):
    kept, began = [b"x" * ((300 if rate == 50 else 0) << 20)], time.monotonic()  # spares the slow rate a long run-up
    while len(kept) < total:
        kept.append(b"x" * (1 << 20))
        if rate:
            time.sleep(max(0, began + len(kept) / rate - time.monotonic()))
def one_call(mebibytes):
    return len(b"x" * (mebibytes << 20))
def in_workers(count, function, *args):
    workers = [multiprocessing.get_context("fork").Process(target=function, args=args) for _ in range(count)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
"""
CELLS = {
    "kernel, 50 MB/s": "paced(50)",
    "kernel, 500 MB/s": "paced(500)",
    "kernel, flat out": "paced(0)",
    "kernel, one C call": "one_call(2000)",
    "workers, 50 MB/s": "in_workers(1, paced, 50)",
    "workers, 500 MB/s": "in_workers(2, paced, 250)",
    "workers, flat out": "in_workers(2, paced, 0)",
    "workers, one C call": "in_workers(2, one_call, 2000)",
    "healthy: kernel, flat out to 80%": "paced(0, 330)",
    "healthy: kernel, one C call to 80%": "one_call(330)",
    "healthy: workers, flat out to 80%": "in_workers(2, paced, 0, 160)",
}


def score(name, trials):
    right = done = 0
    while done < trials:
        with tempfile.TemporaryDirectory() as folder, Kernel(folder, cap_mb=500) as kernel:
            kernel.run(SETUP)
            ended = "ok"
            while done < trials and ended != "kernel-died":
                result = kernel.run(f"%%guard --rescue\n{CELLS[name]}")
                ended, done = result.ended, done + 1
                newest = max(kernel.runs.glob("*/trace.jsonl"), key=lambda trace: trace.stat().st_mtime)
                killed = '"k":"oom"' in newest.read_text()
                right += not killed and ended == ("ok" if name.startswith("healthy") else "Rescued")
    return f"{name:36} {right} of {trials} {'left alone' if name.startswith('healthy') else 'rescued'}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=20)
    parser.add_argument("--at-once", type=int, default=1, help="run this many rows side by side")
    parser.add_argument("--busy", type=int, default=0, help="run this many busy loops beside them")
    options = parser.parse_args()
    with ThreadPoolExecutor(options.at_once) as pool, ExitStack() as loops:
        for _ in range(options.busy):
            loops.callback(loops.enter_context(subprocess.Popen(["sh", "-c", "while :; do :; done"])).kill)
        for line in pool.map(lambda name: score(name, options.trials), CELLS):
            print(line, flush=True)
