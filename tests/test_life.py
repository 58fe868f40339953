"""A run has one way in and one way out, whichever step fails or is interrupted."""

import inspect
import subprocess
import sys

import pytest

import nbguard
from nbguard.errors import Faults, contained
from nbguard.guard import life
from nbguard.guard.life import Run, State
from nbguard.options import Options

STEPS = ["attach", "begin", "end", "detach", "report"]


class Scripted(Run):
    def __init__(self, failing=None, error=OSError):
        super().__init__(Options(), Faults())
        self.steps, self._failing, self._error = [], failing, error

    def step(self, name):
        self.steps.append(name)
        if name == self._failing:
            raise self._error

    def _attach(self):
        self._kept.callback(self.step, "release")
        self._attached.callback(self.step, "detach")
        self.step("attach")
        self.recording.following = True

    def _on_begin(self):
        self.step("begin")

    def _on_end(self):
        self.step("end")

    def _last_records(self):
        self.recording.following = False  # there is no recorder to stop
        return {}, None

    def _report(self):
        self.step("report")

    def live(self):
        if self.open() and self.begin():
            assert (life.current(), self.state) == (self, State.RUNNING)
        self.close()


def test_the_steps_come_in_order_and_once():
    run = Scripted()
    run.live()
    run.close()
    assert run.steps == [*STEPS, "release"]
    assert not run.begin()


@pytest.mark.parametrize("step", STEPS)
def test_a_fault_warns_once_and_everything_is_taken_back(step, capsys, monkeypatch):
    monkeypatch.delenv("NBGUARD_DEBUG", raising=False)
    run = Scripted(step)
    run.live()
    assert (life.current(), run.state, run.steps.count("detach"), run.steps[-1]) == (None, State.CLOSED, 1, "release")
    [warning] = capsys.readouterr().err.splitlines()
    assert "NbguardWarning" in warning


@pytest.mark.parametrize("step", STEPS)
def test_an_interrupt_gets_through_and_everything_is_taken_back(step):
    run = Scripted(step, KeyboardInterrupt)
    with pytest.raises(KeyboardInterrupt):
        run.live()
    assert (life.current(), run.state, run.steps.count("detach"), run.steps[-1]) == (None, State.CLOSED, 1, "release")


@pytest.mark.parametrize(("value", "shown"), [("1", True), ("0", False), ("", False)])
def test_debugging_shows_a_faults_traceback(value, shown, capsys, monkeypatch):
    monkeypatch.setenv("NBGUARD_DEBUG", value)
    with contained("count"):
        {}["missing"]
    assert ("KeyError: 'missing'" in capsys.readouterr().err) == shown


@pytest.mark.parametrize("handler", ["number, frame", "*arguments"])
def test_a_signal_handlers_exception_is_no_fault(handler):
    code = f"""
import signal
from nbguard.errors import contained
def ring({handler}):
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    raise TimeoutError
signal.signal(signal.SIGALRM, ring)
with contained('wait'):
    signal.raise_signal(signal.SIGALRM)"""
    assert "TimeoutError" in subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr


def test_guard_is_the_function_although_a_subpackage_has_its_name():
    assert list(inspect.signature(nbguard.guard).parameters)[:2] == ["limit", "name"]
