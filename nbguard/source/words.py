"""The words that a script is written with. A comment has none, and a string counts only as a whole."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator

from .names import bound_by
from .script import Script


def imported_parts(script: Script) -> Iterator[str]:
    for node in ast.walk(script.tree):
        match node:
            case ast.ImportFrom(str(name)) | ast.alias(name):
                yield from name.split(".")


def words_of(script: Script) -> Iterator[str]:
    yield from imported_parts(script)
    for node in ast.walk(script.tree):
        match node:
            case ast.Name(word) | ast.Attribute(_, word) | ast.keyword(str(word)) | ast.Constant(str(word)):
                yield str(word)
            case _ if name := bound_by(node):
                yield name
    for line in script.shell_lines:
        yield from re.findall(r"\w+", line.text)
