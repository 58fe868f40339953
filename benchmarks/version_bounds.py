"""Checks each version on which a fix depends against the library's published source.

    python benchmarks/version_bounds.py [--keep FOLDER] [LIBRARY ...]

A row holds if its pattern is in the file from one release on, and not in the release before. pip downloads both.
"""

import argparse
import re
import subprocess
import sys
import tarfile
import tempfile
import zipfile
from pathlib import Path
from typing import NamedTuple

# The first has small builds of torch, without CUDA.
PLATFORMS = ("manylinux2014_aarch64", "manylinux_2_28_aarch64", "manylinux2014_x86_64", "manylinux_2_28_x86_64")


class Bound(NamedTuple):
    library: str
    before: str
    since: str
    file: str
    pattern: str


ARGUMENTS, MODELS = "transformers/training_args.py", "transformers/modeling_utils.py"
BOUNDS = [
    Bound("datasets", "2.10.1", "2.11.0", "datasets/builder.py", r"writer_batch_size: Optional\[int\] = None"),
    Bound("jax", "0.4.8", "0.4.9", "jax/__init__.py", r"clear_caches"),
    Bound("jax", "0.4.30", "0.4.31", "jax/_src/lax/control_flow/loops.py", r"def map\([^)]*batch_size"),
    Bound("keras", "3.8.0", "3.9.0", "keras/api/__init__.py", r"RematScope"),
    Bound("pandas", "2.3.3", "3.0.0", "pandas/core/frame.py", r"observed: bool = True"),
    Bound("torch", "2.0.1", "2.1.0", "torch/serialization.py", r"mmap: Optional\[bool\]"),
    Bound("torch", "2.0.1", "2.1.0", "torch/nn/modules/module.py", r"assign: bool"),
    Bound("torch_xla", "2.3.0", "2.4.0", "torch_xla/torch_xla.py", r"def sync\("),
    Bound("torch_xla", "2.3.0", "2.4.0", "_XLAC.cpython-310-x86_64-linux-gnu.so", r"XLA_USE_BF16 will be deprecated"),
    Bound("torch_xla", "2.5.1", "2.6.0", "torch_xla/_internal/pjrt.py", r"raise ValueError\(\s*.Unsupported nprocs"),
    Bound("transformers", "4.37.2", "4.38.0", ARGUMENTS, r"dataloader_prefetch_factor"),
    Bound("transformers", "4.40.2", "4.41.0", ARGUMENTS, r"batch_eval_metrics"),
    Bound("transformers", "4.42.4", "4.43.0", MODELS, r"def check_support_param_buffer_assignment"),
    Bound("transformers", "4.45.2", "4.46.0", "transformers/trainer.py", r"model_accepts_loss_kwargs"),
    Bound("transformers", "4.50.3", "4.51.0", MODELS, r'_ = kwargs.pop\("low_cpu_mem_usage"'),
    Bound("transformers", "4.55.4", "4.56.0", MODELS, r'kwargs.pop\("dtype", None\)\s+torch_dtype'),
    Bound("transformers", "4.57.6", "5.0.0", "transformers/core_model_loading.py", r"def convert_and_load_state_dict"),
    Bound("xgboost", "1.6.2", "1.7.0.post0", "xgboost/core.py", r"class QuantileDMatrix"),
    Bound("xgboost", "1.7.6", "2.0.0", "xgboost/lib/libxgboost.so", r"max_cached_hist_node"),
]


def release(library, version, folder):
    """Its wheel, or its source archive where it has none."""
    target = folder / f"{library}-{version}"
    pip = [sys.executable, "-m", "pip", "download", "-q", "--no-deps", "-d", target, f"{library}=={version}"]
    for python in ("3.10", "3.11") if not any(target.glob("*")) else ():
        tags = ["--python-version", python, *(f"--platform={each}" for each in PLATFORMS)]
        if subprocess.run([*pip, *tags], capture_output=True).returncode == 0:
            break
    if (archive := next(target.glob("*"), None)) is None:
        sys.exit(f"pip could not download {library} {version}")
    return archive


def text_of(archive, file):
    """Empty if the release has no such file."""
    if archive.suffix == ".whl":
        with zipfile.ZipFile(archive) as wheel:
            return wheel.read(file).decode("latin-1") if file in wheel.namelist() else ""
    with tarfile.open(archive) as source:
        found = [each for each in source if each.name.partition("/")[2] == file]
        return source.extractfile(found[0]).read().decode("latin-1") if found else ""


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("libraries", nargs="*")
    parser.add_argument("--keep", type=Path, help="where to keep the downloads")
    options, wrong = parser.parse_args(), 0
    with tempfile.TemporaryDirectory() as scratch:
        for bound in BOUNDS:
            if bound.library in (options.libraries or [bound.library]):
                archives = (release(bound.library, each, options.keep or Path(scratch)) for each in bound[1:3])
                found = [bool(re.search(bound.pattern, text_of(each, bound.file))) for each in archives]
                wrong += found != [False, True]
                verdict = "holds" if found == [False, True] else f"WRONG: found before {found[0]}, since {found[1]}"
                print(bound.library, bound.since, bound.pattern, verdict, flush=True)
    return 1 if wrong else 0


if __name__ == "__main__":
    sys.exit(main())
