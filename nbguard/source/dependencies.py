"""Which earlier cells a cell depends on: those that make or change the names that it uses, and so on back."""

from __future__ import annotations

import ast
import builtins
import re
import sys
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

from ..ipython_syntax import as_typed, written_script
from .names import Definition, bound_by, declared_global, global_reads
from .parser import parse
from .saved_code import same_path
from .syntax import kernel_statements

MAX_TOTAL_CHARS = 300_000


class _Statement(NamedTuple):
    reads: frozenset[str]
    makes: frozenset[str]  # binds or deletes
    changes: frozenset[str]  # assigns into, calls a method of, or passes to a call for its effect
    imports: frozenset[str]
    defines: bool  # what it reads is looked up when it is called, so perhaps in a later cell


def _root(node: ast.AST) -> str | None:
    while isinstance(node, ast.Attribute | ast.Subscript | ast.Call | ast.Starred):
        node = node.func if isinstance(node, ast.Call) else node.value
    return node.id if isinstance(node, ast.Name) else None


def _top_level(node: ast.AST) -> Iterator[ast.AST]:
    """The nodes that run with the statement, and bind its cell's names."""
    yield node
    if not isinstance(node, Definition | ast.Lambda | ast.comprehension):
        for child in ast.iter_child_nodes(node):
            yield from _top_level(child)


def _describe(statement: ast.stmt) -> _Statement:
    makes, changes, imports = set[str | None](), set[str | None](), set[str | None]()
    for node in _top_level(statement):
        (imports if isinstance(node, ast.alias) else makes).add(bound_by(node))
        match node:
            case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
                makes |= declared_global(node)
            case ast.Attribute(ctx=ast.Store() | ast.Del()) | ast.Subscript(ctx=ast.Store() | ast.Del()):
                changes.add(_root(node))
            case ast.Expr(ast.Call(function, arguments)) if _root(function) not in vars(builtins):
                changes |= {_root(function) if isinstance(function, ast.Attribute) else None, *map(_root, arguments)}
    defines = any(isinstance(node, Definition | ast.Lambda) for node in _top_level(statement))
    names = (frozenset(filter(None, found)) for found in (makes | imports, changes, imports))
    return _Statement(frozenset(global_reads(statement)), *names, defines)  # type: ignore[call-arg,arg-type]


@lru_cache(maxsize=1024)
def _statements(text: str) -> tuple[_Statement, ...]:
    return tuple(map(_describe, kernel_statements(text)))


def _scripts_named(cell: str) -> set[str]:
    """By path, after `python -m`, or in an import."""
    text = re.sub(r"(?m)(^|\s)#.*", "", as_typed(cell))
    modules: list[str] = re.findall(r"\s-m +([\w.]+)", text)
    for node in ast.walk(parse(cell)):
        match node:
            case ast.Import(names):
                modules += [alias.name for alias in names]
            case ast.ImportFrom(str(module), names):
                modules += [module, *(f"{module}.{alias.name}" for alias in names)]
    paths = {word for word in re.findall(r"[\w./-]+", text) if word.endswith(".py")}
    return paths | {module.replace(".", "/") + ".py" for module in modules}


def cells_writing(cell: str, earlier: Sequence[str]) -> list[int]:
    """Positions in `earlier` of the latest `%%writefile` cell of each script that the cell names."""
    latest = {path: index for index, text in enumerate(earlier) if (path := written_script(as_typed(text)))}
    named = _scripts_named(cell) if latest else set()
    return sorted(index for path, index in latest.items() if any(same_path(path, name) for name in named))


def cells_needed(cell: str, earlier: Sequence[str]) -> list[int]:
    """Positions in `earlier`. A cell that only uses or configures the same library, as a login does, is left out."""
    cells = [_statements(text) for text in earlier]
    libraries = {name for statements in cells for statement in statements for name in statement.imports}
    last_import = {name: index for index, statements in enumerate(cells) for s in statements for name in s.imports}
    wanted: dict[str, int] = {}  # each name, with the last cell whose doings with it matter
    bound: set[str] = set()
    for statement in _statements(cell):
        wanted |= dict.fromkeys(statement.reads - bound, sys.maxsize)
        bound |= statement.imports
    needed: set[tuple[int, int]] = set()
    count = -1
    while len(needed) > count:
        count = len(needed)
        for index, statements in reversed(list(enumerate(cells))):
            for position, statement in reversed(list(enumerate(statements))):
                names = (statement.makes - statement.imports) | (statement.changes - libraries)
                names |= {name for name in statement.imports if last_import[name] == index}
                if (index, position) not in needed and any(wanted.get(name, -1) >= index for name in names):
                    needed.add((index, position))
                    until = sys.maxsize if statement.defines or statement.imports else index
                    for name in statement.reads:
                        wanted[name] = max(wanted.get(name, -1), sys.maxsize if name in libraries else until)
    return sorted({index for index, _ in needed})


def cells_to_save(cell: str, earlier: Sequence[str]) -> list[int]:
    """Positions in `earlier` of all that a report on the cell needs. Of too much text, the oldest is left out."""
    needed = sorted({*cells_needed(cell, earlier), *cells_writing(cell, earlier)})
    while sum(len(earlier[index]) for index in needed) > MAX_TOTAL_CHARS:
        del needed[0]
    return needed
