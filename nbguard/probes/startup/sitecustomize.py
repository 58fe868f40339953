"""Starts nbguard's probe in a new interpreter, then hands over to the sitecustomize that this one hides.

This folder is on PYTHONPATH only while a run lasts. The interpreter may be of any version and lack nbguard.
"""

import os
import sys


def _start_probe(folder):
    # type: (str) -> None
    import importlib.util

    # Under another name, so that the program's own `import nbguard` finds its own copy.
    package = os.path.dirname(os.path.dirname(folder))
    spec = importlib.util.spec_from_file_location("_nbguard", os.path.join(package, "__init__.py"))
    if spec and spec.loader:
        sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[spec.name])
        importlib.import_module("_nbguard.probes.probe").start_in_new_interpreter()


def _main():
    # type: () -> None
    folder = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != folder]
    try:
        if sys.version_info[:2] >= (3, 10) and "_nbguard" not in sys.modules:
            _start_probe(folder)
    except Exception:
        pass  # the run is diagnosed without this process's details
    this = sys.modules.pop("sitecustomize")
    try:
        __import__("sitecustomize")
    except ImportError as error:
        sys.modules["sitecustomize"] = this
        if getattr(error, "name", "sitecustomize") != "sitecustomize":
            raise


_main()
