"""What a guard learns from the shell: the running statement, failed `!` lines, and cleared output."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import CodeType
from typing import Any

from ..probes.patches import Patches
from ..probes.probe import Probe
from ..trace.tail import TAIL_BYTES
from .sources import Sources


class ShellHooks:
    """They are removed with the probe's other patches."""

    def __init__(self, shell: Any, probe: Probe, trace_statements: bool) -> None:
        self.command_failed = False
        self.output_cleared = False
        self._shell, self._probe, self._trace_statements = shell, probe, trace_statements
        self._run_code, self._system = shell.run_code, shell.system
        self._unsaved: tuple[str, str] | None = None
        self._sources = Sources(shell, probe.spool)
        self._sources.save_earlier()
        probe.patches.replace(shell, "run_code", self._before_statement)
        probe.patches.replace(shell, "system", self._around_command)
        probe.patches.observe(shell.display_pub, "clear_output", self._on_clear)

    def begin_cell(self, label: str, text: str) -> None:
        self.command_failed = self.output_cleared = False
        self._unsaved = label, text

    def save_cell(self, file: str) -> None:
        """Save the running cell, whose file name is known only once its code runs."""
        unsaved, self._unsaved = self._unsaved, None
        if unsaved:
            self._sources.save_running(file, *unsaved)

    def _on_clear(self, *_: object, **__: object) -> None:
        self.output_cleared = True

    def _before_statement(self, code: CodeType, *args: Any, **kwargs: Any) -> Any:
        probe = self._probe
        if probe.patches.active:
            with suppress(Exception):
                self.save_cell(code.co_filename)
                probe.sampler.new_statement()
                probe.hook_new_imports()
                line = next((line for _, _, line in code.co_lines() if line), code.co_firstlineno)
                probe.spool.write("statement", file=code.co_filename, line=line)
                if self._trace_statements:
                    probe.tracer.start(current_thread=True)
        return self._run_code(code, *args, **kwargs)  # a coroutine, so this frame is in no traceback

    def _around_command(self, command: str) -> Any:
        # `!echo {x}` looks x up in the frame that called shell.system, which is now this one. So expand it here.
        expanded = self._shell.var_expand(command, depth=1)
        spool, patches = self._probe.spool, Patches()
        began_s = spool.now()
        patches.replace(self._shell, "var_expand", lambda text, *_, **__: text)
        try:
            with _stdout_tail() as tail:
                result = self._system(expanded)
        finally:
            patches.undo()
        if code := self._shell.user_ns.get("_exit_code"):
            self.command_failed = True
            spool.write("output", text=tail[0], code=code, began=began_s)
        return result


@contextmanager
def _stdout_tail() -> Iterator[list[str]]:
    """A `!` line's output reaches a notebook through sys.stdout, launchers' last messages included."""
    tail, patches = [""], Patches()

    def keep(text: str) -> None:
        joined = tail[0] + text
        tail[0] = joined if len(joined) < TAIL_BYTES else joined[-TAIL_BYTES:].partition("\n")[2]

    with suppress(TypeError, AttributeError):
        patches.observe(sys.stdout, "write", keep)
    try:
        yield tail
    finally:
        patches.undo()
