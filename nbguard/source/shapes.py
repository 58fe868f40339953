"""What the form of an expression says about the shape of the array that it makes."""

from __future__ import annotations

import ast

from .calls import method
from .code import Code

_PRODUCTS = ("dot", "matmul", "mm")


def pairs_rows(code: Code[ast.AST]) -> bool:
    """Whether it has a value for every pair of rows, as `a @ b.T` and `a[:, None] - b` have."""
    match code.node:
        case ast.BinOp(_, ast.MatMult(), right):
            return _is_transposed(right)
        case ast.BinOp(left, ast.Mult() | ast.Div(), right):  # `weights[:, None] * X` only scales the rows
            return _has_new_axis(left) and _has_new_axis(right)
        case ast.BinOp(left, _, right) | ast.Compare(left, [_], [right]):
            return _has_new_axis(left) or _has_new_axis(right)
        case ast.Call(_, [*_, right]) as call:
            return method(call) in _PRODUCTS and _is_transposed(right)
    return False


def first_operand(code: Code[ast.AST]) -> str | None:
    """The variable that comes first in an operation or a call, as `a` does in `a[:, None] - b` and `cdist(a, b)`."""
    node = code.node
    match node:
        case ast.BinOp(first) | ast.Compare(first):
            node = first
        case ast.Call(ast.Attribute(first, name), [_]) if name in _PRODUCTS:
            node = first
        case ast.Call(_, [first, *_]):
            node = first
    if isinstance(node, ast.Subscript):
        node = node.value
    return node.id if isinstance(node, ast.Name) else None


def _is_transposed(node: ast.AST) -> bool:
    return getattr(node, "attr", "") == "T" or method(node) in ("t", "transpose")


def _has_new_axis(node: ast.AST) -> bool:
    match node:
        case ast.Subscript(_, ast.Tuple([ast.Slice(), ast.Constant(None) | ast.Attribute(attr="newaxis"), *_])):
            return True
        case ast.Subscript(_, ast.Tuple([ast.Constant(None) | ast.Attribute(attr="newaxis"), *_])):
            return True
    return False


def is_a_window(code: Code[ast.Subscript]) -> bool:
    """Whether it is a slice whose two ends move with one variable, as `series[i : i + width]` is."""
    match code.node.slice:
        case ast.Slice(ast.expr() as lower, ast.expr() as upper) | ast.Tuple(
            [ast.Slice(ast.expr() as lower, ast.expr() as upper), *_]
        ):
            ends = [{name.text for name in code.at(end).under(ast.Name)} for end in (lower, upper)]
            return bool(ends[0] & ends[1])
    return False
