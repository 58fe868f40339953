"""Reads the user's source for what measurements cannot show: who keeps a value, and which names a cell uses."""

from __future__ import annotations

import ast
import re
import warnings
from collections.abc import Iterable
from functools import lru_cache

_LOOPS = (ast.For, ast.AsyncFor, ast.While)
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_STORES = ("append", "appendleft", "extend", "add", "update", "insert", "put", "setdefault")


@lru_cache(maxsize=64)
def parse(text: str) -> ast.Module:
    """The syntax tree, without IPython's own lines. It is empty where the text is not Python."""
    for attempt in (text, re.sub(r"(?m)^([ \t]*)(\w+ *= *)?[%!].*$", r"\1pass", text)):
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                return ast.parse(attempt[:200_000])
        except (SyntaxError, ValueError, RecursionError, MemoryError):
            continue
    return ast.Module([], [])


def enclosing(text: str, line: int) -> list[ast.stmt]:
    """The statements that contain a line, outermost first."""
    statements = (node for node in ast.walk(parse(text)) if isinstance(node, ast.stmt))
    return [node for node in statements if node.lineno <= line <= (node.end_lineno or node.lineno)]


def loops_around(text: str, line: int) -> list[ast.For | ast.AsyncFor | ast.While]:
    return [node for node in enclosing(text, line) if isinstance(node, _LOOPS)]


def lines_of(text: str, node: ast.stmt) -> str:
    return "\n".join(text.split("\n")[node.lineno - 1 : node.end_lineno])


def _names(node: ast.AST, context: type) -> set[str]:
    return {name.id for name in ast.walk(node) if isinstance(name, ast.Name) and isinstance(name.ctx, context)}


def stored_names(node: ast.stmt) -> set[str] | None:
    """The names that a statement puts into something longer-lived, or None if it stores nothing."""
    match node:
        case ast.Expr(ast.Call(ast.Attribute(attr=method)) as call) if method in _STORES:
            return {name for argument in call.args for name in _names(argument, ast.Load)}
        case ast.AugAssign(op=ast.Add()) | ast.Assign(targets=[ast.Subscript()]):
            return _names(node.value, ast.Load)
        case ast.Assign(targets=[ast.Name(name)]) if name in _names(node.value, ast.Load):
            joins = isinstance(node.value, ast.BinOp) or re.search(r"cat|stack|append", ast.dump(node.value)[:200])
            return _names(node.value, ast.Load) - {name} if joins else None
    return None


def keeper_line(text: str, line: int) -> int | None:
    """The line that keeps what this line made, pass after pass of their loop."""
    around = enclosing(text, line)
    scope = next((node for node in reversed(around) if isinstance(node, (*_LOOPS, *_DEFINITIONS))), None)
    if scope is None:
        return None
    if stored_names(around[-1]) is not None and not isinstance(around[-1], ast.AugAssign):
        return line
    made = _names(around[-1].target if isinstance(around[-1], ast.For) else around[-1], ast.Store)
    later = sorted((n for n in ast.walk(scope) if isinstance(n, ast.stmt) and n.lineno > line), key=lambda n: n.lineno)
    for node in later:
        if re.search(r"\.(item|sum|mean)\(\)\W*$|\b(float|int|len)\(", lines_of(text, node)) and "loss" not in made:
            continue  # a number is kept, not the value
        if ".item()" in lines_of(text, node):
            continue
        if made & (stored_names(node) or set()):
            return node.lineno
        if isinstance(node, ast.Assign) and made & _names(node.value, ast.Load):
            made |= _names(node, ast.Store)
    return line if stored_names(around[-1]) is not None else None


def names_read(cell: str, earlier: Iterable[str]) -> set[str]:
    """The names whose earlier values a cell uses, also through functions and objects that other cells made."""
    read: set[str] = set()
    bound: set[str] = set()
    for node in parse(cell).body:
        read |= _names(node, ast.Load) - bound
        bound |= _names(node, ast.Store) if isinstance(node, ast.Assign) else set()
    uses: dict[str, set[str]] = {}
    for node in (node for text in earlier for node in parse(text).body):
        match node:
            case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
                uses[node.name] = _names(node, ast.Load) - _names(node, ast.Store)
            case ast.Assign([ast.Name(name)], ast.Call(ast.Name(callee) | ast.Attribute(attr=callee))):
                if callee[:1].isupper():  # an object such as a Trainer holds on to its arguments
                    uses[name] = _names(node.value, ast.Load)
    while more := {used for name in read for used in uses.get(name, ())} - read:
        read |= more
    return read


def passes(text: str, line: int) -> int | None:
    """How often a line runs, where every loop around it is over a range of known length."""
    around = enclosing(text, line)
    loops = [node.iter if isinstance(node, ast.For) else None for node in around if isinstance(node, _LOOPS)]
    if around and not isinstance(around[-1], (*_LOOPS, *_DEFINITIONS)):
        loops += [node.iter for node in ast.walk(around[-1]) if isinstance(node, ast.comprehension)]
    count = 1
    for loop in loops:
        match loop:
            case ast.Call(ast.Name("range"), [ast.Constant(int(length))]):
                count *= length
            case _:
                return None
    return count if loops else None
