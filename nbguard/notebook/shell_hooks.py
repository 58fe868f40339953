"""What a guard learns from the shell: the running statement and `!` lines."""

from __future__ import annotations

import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import CodeType
from typing import Any

from ..diagnosis.endings import SENDS_SIGNALS
from ..errors import contained
from ..probes.hooks import Patching
from ..probes.patches import Patches, hide_frame, skipped_by_warnings
from ..probes.reach import Scope
from ..trace.tail import TAIL_BYTES
from .sources import Sources

_TESTS = re.compile(r"\|\||\$\?|(^|[;&]\s*)(if|while|until)\s")


class ShellHooks:
    """They are removed with the probe's other patches."""

    def __init__(self, shell: Any, probe: Patching, sources: Sources, on_statement: Callable[[Scope], None]) -> None:
        self.command_failed = False
        self._shell, self._probe, self._sources, self._on_statement = shell, probe, sources, on_statement
        self._run_code, self._system = shell.run_code, shell.system
        probe.patches.replace(shell, "run_code", self._before_statement)
        probe.patches.replace(shell, "system", self._around_command)

    def begin_cell(self) -> None:
        self.command_failed = False

    def _before_statement(self, code: CodeType, *args: Any, **kwargs: Any) -> Any:
        if self._probe.patches.active:
            with contained("note a statement"):
                self._sources.save_running(code.co_filename)
                self._on_statement((code, self._shell.user_global_ns))
                line = next((line for _, _, line in code.co_lines() if line), code.co_firstlineno)
                self._probe.spool.write("statement", file=code.co_filename, line=line)
        return self._run_code(code, *args, **kwargs)  # a coroutine, so this frame is in no traceback

    @skipped_by_warnings
    def _around_command(self, *args: Any, **kwargs: Any) -> Any:
        """The arguments pass as they are: Colab's shell takes more than IPython's."""
        shell, spool, patches = self._shell, self._probe.spool, Patches()
        began_s, expand = spool.now(), shell.var_expand
        # `!echo {x}` looks x up in the frame that called shell.system. This frame and the lambda's now lie between.
        patches.replace(shell, "var_expand", lambda cmd, depth=0, *rest, **more: expand(cmd, depth + 2, *rest, **more))
        try:
            with _stdout_tail() as tail:
                result = self._system(*args, **kwargs)
        except BaseException as error:
            hide_frame(error)
            raise
        finally:
            patches.undo()
        with contained("note a command"):
            command, code = str(args[0] if args else kwargs.get("cmd")), shell.user_ns.get("_exit_code") or 0
            # A pipeline has the status of its last program, as in `python train.py | tee log`.
            self.command_failed |= bool(code) or "|" in command
            does = {"tests_status": bool(_TESTS.search(command)), "sends_signals": bool(SENDS_SIGNALS.search(command))}
            spool.write("command", code=code, began=began_s, **does)
            if code:
                spool.write("output", text=tail[0], code=code, began=began_s)
        return result


@contextmanager
def _stdout_tail() -> Iterator[list[str]]:
    """A `!` line's output reaches a notebook through sys.stdout, launchers' last messages included."""
    tail, patches = [""], Patches()

    def keep(text: object) -> None:
        joined = tail[0] + text if isinstance(text, str) else tail[0]
        tail[0] = joined if len(joined) < TAIL_BYTES else joined[-TAIL_BYTES:].partition("\n")[2]

    with suppress(TypeError, AttributeError):
        patches.observe(sys.stdout, "write", keep)
    try:
        yield tail
    finally:
        patches.undo()
