"""IPython's own syntax: where it stands in a cell, and how it was typed before IPython turned it into calls.

IPython's transformer is not used: it keeps no positions, and importing it would slow every report.
"""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from typing import NamedTuple

_RUN_THEIR_BODY = ("time", "timeit", "prun", "capture", "guard")
_CELL_MAGIC = re.compile(r"\s*%%(\w+)(.*)\n?")
_ESCAPED = re.compile(r"[ \t]*([!%?,;/](?:.*\\\n)*.*)")
_TOKEN = re.compile(
    r"""#.*|'''(?:\\.|\\\n|[^\\])*?(?:'''|\Z)|\"\"\"(?:\\.|\\\n|[^\\])*?(?:\"\"\"|\Z)"""
    r"""|'(?:\\.|\\\n|[^'\\\n])*'?|"(?:\\.|\\\n|[^"\\\n])*"?|\\\n|[-+*/%&|^<>=!:@]=|=[ \t]*|[][(){}\n]|\?(?=[ \t]*$)""",
    re.MULTILINE,
)
_INDENT = re.compile(r"[ \t]*")
_CALL = re.compile(r"get_ipython\(\)\.(system|getoutput|run_line_magic|run_cell_magic)\((['\"].*['\"])\)")


class Line(NamedTuple):
    """A logical line, split where a magic may begin: after the indentation, or after an assignment's `=`."""

    head: str
    rest: str
    is_magic: bool  # or a shell command, or a request for help


class CellMagic(NamedTuple):
    name: str
    arguments: str
    line: int


def logical_lines(text: str) -> Iterator[Line]:
    """Joined by newlines they give the text again."""
    start = 0
    while start <= len(text):
        split, end, is_magic = _scan(text, start)
        yield Line(text[start:split], text[split:end], is_magic)
        start = end + 1


def _scan(text: str, start: int) -> tuple[int, int, bool]:
    if escaped := _ESCAPED.match(text, start):
        return *escaped.span(1), True
    depth, indent = 0, next(_INDENT.finditer(text, start)).end()
    value, asks_help = None, False
    for token in _TOKEN.finditer(text, start):
        depth = max(0, depth + (token[0] in "([{") - (token[0] in ")]}"))
        if depth:
            continue
        if token[0] == "\n":
            return indent if asks_help else value or indent, token.start(), asks_help
        asks_help = token[0] == "?"
        if value is None and token[0].rstrip() == "=":
            value = token.end()
            if escaped := _ESCAPED.match(text, value):
                return *escaped.span(1), True
    return indent if asks_help else value or indent, len(text), asks_help


def cell_magics(typed: str) -> list[CellMagic]:
    """Those stacked at the top of a cell. The body of one that does not run it as a cell is only text."""
    found: list[CellMagic] = []
    end = 0
    while (not found or found[-1].name in _RUN_THEIR_BODY) and (magic := _CELL_MAGIC.match(typed, end)):
        found.append(CellMagic(magic[1], magic[2].strip(), typed.count("\n", 0, magic.start(1)) + 1))
        end = magic.end()
    return found


def runs_in_kernel(typed: str) -> bool:
    return all(magic.name in _RUN_THEIR_BODY for magic in cell_magics(typed))


def written_script(typed: str) -> str | None:
    """The Python file that a `%%writefile` cell writes or adds to."""
    match cell_magics(typed):
        case [*_, CellMagic("writefile" | "file", arguments)]:
            path = re.sub(r"^(-a|--append) +| +(-a|--append)$", "", arguments).strip("'\"")
            return path if path.endswith(".py") else None
    return None


@lru_cache(maxsize=1024)
def as_typed(text: str) -> str:
    """Undo IPython's transformation. Lines keep their numbers, and a cell magic's body gets its lines back."""
    text = re.sub(r"\r\n?", "\n", text)
    if "get_ipython()" not in text or not runs_in_kernel(text):
        return text
    lines = list(logical_lines(text))
    last = max((index for index, line in enumerate(lines) if line.rest), default=0)
    typed: list[str] = []
    at_top = True
    for index, (head, rest, _) in enumerate(lines):
        match _magic_call(rest):
            case ["run_cell_magic", name, arguments, body] if at_top and index == last and not head:
                return "\n".join([*typed, f"%%{name} {arguments}".rstrip(), body])
            case ["run_line_magic", "guard", arguments] if at_top and arguments.partition(" ")[0] == "cell":
                rest = f"%%guard{arguments.removeprefix('cell')}"  # see notebook/cells.py
            case ["run_line_magic", name, arguments] if _fits_a_line(arguments):
                rest = f"%{name} {arguments}".rstrip()
            case ["system", command] if _fits_a_line(command) and not head.strip():
                rest = f"!{command}"
            case ["getoutput", command] if _fits_a_line(command):
                rest = f"!{command}" if head.strip() else f"!!{command}"
        typed.append(head + rest)
        at_top &= not rest or rest.startswith("%%guard")
    return "\n".join(typed)


def _magic_call(code: str) -> list[str]:
    """The shell's method, then its arguments."""
    with suppress(SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        if call := _CALL.fullmatch(code):
            arguments = ast.literal_eval(f"[{call[2]}]")
            return [call[1], *arguments] if all(isinstance(argument, str) for argument in arguments) else []
    return []


def _fits_a_line(text: str) -> bool:
    return not re.search(r"[\r\n]|\\\s*$", text)
