"""Predicted against measured peaks: each workload dies under a cap, and every fix with a prediction is rerun.

    python benchmarks/predictions.py [WORKLOAD ...]

Needs root for the caps, and torch, torch_xla, transformers and DeepSpeed for the workloads that use them.
"""

import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
from fix_workloads import WORKLOADS, die_then_fix


def worth_running(advice):
    return advice["predicted_peak_bytes"] is not None and not advice["place"].startswith("Adapt")


def main(names):
    errors, false_fits = [], 0
    print("| Workload | Pattern | Cap | Fix | Predicted | Measured | Error |\n|---|---|---|---|---|---|---|")
    for name in names:
        workload = WORKLOADS[name]
        with tempfile.TemporaryDirectory(dir=".") as folder:
            death, reruns = die_then_fix(Path(folder).resolve(), workload, also=worth_running)
        for advice, rerun in reruns:
            predicted, completed = advice["predicted_peak_bytes"], rerun["outcome"] == "completed"
            false_fits += bool(predicted and predicted <= death["limit_bytes"] and not completed)
            cells = [name, death["pattern"] or death["cause"], workload.cap_mb, advice["id"]]
            cells += [predicted >> 20 if predicted else "none", rerun["peak_bytes"] >> 20 if completed else "died", ""]
            if predicted and completed:
                errors.append(predicted / rerun["peak_bytes"] - 1)
                cells[-1] = f"{errors[-1]:+.0%}"
            print("| " + " | ".join(map(str, cells)) + " |", flush=True)
    close = sum(abs(error) <= 0.15 for error in errors)
    print(f"\nSizes in MiB. Within 15%: {close} of {len(errors)}. Predicted to fit, but died: {false_fits}.")
    return 1 if false_fits else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:] or WORKLOADS))
