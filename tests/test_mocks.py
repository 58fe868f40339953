"""A guarded program's mocks are its own: nbguard's threads, hooks and view never call them."""

import sys
import textwrap

from harness import Kernel, nbguard, script

# The spies pass each call on. The program climbs and forks until the probe has taken a census beside it.
PROGRAM = """
import contextlib, glob, multiprocessing.popen_fork, pkgutil, sys, time
from unittest import mock
NAMES = (
    'time.monotonic time.time time.sleep time.perf_counter time.process_time time.thread_time time.strftime os.getpid'
    ' os.getppid os.getcwd os.listdir os.access os.makedirs os.open os.read os.write os.close os.path.exists'
    ' os.path.isfile os.path.getsize os.path.join os.path.abspath json.dumps json.loads os.stat'
    ' builtins.open builtins.print'
).split()
real_open, real_sleep, callers = open, time.sleep, set()
def spy(name):
    real = pkgutil.resolve_name(name)
    def called(*args, **kwargs):
        frame = sys._getframe(1)
        if frame.f_globals.get('__name__', '').startswith(('nbguard', '_nbguard')):
            callers.add(f'{name} from {frame.f_code.co_filename}:{frame.f_lineno}')
        return real(*args, **kwargs)
    return mock.patch(name, called)
def censuses():
    with real_open(trace) as file:
        return file.read().count('"k":"census"')
def work():
    sys.exit(len(callers))
while not (traces := glob.glob('runs/*/trace.jsonl')):
    real_sleep(0.02)
trace, kept, worker = max(traces), [], multiprocessing.get_context('fork').Process(target=work)
before = censuses()
with contextlib.ExitStack() as spies:
    for each in list(map(spy, NAMES)):
        spies.enter_context(each)
    worker.start()
    worker.join()
    while censuses() < before + 2:
        kept.append(b'x' * (4 << 20))
        real_sleep(0.03)
print(sorted(callers), worker.exitcode)
"""


def test_no_mock_is_called_in_a_block(tmp_path):
    ran = script("import nbguard\nwith nbguard.guard(limit='1G'):\n" + textwrap.indent(PROGRAM, "    "), tmp_path)
    assert ran.stdout == "[] 0\n", ran.stderr


def test_no_mock_is_called_in_a_command(tmp_path):
    (tmp_path / "job.py").write_text(PROGRAM)
    ran = nbguard("run", "--limit", "1G", "--", sys.executable, "job.py", cwd=tmp_path)
    assert ran.stdout == "[] 0\n", ran.stderr


def test_no_mock_is_called_in_a_cell(kernel):
    result = kernel.run("%%guard --limit 1G\n" + PROGRAM)
    assert result.stdout == "[] 0\n", result.errors


def test_no_mock_is_called_after_the_alarm(tmp_path):
    with Kernel(tmp_path, cap_mb=600) as kernel:
        result = kernel.run("table = b'x' * (280 << 20)\n" + PROGRAM)
    assert result.stdout == "[] 0\n", result.errors


def test_a_guard_begins_and_ends_under_a_mock_of_the_clock(tmp_path):
    source = """
import nbguard
from unittest import mock
with mock.patch('time.monotonic') as monotonic, mock.patch('time.sleep') as sleep, mock.patch('time.time') as now:
    with nbguard.guard() as run:
        pass
print(run.report.outcome, monotonic.call_count, sleep.call_count, now.call_count)"""
    ran = script(source, tmp_path)
    assert ran.stdout == "completed 0 0 0\n", ran.stderr


def test_the_view_sends_nothing_through_a_mocked_event_loop(kernel):
    """ipykernel's own threads read the clock now and then, so this looks at what the view sends."""
    result = kernel.run("""%%guard --limit 400M
import sys, time
from unittest import mock
from nbguard.notebook.views import NotebookView
def frames_during_a_climb(kept=[]):
    with mock.patch.object(NotebookView, 'calm') as calm, mock.patch.object(NotebookView, 'danger') as danger:
        with mock.patch.object(sys.modules['nbguard.guard.watch'], 'forecast', return_value=None) as considered:
            while considered.call_count < 3:
                kept.append(b'x' * 100_000)
                time.sleep(0.02)
    return calm.call_count + danger.call_count
with mock.patch('time.monotonic', wraps=time.monotonic):
    held = frames_during_a_climb()
held, frames_during_a_climb() > 0""")
    assert result.value == "(0, True)", result.errors
