"""Starts nbguard's probe in a new interpreter, then hands over to the sitecustomize that this one hides.

This folder is on PYTHONPATH only while a run lasts. The interpreter may be of any version and lack nbguard.
A fork server's worker runs this file with a `token` among its globals.
"""

import os
import sys


def _is_main_interpreter():
    # type: () -> bool
    """A thread in a subinterpreter would abort the process when that ends. Only the main one may set signals."""
    import _signal  # type: ignore[import-not-found]

    try:
        _signal.signal(_signal.SIGKILL, _signal.SIG_DFL)
    except ValueError:
        return False
    except OSError:
        pass  # nobody may set this one, so nothing has changed
    return True


def _start_probe(folder, token):
    # type: (str, str | None) -> None
    import importlib.util

    # Under another name, so that the program's own `import nbguard` finds its own copy.
    package = os.path.dirname(os.path.dirname(folder))
    spec = importlib.util.spec_from_file_location("_nbguard", os.path.join(package, "__init__.py"))
    if spec and spec.loader and spec.name not in sys.modules:
        sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[spec.name])
    permits, run = importlib.import_module("_nbguard.trace.permits"), token or os.environ.get("NBGUARD_PROBE")
    if "_nbguard.probes.probe" in sys.modules or (run and permits.take(run, permits.INTERPRETER)):
        importlib.import_module("_nbguard.probes.probe").start_in_new_interpreter(token)


def _hand_over():
    # type: () -> None
    this = sys.modules.pop("sitecustomize")
    try:
        __import__("sitecustomize")
    except ImportError as error:
        sys.modules["sitecustomize"] = this
        if getattr(error, "name", "sitecustomize") != "sitecustomize":
            raise


def _main(token):
    # type: (str | None) -> None
    folder = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != folder]
    try:
        if sys.version_info[:2] >= (3, 10) and _is_main_interpreter():
            _start_probe(folder, token)
    except Exception:  # the run is diagnosed without this process's details
        if os.environ.get("NBGUARD_DEBUG", "") not in ("", "0"):
            sys.stderr.write("nbguard fault, trying to load the probe:\n")
            __import__("traceback").print_exc()
    if token is None:
        _hand_over()


_main(globals().get("token"))
