"""The probe of one process. It follows forks by itself, and new interpreters through startup/sitecustomize.py."""

from __future__ import annotations

import _thread
import atexit
import os
import sys
import warnings
from collections.abc import Callable, Mapping
from contextlib import suppress

from ..trace.frames import is_user_file
from ..trace.spool import VARIABLE, Spool
from . import family, libraries
from .faults import FaultDump
from .forking import ForkFence
from .ledger import Ledger
from .patches import Patches
from .sampler import Sampler
from .tracing import new_tracer

BUSY_INTERVAL_S, IDLE_INTERVAL_S, BLOCKED_INTERVAL_S = 0.04, 0.4, 1.0
MAX_SOURCE_CHARS = 100_000

# Each is hooked once the user's code has imported it.
_HOOKS: tuple[tuple[str, str, Callable[[Probe, type], None]], ...] = (
    ("subprocess", "Popen", family.watch_exit_codes),
    ("multiprocessing.popen_fork", "Popen", family.watch_exit_codes),
    ("multiprocessing.process", "BaseProcess", family.watch_workers),
    ("multiprocessing.queues", "Queue", family.watch_feeder),
    ("multiprocessing.pool", "ExceptionWithTraceback", family.watch_returned),
    ("concurrent.futures.process", "_ExceptionWithTraceback", family.watch_returned),
    ("torch.utils.data.dataloader", "DataLoader", libraries.watch_loaders),
    ("torch.distributed.fsdp.fully_sharded_data_parallel", "FullyShardedDataParallel", libraries.watch_fsdp1),
    ("torch.distributed.fsdp._fully_shard._fsdp_param_group", "FSDPParamGroup", libraries.watch_fsdp2),
    ("torch.distributed.checkpoint.state_dict", "StateDictOptions", libraries.watch_state_dicts),
    ("transformers.modeling_utils", "PreTrainedModel", libraries.watch_models),
    ("transformers.trainer_callback", "CallbackHandler", libraries.watch_trainer),
    ("deepspeed.runtime.engine", "DeepSpeedEngine", libraries.watch_deepspeed),
)
_running: list[Probe] = []
_fence = ForkFence()


class Probe:
    def __init__(self, spool: Spool) -> None:
        self.spool = spool
        self.patches = Patches()
        self.faults = FaultDump(spool.scratch)
        self.role: str | None = None
        self.was_forked = False
        self.saw_failure = False
        self.stop_trainer = False
        self.stopped_at_step: int | None = None
        self.after_fork: Callable[[], None] | None = None
        self._unhooked = list(_HOOKS)
        self._script_noted = True
        self._rank: tuple[int | None, int | None] = libraries.rank()  # what a kernel inherited is not a rank
        self._reset()

    def _reset(self) -> None:
        self.ledger = Ledger()
        self.tracer = new_tracer(self.ledger)
        self.sampler = Sampler(self.write, self.spool.now, self.ledger, self.tracer)
        self._settings: dict[str, object] = {}
        self._compiles: int | None = None
        self._modules = 0
        self._slow_look_s = 0.0
        self._shown_line = False
        self._stopping, self._stopped = _thread.allocate_lock(), _thread.allocate_lock()
        self._stopping.acquire()

    def write(self, kind: str, **fields: object) -> None:
        self.spool.write(kind, pid=os.getpid(), **fields)

    def note(self, settings: Mapping[str, object]) -> bool:
        """Record the settings that are new or changed. Returns whether there were any."""
        plain = {k: v if isinstance(v, (bool, int, float, str, type(None))) else str(v) for k, v in settings.items()}
        changed = {key: value for key, value in plain.items() if self._settings.get(key, ...) != value}
        if changed:
            self._settings.update(changed)
            self.write("settings", values=changed)
        return bool(changed)

    def note_holders(self, namespace: Mapping[str, object]) -> None:
        from .holders import largest

        self.write("holders", holders=largest(namespace, budget_s=0.04))

    def start(self) -> None:
        # Workers start within microseconds of importing these, too soon for a hook that waits for the import.
        import multiprocessing.popen_fork  # noqa: F401

        _running.append(self)
        family.watch_signals(self)
        self.hook_new_imports()
        self._begin(announce=False)

    def _begin(self, announce: bool) -> None:
        if announce:
            self._announce(forked=True)
        with suppress(OSError):
            self.faults.enable()
        self._stopped.acquire()
        try:
            # Not a threading.Thread: the user's code neither sees it nor waits for it.
            _thread.start_new_thread(self._watch, ())
        except RuntimeError:
            self._stopped.release()

    def _announce(self, forked: bool) -> None:
        self.write("hello", ppid=os.getppid(), command=" ".join(sys.orig_argv)[:2000], forked=forked)
        if sys.version_info >= (3, 12):  # the probe's thread must not make a one-thread program's fork() warn
            warnings.filterwarnings("ignore", r"This process .* is multi-threaded", DeprecationWarning)

    def forked(self) -> None:
        self.tracer.close()
        self.was_forked, self.stop_trainer = True, False
        if self.after_fork:
            self.after_fork()
        self._reset()
        self.hook_new_imports()
        self._begin(announce=True)

    def stop(self) -> None:
        if self not in _running:
            return
        _running.remove(self)
        self._stopping.release()
        self._stopped.acquire(timeout=0.5)
        self.sampler.new_statement()
        self._slow_look()
        self._withdraw()

    def _withdraw(self) -> None:
        self.tracer.close()
        self.patches.undo()
        self.faults.disable()

    def hook_new_imports(self) -> None:
        for hook in list(self._unhooked):
            module, name, watch = hook
            if owner := getattr(sys.modules.get(module), "__dict__", {}).get(name):
                with suppress(Exception):  # another thread has it, or this release of the library differs
                    self._unhooked.remove(hook)
                    watch(self, owner)

    def _watch(self) -> None:
        interval_s, stopping, stopped = BUSY_INTERVAL_S, self._stopping, self._stopped
        try:
            while not stopping.acquire(timeout=interval_s):
                busy = False
                with _fence, suppress(Exception):
                    busy = self._look()
                longest_s = BLOCKED_INTERVAL_S if self.sampler.blocked else IDLE_INTERVAL_S
                interval_s = BUSY_INTERVAL_S if busy else min(interval_s * 1.2, longest_s)
                if not self.spool.exists():  # the run is over, and this process lives on
                    with suppress(Exception):
                        _running.remove(self)
                        self._withdraw()
                    return
        finally:
            stopped.release()

    def _look(self) -> bool:
        importing, self._modules = self._modules != len(sys.modules), len(sys.modules)
        if importing:
            self.hook_new_imports()
        busy = self.sampler.look()
        if self.sampler.blocked and not (busy or importing):
            return False
        if self.role != "loader":
            if self.sampler.wants_tracing():
                self.tracer.start(current_thread=False)
            if (rank := libraries.rank()) != self._rank:
                self._rank = rank
                self.write("identity", rank=rank[0], local_ranks=rank[1])
            if self.spool.now() >= self._slow_look_s:
                self._slow_look()
        elif not self._shown_line and any(site[2] in ("__getitem__", "__iter__") for site in self.sampler.stack[:3]):
            self._shown_line = True  # copy-on-write shows in no size that this process can read
            self.sampler.write_stack("growth", self.sampler.stack)
        # A loader's memory moves with every batch, and looking often would slow the input pipeline.
        return (busy and not self._shown_line) or importing

    def _slow_look(self) -> None:
        self._slow_look_s = self.spool.now() + (0.5 if self.spool.now() < 120 else 5)
        self.hook_new_imports()
        self.note(libraries.versions_and_environment())
        if not self._script_noted:
            self.note_script()
        with suppress(Exception):
            if (compiles := libraries.xla_compiles()) != self._compiles:
                self._compiles = compiles
                self.write("compiles", count=compiles)

    def note_script(self) -> None:
        if path := getattr(sys.modules.get("__main__"), "__file__", None):
            self._script_noted = True
            if is_user_file(path):
                with suppress(OSError), open(path, encoding="utf-8", errors="replace") as file:
                    self.spool.write(
                        "source", file=path, label=os.path.basename(path), text=file.read(MAX_SOURCE_CHARS)
                    )

    def join_run(self) -> None:
        """Start in a new interpreter."""
        self._announce(forked=False)
        self._script_noted, self._rank = False, libraries.rank()
        if self._rank[0] is not None:
            self.write("identity", rank=self._rank[0], local_ranks=self._rank[1])
        family.watch_uncaught(self)
        self.start()
        self.tracer.start(current_thread=True)
        atexit.register(self.stop)  # a thread that wakes while the interpreter shuts down can crash it


def start_in_new_interpreter() -> None:
    spool = Spool.from_token(os.environ[VARIABLE])
    if spool.exists():
        Probe(spool).join_run()


def _in_child() -> None:
    for probe in _running:
        with suppress(Exception):
            probe.forked()


os.register_at_fork(after_in_child=_in_child)
