"""The guarded program cannot notice its guard: children, signals, descriptors, tracing, its own methods."""

import sys
import textwrap

import pytest
from harness import Kernel, nbguard, need, script

# Keeps the probe looking, and tracing where it can, while the body runs.
GROWING = "kept = []\nfor _ in range({passes}):\n    kept.append(b'x' * (1 << 20))\n{body}"
PROGRAMS = {
    "wait for every child": """
import os
if os.fork() == 0:
    os._exit(0)
os.wait()
try:
    os.waitpid(-1, os.WNOHANG)
except ChildProcessError:
    print('none left')""",
    "blocked signal": """
import os, signal
signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
for _ in range(50):
    os.kill(os.getpid(), signal.SIGTERM)
    print(signal.sigtimedwait({signal.SIGTERM}, 30).si_signo)""",
    "threads": "import threading\nprint(threading.enumerate() == [threading.main_thread()])",
    # With the GIL held: a call that releases it can overlap a brief descriptor, which docs/harm.md admits.
    "lowest descriptor": """
import ctypes
libc = ctypes.PyDLL(None)
print({libc.close(n := libc.open(b'.', 0)) or n for _ in range(100_000)})""",
    "files opened by another thread": """
import _thread, sys, time
own, opened, kept = _thread.get_ident(), [], []
def note(event, arguments):
    if event in ('open', 'os.listdir', 'os.scandir') and _thread.get_ident() != own:
        opened.append(arguments[0])
sys.addaudithook(note)
for _ in range(60):
    kept.append(b'x' * (3 << 20))
    time.sleep(0.01)
print(opened)""",
    "closed descriptors": """
import os, time
began, kept = time.monotonic(), []
while time.monotonic() < began + 1.5:  # longer than the probe's slowest round
    os.closerange(3, 1024)
    file = os.open('mine', os.O_RDWR | os.O_CREAT | os.O_TRUNC)
    for number in range(960, 968):
        os.dup2(file, number)
    kept.append(b'x' * 50_000)
    os.write(file, b'mine')
    assert {os.pread(number, 99, 0) for number in (file, *range(960, 968))} == {b'mine'}
if os.fork() == 0:
    os._exit(os.write(960, b'child') - 5)
print(os.wait()[1])""",
    "tracing": GROWING.format(passes=60, body="    import sys, time; time.sleep(0.01); print(sys.gettrace())"),
    "exceptions from a handler": """
import os, signal, threading
class Rang(Exception): pass
def ring(number, frame):
    raise Rang
signal.signal(signal.SIGALRM, ring)
lock, kept = threading.Lock(), []
def spin():
    while True:
        with lock:
            os.kill(os.getpid(), 0)
for attempt in range(600):
    kept.append(b'x' * 100_000)
    try:
        signal.setitimer(signal.ITIMER_REAL, 0.001)
        spin()
    except Rang:
        assert not lock.locked()
print('all arrived')""",
    "closures": """
import threading, time
def count():
    total, kept = 0, []
    def add():
        nonlocal total
        for _ in range(300_000):
            total += 1
    thread = threading.Thread(target=add)
    thread.start()
    while thread.is_alive() or len(kept) < 40:
        kept.append(b'x' * (1 << 20))
        time.sleep(0.005)
    return total
print(count())""",
    "the default excepthook": "import sys\nprint(sys.excepthook is sys.__excepthook__)",
    "faulthandler": "import faulthandler\nprint(faulthandler.is_enabled())",
    "fork without a warning": "import os\nos.waitpid(os.fork() or os._exit(0), 0)",
    "subinterpreter": """
import time
try:
    import _interpreters as interpreters
except ImportError:
    import _xxsubinterpreters as interpreters
for _ in range(3):
    other = interpreters.create()
    interpreters.run_string(other, 'for _ in range(2_000_000): pass')
    interpreters.destroy(other)
print('alive')""",
    "a warning from a wrapped method": """
import multiprocessing, warnings
class Worker(multiprocessing.get_context('fork').Process):
    @staticmethod
    def _Popen(worker):
        warnings.warn('told to the caller of start', stacklevel=3)
        return multiprocessing.get_context('fork').Process._Popen(worker)
    def run(self):
        with warnings.catch_warnings(record=True) as seen:
            warnings.warn('told to the caller of run', stacklevel=2)
        print(seen[0].filename, seen[0].lineno)
with warnings.catch_warnings(record=True) as seen:
    (worker := Worker()).start()
worker.join()
print(seen[0].filename == __file__)""",
    "a warning from a hooked import": """
import os, sys, warnings
os.makedirs('library/deepspeed/runtime', exist_ok=True)
for file in ('__init__', 'runtime/__init__', 'runtime/engine'):
    with open(f'library/deepspeed/{file}.py', 'w') as module:
        module.write('import warnings; warnings.warn(__name__, stacklevel=2)')
sys.path.insert(0, 'library')
with warnings.catch_warnings(record=True) as seen:
    import deepspeed.runtime.engine
print([warning.filename == __file__ for warning in seen])""",
    "a temporary folder of its own": """
import os, tempfile
os.environ['TMPDIR'] = os.getcwd()
print(tempfile.gettempdir() == os.getcwd())""",
    "a fork from a thread": """
import multiprocessing, os, threading, warnings
def fork():
    global child
    if child := os.fork():
        worker.start()
worker = multiprocessing.get_context('fork').Process(target=print, args=['worked'])
warnings.simplefilter('ignore', DeprecationWarning)
(thread := threading.Thread(target=fork)).start()
thread.join()
worker.join()
print(os.waitpid(child, 0)[1], worker.exitcode)""",
    "a callable target": """
import multiprocessing
class Work:
    def __call__(self): pass
    def __getattr__(self, name):
        print('asked for', name)
        raise AttributeError(name)
worker = multiprocessing.get_context('fork').Process(target=Work())
worker.start()
worker.join()""",
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_program_does_the_same_as_a_command_and_in_a_block(tmp_path, name):
    plain = script(PROGRAMS[name], tmp_path)
    assert plain.returncode == 0, plain.stderr
    command = nbguard("run", "--", sys.executable, "job.py", cwd=tmp_path)
    block = script("import nbguard\nwith nbguard.guard():\n" + textwrap.indent(PROGRAMS[name], "    "), tmp_path)
    for guarded in (command, block):
        assert (guarded.returncode, guarded.stdout) == (0, plain.stdout), guarded.stderr
        assert [line for line in guarded.stderr.splitlines() if not line.startswith("nbguard: ")] == []


def test_a_block_leaves_nothing_behind(tmp_path):
    ran = script(
        """
import faulthandler, os, resource, signal, sys, threading, warnings, nbguard, psutil
calls = []
signal.signal(signal.SIGCHLD, lambda *_: calls.append(1))
def state():
    return (
        os.listdir('/proc/self/fd'), psutil.Process().children(), dict(os.environ), faulthandler.is_enabled(),
        [signal.getsignal(number) for number in signal.valid_signals()], signal.pthread_sigmask(signal.SIG_BLOCK, ()),
        resource.getrlimit(resource.RLIMIT_DATA), list(warnings.filters), threading.Thread.start, list(calls),
    )
guard = nbguard.guard(rescue=True, on_danger=print)
before = state()
with guard:
    pass
assert state() == before, (before, state())""",
        tmp_path,
    )
    assert ran.returncode == 0, ran.stderr


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    with Kernel(tmp_path_factory.mktemp("harm")) as started:
        yield started


@pytest.mark.parametrize("name", ["wait for every child", "tracing", "exceptions from a handler", "closures"])
def test_a_cell_does_the_same(kernel, name):
    plain, guarded = kernel.run(PROGRAMS[name]), kernel.run("%%guard\n" + PROGRAMS[name])
    assert (guarded.ended, guarded.stdout) == ("ok", plain.stdout), guarded.errors


@pytest.mark.parametrize("magic", ["%load_ext nbguard", "%%guard"])
def test_a_magic_leaves_the_temporary_folder_undecided(tmp_path, magic):
    """ipykernel itself asks for the folder with every cell, so this is a plain IPython shell."""
    source = f"""
import tempfile
from IPython.core.interactiveshell import InteractiveShell
shell = InteractiveShell.instance()
if {magic!r} == '%%guard':
    shell.run_cell('%load_ext nbguard')
tempfile.tempdir = None
shell.run_cell({magic!r} + '\\nimport os; os.environ["TMPDIR"] = os.getcwd()').raise_error()
print(tempfile.gettempdir())"""
    assert script(source, tmp_path).stdout == f"{tmp_path}\n"


def test_none_of_the_users_methods_is_called(kernel):
    kernel.run("""
import numpy, sys
from nbguard.probes.exceptions import error_fields
calls = []
def spy(name):
    return lambda *args, **kwargs: calls.append(name) or 1
class Meta(type):
    __eq__, __hash__ = spy('metaclass =='), spy('metaclass hash')
class Rows(list, metaclass=Meta):
    __len__, __iter__, __sizeof__, __getattr__, __bool__ = map(spy, ['len', 'iter', 'sizeof', 'getattr', 'bool'])
class Array(numpy.ndarray):
    base = nbytes = size = property(spy('property'))
    __len__ = __getitem__ = spy('array')
class Failure(Exception):
    __str__ = spy('str')
rows, array = Rows([b'x' * (4 << 20)]), Array(1 << 20)
array.fill(1)
class Lazy(type(sys)):
    def __getattribute__(self, name):
        calls.append('lazy module')
        raise AttributeError(name)
def fail(_):
    raise Failure('too many rows')
del calls[:]""")
    cell = """%%guard --rescue
sys.modules['deepspeed'] = Lazy('deepspeed')
kept = rows, array
try:
    fail(0)
except Failure as error:
    message = error_fields(error)['message']
del sys.modules['deepspeed']"""
    assert kernel.run(cell).ended == "ok"
    assert all(name in kernel.run("%guard top").text for name in ("rows", "array"))
    assert kernel.run("calls, message").value == "([], 'too many rows')"


@pytest.mark.training
def test_a_datasets_length_and_a_tensors_override_are_left_alone(kernel):
    need("torch")
    kernel.run("""
import torch
calls = []
class Lines(torch.utils.data.IterableDataset):
    def __init__(self): self.table = b'x' * (4 << 20)
    def __iter__(self): return iter(range(3))
    def __len__(self): return calls.append('len') or 3
class Logged(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function, *args, **kwargs): return calls.append(function)
loader, subset = torch.utils.data.DataLoader(Lines()), torch.utils.data.Subset(Lines(), [0])
logged = torch.ones(1 << 20).as_subclass(Logged)""")
    assert kernel.run("%%guard\nfor _ in loader: pass\ncalls").value == "[]"


NATIVE_HANDLER = """
import ctypes, os, signal, nbguard
libc, seen = ctypes.CDLL(None), []
handler = ctypes.CFUNCTYPE(None, ctypes.c_int)(seen.append)
{before}
with nbguard.guard():
    {during}
    signal.raise_signal(signal.SIGSEGV)
signal.raise_signal(signal.SIGSEGV)
with nbguard.guard():
    pass
signal.raise_signal(signal.SIGSEGV)
print(len(seen))"""


@pytest.mark.parametrize("when", ["before", "during"])
@pytest.mark.parametrize("install", ["libc.signal(11, handler)", "signal.signal(11, lambda *_: seen.append(1))"])
def test_a_handler_for_segfaults_stays_in_place(tmp_path, when, install):
    ran = script(NATIVE_HANDLER.format(**{"before": "", "during": "", when: install}), tmp_path)
    assert (ran.returncode, ran.stdout) == (0, "3\n"), ran.stderr


def test_colabs_shell_gets_its_own_arguments(kernel):
    kernel.run("""
shell = get_ipython()
def system(cmd, also_return_output=False):
    shell.user_ns['_exit_code'] = 0
    return shell.var_expand(cmd, depth=1) if also_return_output else None
original, shell.system = shell.system, system
def ask(word):
    return shell.system('echo {word}', also_return_output=True), shell.system(cmd='true')""")
    result = kernel.run("%%guard\nask('local')")
    kernel.run("shell.system = original")
    assert result.value == "('echo local', None)"


@pytest.mark.parametrize(("kernel_mib", "worker_mib"), [(200, 40), (0, 250)])
def test_a_worker_is_nudged_just_above_its_kernel(tmp_path, kernel_mib, worker_mib):
    code = f"import sys; held = b'x' * ({worker_mib} << 20); print(flush=True); sys.stdin.read()"
    with Kernel(tmp_path, cap_mb=1000) as kernel:
        kernel.run(f"""
import nbguard, psutil, subprocess, sys
held = b'x' * ({kernel_mib} << 20)
def points(process): return int(open(f'/proc/{{process.pid}}/oom_score_adj').read())
def badness(process): return (process.memory_info().rss >> 20) + points(process)""")
        result = kernel.run(f"""%%guard
worker = psutil.Popen([sys.executable, '-c', {code!r}], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
worker.stdout.readline()
for _ in range(3):
    samples = len(nbguard.load().lead.points)
    while len(nbguard.load().lead.points) == samples: pass
badness(worker) - badness(psutil.Process()), points(worker) - points(psutil.Process())""")
        lead_mib, added = eval(result.value)
        assert (0 < lead_mib < 60) if kernel_mib else added == 0
        assert kernel.run("points(worker) - points(psutil.Process())").value == "0"


@pytest.mark.training
@pytest.mark.colab
def test_torch_xla_lives_on_after_a_failed_start(tmp_path):
    need("torch_xla")
    with Kernel(tmp_path) as kernel:
        kernel.run("import os, torch_xla\nos.environ['PJRT_DEVICE'] = 'NO_SUCH_DEVICE'")
        # The probe's last look, at the end of the cell, asks torch_xla all that it ever does.
        assert kernel.run("%%guard\ntry:\n    torch_xla.device()\nexcept RuntimeError:\n    pass").ended == "ok"
        assert (kernel.report()["outcome"], kernel.run("6 * 7").value) == ("completed", "42")
        if kernel.run("%%guard\ntorch_xla.device()").ended == "kernel-died":  # torch_xla 2.8 aborts by itself
            assert kernel.report()["cause"] == "native-crash"
