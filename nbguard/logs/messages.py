"""Reads what a failed run printed: an exception's text, native stderr, or a launcher's whole log."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace

from .. import mentions
from ..trace.records import Frame
from .phrases import ENDINGS, Phrase, PhraseTable, Weight, signal_named

MAX_CLUES = 200
TRACEBACK_LINES = 12  # from a traceback's last frame to its message, with other ranks' lines between
# A job that prints this many ordinary lines after an error has survived it, or is a later run in the same log.
QUIET_LINES = 300

_EXCEPTION = re.compile(
    r"(?:^|: +|\] ?|what\(\): +)(?:\w+\.){0,8}(?:[A-Z]\w{0,60}(?:Error|Exception)|Exception|StopIteration)(?:: |:?$)"
    r"|^(?:\w+\.){1,8}(?:errors?|exceptions?)\.[A-Z]\w+: "
)
_ANY_CLASS = re.compile(r"(?:\w+\.){1,8}[A-Z][a-z]\w+(?:: |$)|(?:[A-Z][a-z]+){2,8}: ")
_WRAPPER = re.compile(r"calledprocesserror|processraisedexception|papermillexecutionerror|cellexecutionerror")
_FRAME = re.compile(r'File "([^"]{1,400})", line (\d{1,9}),? in (\S+)')
_LIBRARY = re.compile(r"-packages[/\\]|[/\\]lib(?:64)?[/\\]python|[/\\]Lib[/\\]|^<(?!ipython)|/bin/[\w-]+$")
_PACKAGE = re.compile(r"-packages[/\\](\w+)[/\\]")
_SUMMARY = re.compile(r"(host|rank) *: (\S+)")
_RANKS = (
    r"\[rank ?(\d{1,6})\]",
    r"\[default(\d{1,6})\]",
    r"local_rank: (\d{1,6})",
    r"(?<!worker )process (\d{1,4}) terminated with",
    r"(?<![\w-])rank:? (\d{1,6})\b",
    r"device=\w+:(\d{1,4})",
    r"task (\d{1,6}):",
)
_PIDS = (
    r"\bpid(?:\(s\))?[ :=]{1,3}(\d{1,8})",
    r"(?:kill|killed|reaped|sig[a-z]{4} to) process (\d{1,8})",
    r"line \d+: +(\d{1,8}) ",
    r"\[(\d{1,8})\]: segfault",
)
_HOSTS = (r"error: ([\w.-]+): tasks? \d", r" on (?:node )?([\w.-]+) (?:CANCELLED|exited on)", r"^([\w.-]+):\d+:\d+ \[")
_ASKED = re.compile(
    r"(?:alloc(?:ate|ating|ation of)?|reserve|mmap|of size) (\d{1,20}(?:\.\d{0,9})?) ?([kmgtpe]?)(?:i?b\b|\b| ?bytes)"
)


@dataclass
class Clue:
    phrase: Phrase
    text: str
    line_number: int
    signal: str | None = None
    rank: int | None = None
    pid: int | None = None
    host: str | None = None
    asked_bytes: int | None = None
    consequence: bool = False
    frame: Frame | None = None  # the user's innermost line in the traceback above it
    packages: frozenset[str] = frozenset()  # the installed ones in that traceback
    stretch: int = 0  # clues with no long quiet between them share a number
    hearsay: bool = False  # a warning, or a person's account
    time_s: int | None = None  # into the year

    @property
    def key(self) -> tuple[object, ...]:
        """Clues with the same one say the same."""
        return self.stretch, self.phrase, self.signal, self.consequence, self.hearsay, self.rank, self.pid, self.host

    @property
    def system_wide(self) -> bool:
        return self.phrase.system_wide or "]: segfault at" in self.text

    @property
    def cause(self) -> str:
        return self.phrase.cause

    @property
    def weight(self) -> Weight:
        return self.phrase.weight


class MessageReader:
    """Takes a log line by line, in constant memory."""

    def __init__(self, table: PhraseTable) -> None:
        self._table = table
        self.interrupted = False
        self._summary_lines_left = 0  # torchrun's closing table gives host and rank on lines of their own
        self._summary: dict[str, str] = {}
        self._frames: dict[int | None, Frame] = {}
        self._packages: set[str] = set()
        self._wants_source: set[int | None] = set()
        self._clues: dict[tuple[object, ...], Clue] = {}
        self._last_number = self._frame_number = self._stretch = 0
        self._other_failures = self._launcher_kills = self._ignored = self._in_traceback = False

    @property
    def wants_every_line(self) -> bool:
        """Whether the next line may matter even without one of the table's hints."""
        return self._in_context

    @property
    def _in_context(self) -> bool:
        return bool(self._summary_lines_left or self._wants_source or self._in_traceback)

    def read(self, line: str, number: int) -> bool:
        """Returns whether the line told anything."""
        return self._read(*mentions.without_prefix(line), number)

    def _read(self, prefix: str, body: str, number: int) -> bool:
        line = prefix + body
        lower = line.lower()
        if not (self._in_context or self._table.hint.search(lower)):
            return False
        self._in_traceback = bool(self._frame_number) and number - self._frame_number <= 3
        rank = _number(_RANKS, lower)
        if not body or self._is_context(body, rank, number):
            return bool(body)
        if clue := _recognise(self._table, body, lower, number, self._in_traceback):
            clue.rank, clue.pid, clue.host = rank, _number(_PIDS, lower), _first(_HOSTS, line)
            clue.hearsay |= mentions.is_retold(lower)
            self._keep(clue, self._frames.get(rank))
        return clue is not None

    def _is_context(self, body: str, rank: int | None, number: int) -> bool:
        """Note the lines that only qualify later ones."""
        lower = body.lower()
        if found := _FRAME.search(body):
            if number - self._frame_number > TRACEBACK_LINES or len(self._packages) > 64:
                self._packages.clear()
            self._packages.update(_PACKAGE.findall(found[1]))
            self._frame_number = number
            self._wants_source.discard(rank)
            if not _LIBRARY.search(found[1]) and len(self._frames) < 4096:
                self._frames[rank] = Frame(found[1], int(found[2]), found[3], user=True)
                self._wants_source.add(rank)
            return True
        if number - self._frame_number > TRACEBACK_LINES:
            self._wants_source.clear()
        if rank in self._wants_source:
            self._wants_source.remove(rank)
            if not _EXCEPTION.match(body) and not lower.startswith(("extension modules", "thread 0x", "segmentation")):
                self._frames[rank].source = body
                return True
        self._summary_lines_left = max(0, self._summary_lines_left - 1)
        if lower.startswith(("failures:", "other failures:", "root cause")):
            self._other_failures = not lower.startswith("root")
            self._summary, self._summary_lines_left = {}, 40
        elif self._summary_lines_left and (found := _SUMMARY.match(body)):
            self._summary[found[1]] = found[2]
        elif lower.startswith("traceback (most"):
            self._frames.pop(rank, None)
        elif "forcefully exiting via" in lower:
            self._launcher_kills = True
        elif lower.startswith("exception ignored"):
            self._ignored = True
        elif lower.startswith("keyboardinterrupt"):
            self.interrupted = True
        else:
            return mentions.is_code(body)
        return True

    def _keep(self, clue: Clue, frame: Frame | None) -> None:
        if self._ignored and clue.weight == Weight.EXCEPTION:
            self._ignored = False
            return
        if self._last_number and clue.line_number - self._last_number > QUIET_LINES:
            self._stretch += 1
            self._clues = {key: old for key, old in self._clues.items() if old.stretch >= self._stretch - 3}
        self._last_number, clue.stretch = clue.line_number, self._stretch
        self._place(clue, frame)
        self._clues.setdefault(clue.key[:5] if len(self._clues) >= MAX_CLUES else clue.key, clue)

    def _place(self, clue: Clue, frame: Frame | None) -> None:
        """Add what the lines above it said."""
        if frame and clue.line_number - self._frame_number < TRACEBACK_LINES and not clue.signal:
            clue.frame = frame
        if clue.line_number - self._frame_number < TRACEBACK_LINES:
            clue.packages = frozenset(self._packages)
        if clue.text.startswith(("exitcode", "traceback :")):
            rank = self._summary.get("rank", "")
            clue.rank, clue.host = int(rank) if rank.isdecimal() and len(rank) < 9 else None, self._summary.get("host")
            clue.consequence |= self._other_failures
        if clue.signal == "SIGKILL" and clue.weight == Weight.SIGNAL and self._launcher_kills:
            clue.consequence |= "exitcode" not in clue.text

    def clues(self) -> list[Clue]:
        """The lines that say why a run failed, most telling first."""
        return ranked(self._clues.values())


def ranked(found: Iterable[Clue]) -> list[Clue]:
    """The most telling first."""
    clues = list(found)
    for index, clue in enumerate(clues):
        earlier = (c for c in clues if c.stretch == clue.stretch and c.line_number < clue.line_number)
        if clue.weight == Weight.SIGNAL and not clue.consequence and any(_explains(c, clue) for c in earlier):
            clues[index] = replace(clue, consequence=True)
    last = max((c.stretch for c in clues if c.weight <= Weight.EXCEPTION and not c.consequence), default=0)
    return sorted(clues, key=lambda c: (c.consequence, c.stretch < last, _order(c), c.line_number))


def _order(clue: Clue) -> tuple[bool, int]:
    """Among consequences, the lost connection says more than the abort that followed it."""
    return clue.consequence and clue.signal is not None, clue.weight


def _explains(earlier: Clue, clue: Clue) -> bool:
    """Whether a signal is just the way that an earlier error ended its process."""
    if clue.signal == "SIGABRT" and clue.phrase.after_signals:  # NCCL's watchdog and C++ exceptions abort
        lost_contact = earlier.weight == Weight.ECHO and "ChildFailedError" not in earlier.text
        return lost_contact or earlier.weight == Weight.TIMEOUT or "CUDA error" in earlier.text
    return clue.signal == "SIGKILL" and earlier.phrase.from_outside and "CANCELLED" in earlier.text


def _recognise(table: PhraseTable, body: str, whole: str, number: int, in_traceback: bool) -> Clue | None:
    said = body.lower()
    if not (lower := mentions.stated_part(said)):
        return None
    whole = whole[: len(whole) - len(said) + len(lower)]
    phrase = table.find(lower)
    if phrase is None or phrase.weight > Weight.SIGNAL:
        ending = _ending(table, body, lower, whole, number)
        if ending and (ending.signal or phrase is None):
            return ending
    if phrase:
        clue = Clue(phrase, body, number, phrase.signal, consequence=phrase.weight == Weight.ECHO)
        if phrase.weight <= Weight.REFUSED:
            in_passing = all(mentions.is_in_passing(lower, words) for words in phrase.pattern.finditer(lower))
            clue.hearsay = in_passing or (phrase.weight == Weight.REFUSED and mentions.is_warning(whole))
        if phrase.states_size and (asked := _ASKED.search(said)):
            clue.asked_bytes = int(float(asked[1]) * 1024 ** " kmgtpe".index(asked[2] or " "))
        return clue
    if (
        (_EXCEPTION.search(body[: len(lower)]) or (in_traceback and _ANY_CLASS.match(body)))
        and not _WRAPPER.search(lower)
        and not mentions.is_mild(whole)
    ):
        return Clue(table.exception, body, number)
    return None


def _ending(table: PhraseTable, body: str, lower: str, whole: str, number: int) -> Clue | None:
    found = next(filter(None, (pattern.search(text) for pattern in ENDINGS for text in (lower, whole))), None)
    if found is None or ("closing signal" in lower) or ("sending" in lower and "signal" in lower):
        return None
    if code := found.groupdict().get("code"):
        status = int(code)
        # A shell reports signal N as 128 + N, and a launcher that passes -N to exit() as 256 - N.
        signal = signal_named(str(-status if status < 0 else 256 - status if status > 240 else status - 128))
        if signal is None:
            return Clue(table.exit_status, body, number) if status else None
    elif (signal := signal_named(found["signal"])) is None:
        return None
    phrase = table.find_for_signal(signal, whole)
    return Clue(phrase, body, number, signal) if phrase else None


def _first(patterns: tuple[str, ...], text: str) -> str | None:
    return next((found[1] for pattern in patterns if (found := re.search(pattern, text))), None)


def _number(patterns: tuple[str, ...], text: str) -> int | None:
    return None if (digits := _first(patterns, text)) is None else int(digits)
