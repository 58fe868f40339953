"""Ties guards to IPython's cells.

A guarded cell is not run by nbguard. Its magic line becomes a call that begins the guard, IPython runs the rest as it
runs any cell, and the guard ends with the cell. So results, awaits, tracebacks and Run All need no imitation.
"""

from __future__ import annotations

import ast
import sys
import time
from typing import Any

from ..errors import Faults, Rescued
from ..options import Options
from ..probes.ledger import anon_bytes
from ..probes.patches import Patches
from ..report.model import Report
from ..units import MIB
from . import guarding as runs
from .guarding import Guarding, OnDanger

_MAGIC_CALL = "get_ipython().run_cell_magic('guard', "


class Cells:
    def __init__(self, shell: Any) -> None:
        self.shell = shell
        self.always: Options | None = None  # set by `%guard on`
        self._since = 0.0
        self._running: list[Any] = []  # IPython's ExecutionInfo of each cell in progress; %run can nest them
        self._guarded: Any = None
        self._open = False
        self._label = ""
        self._faults = Faults()
        self._tracebacks = Patches()
        self._rescued: Rescued | None = None
        self._earlier: list[dict[str, Any]] = []
        self._start_bytes = self._measured_bytes = 0

    def install(self) -> None:
        self.shell.input_transformers_post.append(self.transform)
        self.shell.events.register("pre_run_cell", self._before)
        self.shell.events.register("post_run_cell", self._after)

    def uninstall(self) -> None:
        self.turn_off()
        if guarding := runs.current():
            self._finish(guarding, None)
        self.shell.input_transformers_post.remove(self.transform)
        self.shell.events.unregister("pre_run_cell", self._before)
        self.shell.events.unregister("post_run_cell", self._after)

    def transform(self, lines: list[str]) -> list[str]:
        if len(lines) != 1 or not lines[0].startswith(_MAGIC_CALL):
            return lines
        try:
            _, arguments, body = ast.literal_eval(lines[0].strip().removeprefix("get_ipython().run_cell_magic"))
        except (ValueError, SyntaxError):
            return lines
        blank = body[: len(body) - len(body.lstrip())].count("\n")
        begin = f"get_ipython().run_line_magic('guard', {f'cell {arguments}'.strip()!r})\n"
        return [begin, *["\n"] * blank, *self.shell.transform_cell(body).splitlines(keepends=True)]

    def _text(self) -> str:
        return str(self._running[-1].raw_cell) if self._running else ""

    def begin(self, options: Options, mode: str, file: str, on_danger: OnDanger | None = None) -> Guarding | None:
        """Guard the rest of this cell, or a block in it."""
        outer = runs.current()
        if outer and outer.mode != "session":
            return None  # already guarded
        if outer:
            outer.close("ok", show=False)  # it resumes with the next cell
            self._tracebacks.undo()
        self._open = False
        faults = Faults()
        with faults.contained("start recording"):
            guarding = Guarding(options, mode, faults, on_danger, None)
            self._guarded, self._open = self._running[-1] if self._running else None, mode == "cell"
            self._watch_tracebacks(guarding)
            guarding.begin_cell(self._label or "cell", self._text(), earlier=self._earlier if self.always else None)
            if guarding.hooks:
                guarding.hooks.save_cell(file)
            return guarding
        return None

    def turn_on(self, options: Options) -> None:
        self.turn_off()
        self.always, self._since, self._earlier, self._faults = options, time.time(), [], Faults()
        self._session()

    def turn_off(self) -> None:
        guarding, self.always = runs.current(), None
        if guarding and guarding.mode == "session":
            self._open = False
            self._tracebacks.undo()
            guarding.close("ok", show=False)

    def _session(self) -> Guarding | None:
        if runs.current() is None and self.always and not self._faults.warned:
            with self._faults.contained("start recording"):
                self._measured_bytes = 0
                Guarding(self.always, "session", self._faults, None, self._since)
        guarding = runs.current()
        return guarding if guarding and guarding.mode == "session" else None

    def _before(self, info: Any) -> None:
        if self._running and not _inside_cell():
            self._running.clear()  # the end of an earlier cell was never announced
        self._running.append(info)
        if len(self._running) > 1:
            return
        self._label = f"cell {len(self.shell.history_manager.input_hist_raw)}"
        with self._faults.contained("guard this cell"):
            if self._open and (unfinished := runs.current()):
                self._finish(unfinished, None)
            if self.always:
                self._start_bytes = anon_bytes()
                if not info.raw_cell.lstrip().startswith("%%guard") and (guarding := self._session()):
                    self._begin_in_session(guarding, info)

    def _begin_in_session(self, guarding: Guarding, info: Any) -> None:
        moved = abs(self._start_bytes - self._measured_bytes) > max(16 * MIB, self._measured_bytes // 20)
        if moved:
            self._measured_bytes = self._start_bytes
        self._guarded, self._open = info, True
        self._watch_tracebacks(guarding)
        guarding.begin_cell(self._label, info.raw_cell, holders=moved, earlier=self._earlier if moved else None)

    def _watch_tracebacks(self, guarding: Guarding) -> None:
        """After a rescue, whatever its side effects raised is shown as the one exception that explains them."""
        self._tracebacks.undo()
        self._rescued, self._tracebacks = None, Patches()
        rescue, show = guarding.rescue, self.shell.showtraceback

        def showtraceback(exc_tuple: Any = None, *args: Any, **kwargs: Any) -> Any:
            error = (exc_tuple or sys.exc_info())[1]
            if rescue and error and (rescued := rescue.replacement(error)):
                rescue.open, self._rescued = False, rescued
                exc_tuple = Rescued, rescued, rescued.__traceback__
            return show(exc_tuple, *args, **kwargs)

        if rescue and guarding.mode != "block":
            self._tracebacks.replace(self.shell, "showtraceback", showtraceback)

    def _after(self, result: Any) -> None:
        info = getattr(result, "info", None)
        if self._running and (info is None or info is self._running[-1]):
            info = self._running.pop()
        guarding = runs.current()
        if self._open and guarding and (self._guarded is None or self._guarded is info):
            with guarding.faults.contained("finish the report"):
                error = (result.error_before_exec or result.error_in_exec) if result else KeyboardInterrupt()
                if error and self._rescued and result:
                    error = result.error_in_exec = self._rescued
                self._finish(guarding, error)
        if self.always and info and not self._running:
            self._note_use(info)

    def _note_use(self, info: Any) -> None:
        left_bytes = anon_bytes() - self._start_bytes
        if self._start_bytes and abs(left_bytes) > 8 * MIB:
            first_line = info.raw_cell.strip().partition("\n")[0][:200]
            self._earlier.append({"label": self._label, "first_line": first_line, "left_bytes": left_bytes})
            if len(self._earlier) > 50:
                self._earlier.remove(min(self._earlier, key=lambda use: abs(use["left_bytes"])))

    def _finish(self, guarding: Guarding, error: BaseException | None) -> Report | None:
        self._open, self._rescued, self._guarded = False, None, None
        self._tracebacks.undo()
        how = guarding.end_cell(error)
        if guarding.mode != "session":
            return guarding.close(how, error)
        guarding.run.spool.write("end", how=how, final=False)
        report = guarding.peek() if how != "ok" or guarding.eventful else None
        if report and report.cause and report.verdict.needs_attention and (report.cause != "exception" or how == "ok"):
            return guarding.close(how, error)  # a death gets a run of its own; the session resumes with the next cell
        guarding.show(report if guarding.monitor.endangered else None)
        return report


def _inside_cell() -> bool:
    frame: Any = sys._getframe()
    while frame and frame.f_code.co_name != "run_code":
        frame = frame.f_back
    return frame is not None
