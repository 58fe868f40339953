"""Blanks an exception's message, or a program's output. What stays is what nbguard's patterns read."""

from __future__ import annotations

import re

from .. import mentions
from . import BLANK
from .known_words import AFTER_A_NUMBER, BEFORE_A_NUMBER, FILLERS, TELLING_WORDS

SHORT_NUMBER = 3  # characters: an exit code, a signal or a rank
_RAISED = "SomeError: "
_PIECE = re.compile(
    r'(?P<whole>File "[^"\n]{1,400}", line \d{1,9},? in [\w<>.]+'  # a traceback's frame
    r"|^Caused by [\w.]+|\[(?:rank|default)\d{1,6}\]"
    r"|^(?:\w+\.){1,8}[A-Z][a-z]\w+(?=: )"  # an exception's class, with its module
    r"|(?<![\w.])(?:\w+\.){0,8}(?:[A-Z]\w{0,60}(?:Error|Exception)|Exception|BrokenProcessPool)(?=[:(\s]|$))"
    r"|(?P<number>(?:0x[0-9a-f]+|\d+(?:\.\d+)?)(?:[kmgtp]i?b?|[KMGTP]i?B?|m?s)?(?![^\W_]))"
    r"|(?P<word>[^\W_]+)"
    r"""|(?P<mark>[-+%\s:.,;=_*^|/'"`()[\]{}<>]+)"""
    r"|."
)


def blank_message(text: str) -> str:
    lines = [_blank_line(_stated(line)) for line in text.splitlines()]
    return re.sub(f"(?m)^{BLANK}(?:\n+{BLANK}$)+", BLANK, "\n".join(lines))


def blank_exception_message(message: str) -> str:
    """It will be read after its type, which shows that it reports a failure."""
    return blank_message(_RAISED + message).removeprefix(_RAISED)


def _stated(line: str) -> str:
    """Cuts off what only speaks of a failure. Once blanked, it would read like the report of one."""
    prefix, body = mentions.without_prefix(line)
    if mentions.is_code(body):
        return BLANK
    length = len(mentions.stated_part(body.lower()))
    return prefix + (body if length >= len(body) else body[:length] + BLANK)


def _blank_line(line: str) -> str:
    """Keeps each stretch of known words that has a telling one among them."""
    pieces = list(_PIECE.finditer(line))
    words = [piece for piece in pieces if not piece["mark"]]
    around = zip(["", *(word[0] for word in words)], words, [*(word[0] for word in words[1:]), ""], strict=False)
    unknown = {word.start() for before, word, after in around if not _is_known(before, word, after)}
    stretches: list[list[re.Match[str]]] = [[]]
    for piece in pieces:
        if piece.start() in unknown:
            stretches.append([])
        else:
            stretches[-1].append(piece)
    if not any(_is_telling(word) for word in words):
        return BLANK if line.strip() else ""
    kept = ["".join(piece[0] for piece in stretch) if any(map(_is_telling, stretch)) else "" for stretch in stretches]
    return re.sub(f"{BLANK}+", BLANK, BLANK.join(kept))


def _is_telling(piece: re.Match[str]) -> bool:
    return bool(piece["whole"]) or piece[0].lower() in TELLING_WORDS


def _is_known(before: str, piece: re.Match[str], after: str) -> bool:
    if piece["number"]:
        return len(piece[0]) <= SHORT_NUMBER or before.lower() in BEFORE_A_NUMBER or after.lower() in AFTER_A_NUMBER
    word = piece[0].lower()
    return _is_telling(piece) or word in FILLERS or (word in AFTER_A_NUMBER and before[:1].isdigit())
