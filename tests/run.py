"""Runs the tests with only Python installed: `python3 tests/run.py [--quick] [pytest options]`.

--quick leaves out whatever starts a kernel or a job.
It makes .venv on first use. NBGUARD_VENV names a ready environment to use instead.
"""

import os
import subprocess
import sys
import venv
from pathlib import Path

if __name__ == "__main__":
    root = Path(__file__).resolve().parent.parent
    ready = os.environ.get("NBGUARD_VENV")
    python = Path(ready or root / ".venv", "bin", "python")
    if not ready:
        if not python.exists():
            venv.create(root / ".venv", with_pip=True)
        subprocess.run([python, "-m", "pip", "install", "-q", "-e", f"{root}[test]"], check=True)
    options = [word for word in sys.argv[1:] if word != "--quick"]
    if "--quick" in sys.argv:
        os.environ["NBGUARD_QUICK"] = "1"
        options = ["-q", "-rfE", "-m", "not (training or browser or packaging)", *options]
    sys.exit(subprocess.run([python, "-m", "pytest", *options], cwd=root).returncode)
