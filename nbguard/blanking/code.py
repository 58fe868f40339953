"""Blanks the string literals, comments and shell arguments of a cell or a script. Every line keeps its number."""

from __future__ import annotations

import keyword
import re
from collections.abc import Callable

from . import BLANK
from .commands import blank_command
from .known_words import KNOWN_STRINGS

MAX_NESTING = 5  # of strings in the fields of f-strings
IsHarmless = Callable[[str], bool]  # of a literal or a comment, as it is written

_STRING_START = r"""(?P<prefix>(?<!\w)[rRbBuUfFtT]{1,2})?(?P<quote>'''|\"\"\"|'|")"""
_ESCAPE = r"!(?!=)|%(?=%|[A-Za-z_]\w*(?!\S))|(?<!.)[,;/](?=\w)"
_MAGIC = rf"(?P<before>^[ \t]*|(?<![=!<>])=[ \t]*)(?P<magic>(?:{_ESCAPE})(?:.*\\\n)*.*)"
_TOKEN = re.compile(rf"(?P<comment>#.*)|{_STRING_START}|{_MAGIC}", re.MULTILINE)
_IN_FIELD = re.compile(rf"{_STRING_START}|[][(){{}}:#]|![rsa](?=[:}}])")
_CELL_MAGIC = re.compile(r"(\s*)%%(\w+)(.*)")
_RUN_THEIR_BODY = ("guard", "time", "timeit", "prun", "capture")
_TAKES_CODE = re.compile(r"%(?:time|timeit|prun) +")
_TWO_NAMES = re.compile(r"(?<![\w.])(?=(\w+)[ \t]+(\w+))")
_KEYWORDS = {*keyword.kwlist, "match", "case", "type", "time", "timeit", "prun"}


def blank_code(text: str, is_harmless: IsHarmless = lambda written: False) -> str:
    if "get_ipython()" in text:
        from ..ipython_syntax import as_typed  # it imports ast, which a recorder seldom needs

        text = as_typed(text)
    if not (magic := _CELL_MAGIC.match(text)):
        return _blank_python(text, is_harmless)
    space, name, arguments = magic.groups()
    body = text[magic.end() :]
    is_python = name in _RUN_THEIR_BODY or (name in ("writefile", "file") and re.search(r"\.py\b", arguments))
    head = f"%%{name}{arguments}" if name == "guard" else "%%" + blank_command(name + arguments)
    return space + head + (blank_code(body, is_harmless) if is_python else _blank_lines(body))


def blank_line(line: str) -> str:
    """One line by itself. Where it begins or ends a longer string, nothing tells which part of it is code."""
    return BLANK if line.count('"""') % 2 or line.count("'''") % 2 else blank_code(line)


def _blank_lines(text: str) -> str:
    return re.sub(r"\S.*", BLANK, text)


def _blank_python(text: str, is_harmless: IsHarmless) -> str:
    pieces, done = [], 0
    while token := _TOKEN.search(text, done):
        pieces.append(_blank_prose(text[done : token.start()]))
        if token["quote"]:
            blanked, done = _read_string(text, token)
        elif token["comment"]:
            blanked, done = f"# {BLANK}", token.end()
        else:
            blanked, done = token["before"] + _blank_magic(token["magic"]), token.end()
        written = text[token.start() : done]
        pieces.append(written if not token["magic"] and is_harmless(written) else blanked)
    return "".join(pieces) + _blank_prose(text[done:])


def _blank_prose(code: str) -> str:
    """Two names in a row are no Python, but a magic without its `%`, or text. The rest of that line goes."""

    def cut(line: re.Match[str]) -> str:
        is_prose = any(not _KEYWORDS.intersection(names) for names in _TWO_NAMES.findall(line[0]))
        return re.sub(r"^(\s*[A-Za-z_]*).*", rf"\1 {BLANK}", line[0]) if is_prose else line[0]

    return re.sub(r".*\w[ \t]+\w.*", cut, code) if _TWO_NAMES.search(code) else code


def _blank_magic(line: str) -> str:
    if timed := _TAKES_CODE.match(line):
        return timed[0] + blank_code(line[timed.end() :])
    if line.startswith(("%guard", "%%guard", "%load_ext ")):
        return line
    escape = line[: len(line) - len(line.lstrip("!%,;/"))]
    return escape + blank_command(line[len(escape) :]) + " \\\n" * line.count("\n")


def _read_string(text: str, start: re.Match[str], nesting: int = 0) -> tuple[str, int]:
    """The blanked literal, and where it ends. An f-string keeps the code of its fields."""
    prefix, quote = start["prefix"] or "", start["quote"]
    ends = [re.escape(quote), r"\\N\{[\w -]*\}", r"\\[^{]", *([r"\n"] if len(quote) == 1 else [])]
    has_fields = set(prefix.lower()) & {"f", "t"} and nesting < MAX_NESTING
    stop = re.compile("|".join([*ends, r"\{\{?"] if has_fields else ends))
    fields, at, closing = [], start.end(), ""
    while not closing:
        found = stop.search(text, at)
        if found is None or found[0] == "\n":  # it was never closed
            at = found.start() if found else len(text)
            break
        at, closing = found.end(), quote if found[0] == quote else ""
        if found[0] == "{":
            code, at = _read_field(text, at, nesting)
            fields.append(f"{{{code}}}" if code.strip() else "")
    body = text[start.end() : at - len(closing)]
    if body in KNOWN_STRINGS or not body:
        return text[start.start() : at], at
    line_ends = ("\n" if len(quote) == 3 else "\\\n") * body.count("\n")
    prefix = prefix.strip("bB")  # a bytes literal may hold only ASCII, and blanked code must still parse
    return f"{prefix}{quote}{BLANK}{''.join(fields)}{line_ends}{closing}", at


def _read_field(text: str, at: int, nesting: int) -> tuple[str, int]:
    """The expression of an f-string's field on one line, and where it ends. What follows it counts as text again."""
    code, depth = "", 0
    while token := _IN_FIELD.search(text, at):
        code += text[at : token.start()]
        if token["quote"]:
            inner, at = _read_string(text, token, nesting + 1)
            code += inner.replace("\\\n", "")
        elif token[0] == "#" or (depth == 0 and token[0][0] in ")]}:!"):
            return _blank_prose(" ".join(code.split())), token.start()
        else:
            depth += (token[0] in "([{") - (token[0] in ")]}")
            code, at = code + token[0], token.end()
    return "", at
