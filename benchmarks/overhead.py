"""What a guard costs the notebook: loading, starting and ending, and training speed in alternating pairs.

python benchmarks/overhead.py [--pairs 8] [--only latency|trainer|loader]
"""

import argparse
import statistics
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
from harness import Kernel

JOBS = {
    "trainer": """
import time, torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments
torch.set_num_threads(1)
model = GPT2LMHeadModel(GPT2Config(n_layer=2, n_head=2, n_embd=64, vocab_size=2000))
rows = [{"input_ids": ids, "labels": ids} for ids in torch.randint(2000, (512, 32))]
arguments = TrainingArguments("out", max_steps=300, report_to=[], use_cpu=True, disable_tqdm=True, save_strategy="no")
job = Trainer(model, arguments, train_dataset=rows).train
""",
    "loader": """
import time, torch
torch.set_num_threads(1)
class Images(torch.utils.data.Dataset):
    def __len__(self):
        return 4000
    def __getitem__(self, index):
        return torch.ones(3, 512, 512)[:, ::2, ::2] * len([str(n) for n in range(1000)])
def job():
    for batch in torch.utils.data.DataLoader(Images(), batch_size=16, num_workers=2):
        batch.sum()
""",
}
TIMED = "began = time.perf_counter()\njob()\ntime.perf_counter() - began"


def milliseconds(kernel, cell, repeats=1):
    times = []
    for _ in range(repeats):
        began = time.perf_counter()
        assert kernel.run(cell).ended == "ok"
        times.append(1000 * (time.perf_counter() - began))
    return statistics.median(times)


def latency(folder):
    rows = []
    for _ in range(5):
        with Kernel(folder, load=False) as kernel:
            plain = milliseconds(kernel, "pass", 20)
            cells = [
                ("%load_ext nbguard", 1),
                ("%%guard\npass", 1),
                ("%%guard\npass", 5),
                ("%guard on", 1),
                ("pass", 50),
            ]
            rows.append([milliseconds(kernel, *cell) - plain for cell in cells])
    names = ["%load_ext", "first guard", "later guards", "%guard on", "a cell under %guard on"]
    for name, column in zip(names, zip(*rows, strict=True), strict=True):
        print(f"{name:24} {statistics.median(column):6.1f} ms more than a plain cell", flush=True)


def speed(folder, name, pairs):
    with Kernel(folder, env={"USE_TORCH_XLA": "0"}) as kernel:
        kernel.run(JOBS[name] + "job();")
        ratios = []
        for pair in range(pairs):
            magics = ["", "%%guard\n"][:: 1 if pair % 2 else -1]
            seconds = {magic: float(kernel.run(magic + TIMED).value) for magic in magics}
            ratios.append(seconds[""] / seconds["%%guard\n"])
    spread = f"{min(ratios):.3f} to {max(ratios):.3f}, {pairs} pairs of {seconds['']:.0f} s"
    print(f"{name:24} median {statistics.median(ratios):.3f} of unguarded speed ({spread})", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=int, default=8)
    parser.add_argument("--only", choices=["latency", *JOBS])
    options = parser.parse_args()
    for part in [options.only] if options.only else ["latency", *JOBS]:
        with tempfile.TemporaryDirectory() as scratch:
            latency(scratch) if part == "latency" else speed(scratch, part, options.pairs)
