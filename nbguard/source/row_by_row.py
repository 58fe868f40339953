"""Whether the function of a batched `map` gives the same rows for any batch size."""

from __future__ import annotations

import ast
import re

from .calls import method
from .code import Code
from .effects import draws_random
from .program import Program

_KEEP_ROWS = ("zip", "list", "tuple", "stack", "array", "asarray", "tensor")
_MAY_VARY = r".*\.(?:get|findall|loads)|builtins\.(?:max|min)"  # None or a value; no item or some; 0 or 0.5
_PER_ROW = r"(?:Tokenizer|Processor|Extractor)\w*(?:\.from_pretrained)?\(\)"


def is_row_by_row(program: Program, call: Code[ast.Call]) -> bool:
    """True only if the batch, its columns and every list made from them are just looped over, stored or returned."""
    given = call.argument("function", 0)
    if given is None or call.argument("drop_last_batch") or call.argument("input_columns"):
        return False
    value = program.value_of(given)
    functions = [value] if isinstance(value.node, ast.Lambda) else program.definitions(given)
    if len(functions) != 1 or not isinstance(node := functions[0].node, ast.Lambda | ast.FunctionDef):
        return False
    function = functions[0].at(node)
    lists = [each for each in function.under(ast.List) if not each.node.elts and not each.loops]
    inputs = [read for parameter in node.args.args[:1] for read in program.reads(function.at(parameter))]
    seen: set[Code[ast.AST]] = set()
    is_plain = all(_keeps_rows(program, each, seen) for each in (*inputs, *lists))
    carries = any(_is_carried(program, each) for each in function.under(ast.AugAssign))
    return is_plain and not carries and not draws_random(program, function)


def _is_carried(program: Program, update: Code[ast.AugAssign]) -> bool:
    """A total that runs on from row to row."""
    bindings = program.bindings(update.at(update.node.target))
    return any(not each.loops for each in bindings)


def _keeps_rows(program: Program, rows: Code[ast.AST], seen: set[Code[ast.AST]]) -> bool:
    if rows in seen:
        return True
    seen.add(rows)
    parent = rows.parent
    match parent.node:
        case ast.Return() | ast.Lambda() | ast.For() | ast.Assign([ast.Subscript()]) | ast.Attribute(_, "append"):
            return True
        case ast.Subscript(_, ast.Constant(str()), ast.Store()):
            return True
        case ast.Assign([ast.Name() as target]):
            return all(_keeps_rows(program, read, seen) for read in program.reads(rows.at(target)))
        case ast.comprehension():
            return _keeps_rows(program, parent.parent, seen)
        case ast.Dict() | ast.Subscript(_, ast.Constant(str())) | ast.Attribute(_, "input_values" | "input_features"):
            return _keeps_rows(program, parent, seen)
        case ast.Call() if method(parent.node) in _KEEP_ROWS or _pads_alike(program, parent.at(parent.node)):
            return _keeps_rows(program, parent, seen)
    return False


def _pads_alike(program: Program, call: Code[ast.Call]) -> bool:
    """A tokenizer or a processor that does not pad to the batch's longest."""
    padding = call.argument("padding")
    is_fixed = padding is None or program.constant(padding) in (False, "max_length", "do_not_pad")
    has_options = any(each.arg in (None, "return_overflowing_tokens") for each in call.node.keywords)
    return bool(re.search(_PER_ROW, program.callee(call))) and is_fixed and not has_options


def has_uniform_types(program: Program, function: Code[ast.expr]) -> bool:
    """Whether nothing in it chooses between values. A column's type is taken from the first rows that are written."""
    bodies = list(program.reached_from(function, values=False))
    nodes = [node for body in bodies for node in ast.walk(body.node)]
    chooses = any(
        isinstance(node, ast.If | ast.IfExp | ast.BoolOp | ast.Try) or getattr(node, "ifs", 0) for node in nodes
    )
    may_vary = any(program.calls(_MAY_VARY, body) for body in bodies)
    return any(isinstance(node, ast.FunctionDef | ast.Lambda) for node in nodes) and not (chooses or may_vary)
