"""Tells a line that reports a failure from one that only speaks of it.

Apart from `without_prefix` and `is_code`, these functions see the line in lower case.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from functools import cache

MAX_LINE_CHARS = 2000


def _pattern(regex: str) -> Callable[[], re.Pattern[str]]:
    """Compiled when first used: every kernel that loads the extension imports these, and they take 6 ms."""
    return cache(lambda: re.compile(regex))


_COLOUR = _pattern(r"(?:\x1b|\\x1b|\\u001b|\\033|\^\[|\u241b|\ufffd)\[[0-9;?]{0,32}[A-Za-z]")
_PREFIX = _pattern(
    r"(?:[\s>`|]|[-*] |\d+: |\[(?:rank|default)? ?\d+\]:?|\[\d+,\d+\]<std\w+>:|\(\w+ pid=\d+[^)]{0,40}\)"
    r"|[a-z][\w.-]{0,60}\d(?:: | +\|)|\[?\d{4}-\d\d-\d\d[T ][\d:.,]+Z?\]?|[\d.]+s\s+\d+\s|E {3}){0,40}"
)
_CODE = _pattern(
    r"(?:-*> ?)?(?:\d+ +)?(?:raise |except[ :]|if |elif |assert |print\(|import |from \S+ import|# |f?\""
    r"|(?:log|logger|logging|warnings)\.\w+\()"
)
_SURVIVED = _pattern(
    r"\w+warning: |\b(?:retrying|retry with|skipping (?:\w+ )?(?:batch|step)|falling back|attempting to recover)"
    r"|(?:reducing|halving|decreasing) (?:the )?batch|not a failure|\b(?:no|0) oom|to (?:avoid|prevent) (?:\w+ )?o"
)
# Real messages end in advice too, so only what follows one of these is left unread.
_HEDGE = _pattern(
    r"\b(?:if|when|whenever|unless|should) (?:you|we|it|the|this|an?|your|there)\b|\bif (?:training|cuda|gpu)\b"
    r"|\bin case\b|\b(?:to|helps?|will) (?:avoid|prevent|fix|debug|diagnose)\b|\b(?:avoids|prevents|risk of)\b"
    r"|\b(?:may|might|could|can|will|would) (?!not )(?:\w+ )?"
    r"(?:(?:cause|lead|result|trigger|get|see|hit|run|end up)\b|be oom)"
    r"|\b(?:common|known|possible|typical) (?:errors|issues|failures|problems)"
    r"|\b(?:tip|hint|note|todo|faq|e\.g\.|example|troubleshooting)[:,]|\b(?:causes|reasons)(?: include| are|[.:])"
    r"|\b(?:check|look|watch|search|scann)(?:ing)? (?:\w+ ){0,3}(?:for|whether)\b|\bretry.?on\b"
    r"|(?:\b(?:not?|never|without)|n't) (?:(?:an?|any|been|get|see|more) )?\W?(?:cuda out|gpu out|oom|out.of.mem)"
    r"|\b(?:[efz]?grep|echo|awk|findstr|select-string) |(?:^|\s)(?:#|//) |^[\w.]+ = [rf]?[\"'\[({]"
)
_IN_GENERAL = _pattern(r"\b(?:may|might|can|could) (?:occur|happen)| (?:means|indicates|is common|are common)\b|\?$")
_TOLD = _pattern(
    r"\b(?:i|we)(?:'ve|'m|'d| (?:also |still |then |only |keep )?(?:got|get|am|have|had|hit|see|saw|think|thought))"
    r"|\b(?:previous|earlier|prior|last|another|other|old) (?:run|attempt|job|pod|time|week|night)\b"
    r"|\b(?:yesterday|previously|used to|someone|same as|similar to)\b"
)
_OBJECT_OF = _pattern(r"\b(?:of|from|on|for|about|with|against|after|than|like|and|or) (?:an? |the )?\W?$")
_SUBJECT_OF = _pattern(
    r"\W? (?:errors|events|containers|pods|jobs|issues|problems|messages|handling|recovery|is|are)\b"
)
_ENDED = _pattern(r"(?:error|exception|fatal|failed|crashed|died|killed|exited|terminated?|stopped|aborted|evicted)\b")
_GLOG_WARNING = _pattern(r"\d: w \w+/|^w\d{4} ")
_RAISED = _pattern(r"\w(?:error|exception)(?::|\()")
_FAILED = _pattern(r"(?:error|exception|failed|fatal)\b")
_MILD = _pattern(r"\b(?:warning|info|debug)\b\W")


def without_prefix(line: str) -> tuple[str, str]:
    """What launchers, log collectors and quoting put before a line, and the line without colours."""
    if len(line) > MAX_LINE_CHARS:
        line = f"{line[: MAX_LINE_CHARS // 2]} ... {line[-MAX_LINE_CHARS // 2 :]}"
    line = _COLOUR().sub("", line).replace("\xa0", " ").rstrip("`| \t\r\n")
    end = prefix.end() if (prefix := _PREFIX().match(line)) else 0
    return line[:end], line[end:]


def is_code(body: str) -> bool:
    """As a traceback quotes it."""
    return _CODE().match(body) is not None and not body.startswith('"')


def stated_part(line: str) -> str:
    """What is left without a condition, advice, a comment or a search for the words."""
    if _SURVIVED().search(line):
        return ""
    hedge = _HEDGE().search(line)
    if hedge and (failed := _FAILED().search(line, 0, hedge.start())):  # that sentence reports, whatever its words
        end = line.find(". ", failed.end())
        hedge = _HEDGE().search(line, end) if end >= 0 else None
    line = line[: hedge.start()] if hedge else line
    general = _IN_GENERAL().search(line.partition(". ")[0].partition("! ")[0])
    return "" if general and not _RAISED().search(line, 0, general.start()) else line


def is_retold(line: str) -> bool:
    """Whether a person tells of it, or it is said to be about another run."""
    told = _TOLD().search(line.partition(". ")[0])
    return told is not None and not _RAISED().search(line, 0, told.start())


def is_in_passing(line: str, words: re.Match[str]) -> bool:
    """Whether a message's words are part of a sentence about something else."""
    woven = _OBJECT_OF().search(line, 0, words.start()) or _SUBJECT_OF().match(line, words.end())
    return woven is not None and not _ENDED().search(line, 0, words.start())


def is_mild(line: str) -> bool:
    """Whether it was logged at a level below an error."""
    return _MILD().search(line, 0, 60) is not None


def is_warning(line: str) -> bool:
    """Wrappers log a child's exceptions at a mild level too."""
    return (is_mild(line) or _GLOG_WARNING().search(line, 0, 80) is not None) and not _RAISED().search(line)
