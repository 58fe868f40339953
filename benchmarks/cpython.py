"""Runs CPython's own tests with and without a guard, and lists every test whose result differs.

python benchmarks/cpython.py [MODULE ...] [--rescue]

Each module runs in a process of its own, inside `with nbguard.guard():` or not, so its children are probed too.
It needs an interpreter with the `test` package, as pyenv builds it. A test that differs is run once more, both ways.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import unittest
from contextlib import nullcontext
from importlib.util import find_spec
from pathlib import Path

MODULES = """signal threading thread threadsignals threading_local subprocess os posix fork1 wait3 wait4 fcntl pty
select selectors resource mmap faulthandler sys sys_settrace sys_setprofile monitoring trace bdb frame scope gc weakref
atexit exceptions generators interpreters _xxsubinterpreters _interpreters multiprocessing_fork.test_processes
multiprocessing_forkserver.test_misc multiprocessing_spawn.test_misc concurrent_futures.test_process_pool"""
TIMEOUT_S = 600


def cases(suite):
    for test in suite:
        yield from cases(test) if isinstance(test, unittest.TestSuite) else [test]


def run_here(module, way, results, only):
    from test import support

    import nbguard

    support.use_resources, support.verbose = [], 0  # no network, and none of the slowest tests

    class Result(unittest.TestResult):
        def startTest(self, test):
            super().startTest(test)
            self.before = len(self.failures), len(self.errors), len(self.skipped)
            self.note(test, "crashed")

        def stopTest(self, test):
            super().stopTest(test)
            problems = self.failures[self.before[0] :] + self.errors[self.before[1] :]
            skipped = len(self.skipped) > self.before[2]
            self.note(test, "failed" if problems else "skipped" if skipped else "passed", problems)

        def note(self, test, outcome, problems=()):
            if os.getpid() == pid:
                with open(results, "a") as file:
                    print(json.dumps([test.id(), outcome, problems[0][1][-1500:] if problems else ""]), file=file)

    pid, found = os.getpid(), cases(unittest.defaultTestLoader.loadTestsFromName(f"test.test_{module}"))
    suite = unittest.TestSuite(test for test in found if not only or test.id() in only)
    with nullcontext() if way == "plain" else nbguard.guard(rescue=way == "rescue"):
        suite.run(Result())


def run(module, way, only=()):
    with tempfile.TemporaryDirectory() as folder:
        results = Path(folder, "results")
        results.touch()
        Path(folder, "work").mkdir()
        command = [sys.executable, os.path.abspath(__file__), "--here", way, str(results), module, *only]
        quiet = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
        environment = {**os.environ, "NBGUARD_DIR": f"{folder}/runs"}
        subprocess.run(["timeout", "-sKILL", str(TIMEOUT_S), *command], cwd=f"{folder}/work", env=environment, **quiet)
        return {name: (outcome, why) for name, outcome, why in map(json.loads, results.read_text().splitlines())}


def compare(module, way):
    plain, guarded = run(module, "plain"), run(module, way)

    def differing():
        return [name for name in plain if plain[name][0] != guarded.get(name, ("not run",))[0]]

    if names := differing():
        plain |= run(module, "plain", names)
        guarded |= run(module, way, names)
    passed = [sum(outcome == "passed" for outcome, _ in results.values()) for results in (plain, guarded)]
    print(f"{module:40} {passed[0]:5} pass unguarded, {passed[1]:5} guarded", flush=True)
    for name in differing():
        outcome, why = guarded.get(name, ("not run", ""))
        print(f"  {name}: {plain[name][0]} unguarded, {outcome} guarded", *why.splitlines()[-1:], sep="\n      ")
    return passed


if __name__ == "__main__":
    if sys.argv[1:2] == ["--here"]:
        run_here(sys.argv[4], sys.argv[2], sys.argv[3], sys.argv[5:])
        sys.exit()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("modules", nargs="*", default=MODULES.split())
    parser.add_argument("--rescue", action="store_true")
    options = parser.parse_args()
    present = [module for module in options.modules if find_spec(f"test.test_{module.partition('.')[0]}")]
    totals = [compare(module, "rescue" if options.rescue else "guard") for module in present]
    print("{} pass unguarded, {} guarded".format(*map(sum, zip(*totals, strict=True))))
