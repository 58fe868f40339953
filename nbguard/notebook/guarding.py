"""One run inside this process: its recorder, probe, rescue and live view, over one cell or many."""

from __future__ import annotations

import atexit
import os
import signal
import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress

from ..diagnosis.verdict import Verdict
from ..errors import Faults, Rescued
from ..options import Options
from ..probes.environment import Inheritance
from ..probes.exceptions import record_error
from ..probes.probe import Probe
from ..report import live
from ..report.model import Report
from ..report.saved import save_reports
from ..rescue import Rescue, give_back
from ..run import RESCUE_SIGNAL, Run
from ..trace import folders
from ..trace.tail import Relay
from . import host
from .monitor import Monitor
from .shell_hooks import ShellHooks
from .views import NotebookView, View

OnDanger = Callable[[Report], object]
_current: list[Guarding] = []


def current() -> Guarding | None:
    return _current[0] if _current and _current[0].pid == os.getpid() else None


class Guarding:
    def __init__(self, options: Options, mode: str, faults: Faults, on_danger: OnDanger | None, since: float | None):
        self.options, self.mode, self.faults = options, mode, faults
        self.shell, self.pid = host.current_shell(), os.getpid()
        self.rescue: Rescue | None = None
        self.hooks: ShellHooks | None = None
        self._told = self._logged = False
        self.eventful = False  # something happened in this cell that its exception alone does not tell
        self._on_danger = on_danger
        self._cells = 0
        self._view: View | None = None
        self._relay: Relay | None = None
        self._batch = host.is_batch(self.shell)
        self._view_kind = options.view or host.default_view(self.shell)
        self.run = Run(options)
        self._closing = ExitStack()
        try:
            self._start(since)
        except BaseException:
            self._closing.close()
            self._restore_stderr()
            self.run.discard()
            raise

    def _start(self, since: float | None) -> None:
        run, undo = self.run, self._closing.callback
        main_thread = threading.current_thread() is threading.main_thread()
        if self.options.rescue and not main_thread:
            raise RuntimeError("a rescue needs the main thread")
        if main_thread and (self.options.rescue or self._on_danger):
            self.rescue = Rescue(run.spool, self.options.rescue, self._in_main_thread)
            undo(self.rescue.close)
        if host.captures_stderr(self.shell):
            with suppress(OSError):
                self._relay = Relay(2)
                os.dup2(self._relay.inlet, 2)
        header = {"mode": self.mode, "since": since or run.started, **host.identity(self.shell)}
        tail = [self._relay.store, self._relay.source] if self._relay else None
        with ExitStack() as passed:
            log = os.dup(host.log_descriptor()) if self._batch or not host.kernel_of(self.shell) else None
            if log:
                passed.callback(os.close, log)
            run.start(self.pid, header, tail, log)
        if self._view_kind == "widget" and self.mode != "session":
            with suppress(ImportError):  # the view says so
                import ipywidgets  # noqa: F401  # while the recorder starts, and before the probe would see it
        run.await_recorder()
        self._verdict_url = host.files_url(os.path.join(run.folder, folders.VERDICT))
        if self._verdict_url:
            folders.save(run.folder, folders.VERDICT, "")  # or the server would log every poll as an error
        self.monitor = Monitor(run, self.faults, self._endangered, self._recorder_lost)
        undo(self.monitor.close)
        undo(self.monitor.stop)
        self._inheritance = Inheritance(os.environ, run.spool.token)
        undo(self._inheritance.undo)
        self.probe = Probe(run.spool)
        undo(self.probe.stop)
        self.probe.after_fork = self.rescue.close if self.rescue else None
        self.probe.start()
        if self.shell:
            self.hooks = ShellHooks(self.shell, self.probe, trace_statements=self.mode != "session")
        else:
            self.probe.note_script()
        atexit.register(self.close)
        _current[:] = [self]

    def begin_cell(self, label: str, text: str, holders: bool = True, earlier: object = None) -> None:
        try:
            self._begin_cell(label, text, holders, earlier)
        except BaseException:  # an interrupt here must not leave a guard that nothing will end
            self.close(show=False)
            raise

    def _begin_cell(self, label: str, text: str, holders: bool, earlier: object) -> None:
        if self.hooks:
            self.hooks.begin_cell(label, text)
        self._told = self._logged = self.eventful = self.probe.saw_failure = False
        self._cells += 1
        self.probe.stop_trainer, self.probe.stopped_at_step = False, None
        self.run.spool.write("cell", label=label, text=text[:20_000], earlier=earlier)
        if host.kernel_of(self.shell):
            self.run.renew_witness()
        if holders:
            self.probe.note_holders(self.shell.user_ns if self.shell else vars(sys.modules["__main__"]))
        quiet, kind = self.mode == "session", self._view_kind
        self._view = View()
        if kind != "text" and host.kernel_of(self.shell):
            self._view = NotebookView(self.shell, f"{self.run.id}-{self._cells}", kind == "widget", self._verdict_url)
        if not quiet:
            with self.faults.contained("draw the live view"), self.monitor.lock:
                self.monitor.catch_up(lambda timeline: timeline.points, timeout_s=0.5)
                self._view.open(self.monitor.timeline)
            self.probe.sampler.forget()
            self.probe.tracer.start(current_thread=True)
        self.monitor.show_in(self._view, quiet)
        if self.rescue and self.run.recording:
            self.rescue.arm(self._ask_to_arm)

    def _ask_to_arm(self) -> None:
        self.run.spool.write("arm")
        self.run.wake()

    def _endangered(self, report: Report) -> None:
        verdict = report.verdict
        if self._batch and not self._logged and isinstance(self._view, NotebookView):
            self._logged = True
            self._log(verdict)
        leaking = verdict.forecast is not None and verdict.forecast.warn and verdict.forecast.step is not None
        if self.options.stop_trainer and leaking and self.probe.stopped_at_step is None:
            self.probe.stop_trainer = True
        if self._on_danger and not self._told:
            if self.rescue:
                signal.pthread_kill(threading.main_thread().ident or 0, RESCUE_SIGNAL)
            else:
                self._in_main_thread(False)

    def _log(self, verdict: Verdict) -> None:
        """A batch run's log holds no display updates, and the notebook file may be lost with the machine."""
        text = live.brief(verdict) + "\n"
        sys.stderr.write(text)
        sys.stderr.flush()
        if host.log_descriptor() != 2 and not host.streams_reach_log():
            os.write(host.log_descriptor(), text.encode())

    def _in_main_thread(self, stopping: bool) -> None:
        if self._on_danger and not self._told:
            self._told = True
            with self.faults.contained("run on_danger"):
                self.monitor.catch_up()
                self._on_danger(self.monitor.report())

    def _recorder_lost(self) -> None:
        if self.rescue:
            self.rescue.lift_limit()
        self.faults.warn("the recorder has ended early, so memory is no longer watched")

    def end_cell(self, error: BaseException | None) -> str:
        """Record the cell's exception, and return how it ended."""
        self.monitor.view = None
        self.eventful |= (
            self.monitor.endangered or self.probe.saw_failure or bool(self.hooks and self.hooks.command_failed)
        )
        if self.rescue:
            self.rescue.open = False
            self.rescue.lift_limit()
            self.eventful |= self.rescue.happened
        if error is None or (isinstance(error, SystemExit) and not error.code):
            return "ok"
        record_error(self.run.spool, (error.__context__ or error) if _refused(error) else error)
        return "interrupted" if type(error).__name__ in ("KeyboardInterrupt", "CancelledError") else "error"

    def peek(self) -> Report:
        """Judge the cell that has just ended, and go on recording."""
        ended_s = self.run.spool.now()
        self.run.wake()
        self.monitor.catch_up(lambda timeline: timeline.end and timeline.points and timeline.points[-1].t >= ended_s)
        return self.monitor.report()

    def show(self, report: Report | None) -> None:
        with self.monitor.lock:
            view, self._view = self._view, None
            if (
                isinstance(view, NotebookView)
                and self.hooks
                and self.hooks.output_cleared
                and report
                and report.verdict.needs_attention
            ):
                view.lasting.shown = False  # the cell's own clear_output() removed it
            if view:
                view.close(report)

    def _restore_stderr(self) -> str:
        relay, self._relay = self._relay, None
        if relay is None:
            return ""
        if os.path.sameopenfile(2, relay.inlet):
            os.dup2(relay.target, 2)
        return relay.finish()

    def close(self, how: str = "interrupted", error: BaseException | None = None, show: bool = True) -> Report | None:
        """Stop everything, leave the process as it was found, and show the result."""
        if current() is not self:
            return None
        _current.clear()
        atexit.unregister(self.close)
        report = None
        with self._closing:
            try:
                self.monitor.stop()
                with self.faults.contained("remove its probes"):
                    self.probe.stop()
            finally:  # also after a second interrupt
                with self.faults.contained("stop recording"):
                    self._stop_run(how, error)
            with self.faults.contained("finish the report"):
                self.monitor.catch_up(timeout_s=0)
                report = self.monitor.report() if self.monitor.timeline.end and show else None
            with self.faults.contained("show the report"):
                self.show(report)
            with self.faults.contained("save the report"):
                if report and report.verdict.needs_attention:
                    if self._batch and report.cause:
                        self._log(report.verdict)
                    save_reports(self.run.folder, report)
                self.run.prune()
        return report

    def _stop_run(self, how: str, error: BaseException | None) -> None:
        try:
            if (text := self._restore_stderr()) and (how != "ok" or self.eventful):
                self.run.spool.write("output", text=text)
        finally:
            problem = self.run.stop(how=how)
        if problem:
            self.faults.warn(problem)
        if self.rescue and self.rescue.happened:
            self.rescue.lift_limit()
            give_back(error)


def _refused(error: BaseException) -> bool:
    return isinstance(error, Rescued) and error.__suppress_context__ and isinstance(error.__context__, Exception)
