"""Reads a whole log, and divides its clues among the runs that it holds."""

from __future__ import annotations

import re
from dataclasses import dataclass, field

from ..mentions import without_prefix
from ..trace.records import Frame
from . import offload_settings, run_marks
from .messages import MAX_CLUES, Clue, MessageReader, ranked
from .offload_settings import OffloadSettings
from .phrases import PhraseTable, Weight
from .run_marks import Mark

MAX_RUNS = 4
WATCHED_LINES = 60  # after a clue or a launch, so many lines are read for a sign of work
_POD_STATE = re.compile(r"(last )?state: +(\w+)")
_POD_STATE_LINES = 6


@dataclass
class Run:
    """One that failed, or a failure that was survived: a log cannot tell the two apart."""

    clues: list[Clue]  # most telling first
    opening: Mark = Mark.NONE
    interrupted: bool = False
    offload: OffloadSettings = field(default_factory=OffloadSettings)
    joined_at: int | None = None  # the first line of what may be another run's, but shows no failure of its own
    excerpted: bool = False  # a rule stands before that line


@dataclass
class Runs:
    failed: list[Run]  # the last few
    unfailed: Run  # what follows them, without clues
    quotations: list[Clue]
    later_line: int | None  # where another run began or finished, after the last failure
    later_finished: bool
    later_work: bool


class LogReader(MessageReader):
    """Takes a log line by line, in constant memory."""

    def __init__(self, table: PhraseTable) -> None:
        super().__init__(table)
        self.hints = tuple(dict.fromkeys((*table.hints, *run_marks.HINTS, *offload_settings.HINTS)))
        self._runs: list[Run] = []
        self._quotations: dict[object, Clue] = {}
        self._offload = OffloadSettings()
        self._mark = Mark.NONE  # the highest since the last run was closed
        self._watched_lines = 0
        self._line = ""
        self._job: str | None = None
        self._time_s: int | None = None
        self._launch_line: int | None = None  # these four are since the last clue
        self._finish_line: int | None = None
        self._worked = self._chained = False
        self._traceback_line = 0
        self._below_report = False  # LSF prints its verdict above the job's output
        self._finished = self._pod_ended = self._quoting = False
        self._last_state_until = 0

    @property
    def wants_every_line(self) -> bool:
        return super().wants_every_line or self._watched_lines > 0 or self._offload.wants_every_line

    def read(self, line: str, number: int) -> bool:
        prefix, body = without_prefix(line)
        self._line, lower = (prefix + body).lower(), body.lower()
        watched, self._watched_lines = self._watched_lines > 0, max(0, self._watched_lines - 1)
        own = not prefix.lstrip().startswith(">")
        self._quoting = not own or number <= self._last_state_until
        marked = own and self._read_marks(lower, number)
        configured = self._offload.read(lower, number) if own or not self._clues else "offload" in lower
        if self._read(prefix, body, number):
            return True
        if own and watched and not self._below_report:
            self._watch(lower)
        return marked or configured

    def _watch(self, line: str) -> None:
        """Read the marks that count only after a clue or a launch."""
        other_day = run_marks.far_apart(self._time_s, run_marks.time_in(self._line))
        if mark := Mark.WORK if other_day else run_marks.mark_of(line):
            self._close(mark)
        if mark is Mark.WORK:
            self._worked, self._watched_lines = True, 0
        self._chained |= run_marks.is_chained(line)

    def _is_new_bug(self, clue: Clue) -> bool:
        """Whether its traceback starts afresh, after a failure of another kind."""
        fresh = self._traceback_line > self._last_number and not self._chained and not self._below_report
        if not fresh or clue.rank is not None or not run_marks.is_bug(clue.text.lower()):
            return False
        earlier = (c for c in self._clues.values() if not c.phrase.from_outside and not c.system_wide)
        return any(c.weight < Weight.EXCEPTION for c in earlier)

    def _read_marks(self, line: str, number: int) -> bool:
        """Those that count wherever they stand."""
        if job := run_marks.job_in(line):
            if self._job not in (None, job):
                self._close(Mark.LAUNCH)
            self._job, self._below_report = job, False
        elif run_marks.is_launch(line):
            if not self._below_report:
                self._close(Mark.LAUNCH)
                self._launch_line, self._watched_lines = number, WATCHED_LINES * bool(self._runs)
                self._job = self._finish_line = None
                self._worked = self.interrupted = False
                if (self._runs or self._finished) and "restart" not in line:
                    self._offload, self._finished = OffloadSettings(), False
        elif run_marks.is_finish(line):
            self._finished = True
            # A job script says so after a crash too, but then nothing has run in between.
            self._finish_line = number if self._worked or self._launch_line else None
        elif line.startswith("the output (if any) follows"):
            self._below_report = True
        elif line.startswith("traceback (most"):
            self._traceback_line = number
        elif state := _POD_STATE.match(line):
            # `kubectl describe` gives the latest attempt first.
            self._last_state_until = number + _POD_STATE_LINES if state[1] and self._pod_ended else 0
            self._pod_ended = not state[1] and state[2] == "terminated"
        else:
            return False
        return True

    def _keep(self, clue: Clue, frame: Frame | None) -> None:
        if clue.hearsay or self._quoting:
            self._place(clue, frame)
            if len(self._quotations) < MAX_CLUES:
                self._quotations.setdefault(clue.key, clue)
            return
        clue.time_s = run_marks.time_in(self._line)
        if run_marks.far_apart(self._time_s, clue.time_s):
            self._close(Mark.WORK)
        elif self._is_new_bug(clue):
            self._close(Mark.RULE)
        self._time_s = clue.time_s or self._time_s
        self._launch_line = self._finish_line = None
        self._worked, self._chained, self._watched_lines = False, False, WATCHED_LINES
        if self._below_report:
            self._last_number = clue.line_number  # so the report was not printed long before it
        super()._keep(clue, frame)

    def _close(self, mark: Mark) -> None:
        """End the part of the log that holds the clues so far."""
        if not self._clues:
            self._mark = max(self._mark, mark)
            return
        run = Run(self.clues(), self._mark, self.interrupted, self._offload)
        self._clues, self._mark = {}, mark
        last = self._runs[-1] if self._runs else None
        if last and run.opening is not Mark.LAUNCH and not _stands_alone(run, last, outlived=mark is Mark.WORK):
            last.joined_at = last.joined_at or min(clue.line_number for clue in run.clues)
            last.excerpted |= run.opening is Mark.RULE
            kept = {(clue.phrase, clue.signal) for clue in last.clues}
            room = len(last.clues) < MAX_CLUES
            last.clues = ranked(last.clues + [c for c in run.clues if room or (c.phrase, c.signal) not in kept])
            last.interrupted |= run.interrupted
        else:
            self._runs = [*self._runs[1 - MAX_RUNS :], run]

    def runs(self) -> Runs:
        self._close(Mark.NONE)
        later_line = self._finish_line or (self._launch_line if self._worked else None)
        rest = Run([], self._mark, self.interrupted, self._offload)
        quotations = ranked(self._quotations.values())
        return Runs(self._runs, rest, quotations, later_line, self._finish_line is not None, self._worked)


def _stands_alone(run: Run, before: Run, outlived: bool) -> bool:
    """Whether it shows a failure of its own. Output that was buffered, or another rank's, looks like work too."""
    together = ranked(before.clues + run.clues)
    first_line = min(clue.line_number for clue in run.clues)
    own = [c for c in together if c.line_number >= first_line and c.weight <= Weight.EXCEPTION and not c.consequence]
    leader = before.clues[0]
    if not own or all(clue.signal == "SIGABRT" and clue.phrase.after_signals for clue in own):
        return False
    if own[0].weight == Weight.STATED and leader.weight > Weight.STATED and _was_stopped(before):
        return False  # the reason for that signal
    if outlived and leader.weight == Weight.STATED and own[0].weight == Weight.EXCEPTION:
        return False  # a web page shows the platform's verdict above the log
    ended = any(clue.signal or clue.weight in (Weight.STATED, Weight.EXITED) for clue in before.clues)
    other_rank = None not in (leader.rank, own[0].rank) and leader.rank != own[0].rank
    return ended or not other_rank or own[0].stretch > leader.stretch


def _was_stopped(run: Run) -> bool:
    return run.clues[0].signal == "SIGKILL" or run.clues[0].weight > Weight.TIMEOUT
