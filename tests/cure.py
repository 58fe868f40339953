"""Proves a case's fix: it dies under its cap, the fix is followed, and the rerun must give the right result.

    python tests/cure.py [--record] [--show] NAME|FILE.txt ...

The case's `check` is an expression that is true once the notebook has done all of its work. Its `same` is an
expression for some numbers, which must equal those of the unedited notebook under a larger cap, up to rounding.
--record also saves the trace of the death, as recorded.py does, and --show prints its report.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
from harness import Kernel, nbguard
from recorded import Case, followed, save

from nbguard.trace import folders

ROOMY = 5  # times the cap
_SAVE = "import numpy; numpy.save('same.npy', numpy.asarray({}, float))"


def run_all(kernel, cells):
    for cell in cells:
        result = kernel.run(cell)
        assert result.ended == "ok", (cell, *result.errors)


def unedited_result(folder, case):
    folder.mkdir()
    with Kernel(folder, cap_mb=ROOMY * case.cap_mb, load=False) as kernel:
        run_all(kernel, [*case.cells, _SAVE.format(case.same)])
    return np.load(folder / "same.npy")


def rerun(folder, case, advice):
    """The report of the notebook's guarded cell, run again with this advice."""
    cells = followed(case.cells, advice, case.guarded, case.follow)
    guarded = case.guarded + len(cells) - len(case.cells)
    cells[guarded] = "%%guard\n" + cells[guarded]
    with Kernel(folder, cap_mb=case.cap_mb) as kernel:
        run_all(kernel, [*cells, f"assert {case.result_check or True}", *[_SAVE.format(case.same)] * bool(case.same)])
        report = kernel.report()
    if case.same:
        wanted = unedited_result(folder / "unedited", case)
        assert np.any(wanted), "zeros would prove nothing"
        np.testing.assert_allclose(np.load(folder / "same.npy"), wanted, rtol=1e-4, atol=1e-6, equal_nan=False)
    return report


def prove(folder, case, on_death=lambda folder: None):
    """The reports of the death and of the rerun, each in a folder of its own."""
    for name in ("death", "rerun"):
        Path(folder, name).mkdir()
    death = case.run(Path(folder, "death"))
    on_death(Path(folder, "death"))
    case.check(death)
    return death, rerun(Path(folder, "rerun"), case, case.advice(death)) if case.is_proven else None


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="+")
    parser.add_argument("--record", action="store_true")
    parser.add_argument("--show", action="store_true")
    options = parser.parse_args()
    for name in options.names:

        def on_death(folder, name=name):
            if options.record:
                save(name, next(Path(folder, "runs").glob(f"*/{folders.TRACE}")))
            if options.show:
                print(nbguard("report", cwd=folder).stdout)

        with tempfile.TemporaryDirectory() as scratch:
            case = Case(Path(name).stem, Path(name).parent) if name.endswith(".txt") else Case(name)
            death, again = prove(scratch, case, on_death)
        cured = f"cured, peak {again['peak_bytes'] >> 20} MiB" if again else "not proven"
        print(name, case.advice(death)["id"], cured, flush=True)


if __name__ == "__main__":
    main()
