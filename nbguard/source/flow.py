"""Follows a value through variables, containers, calls and returns, to tell what may later be done with it.

Every answer errs towards "it may": a branch counts as taken, and a method as any of the user's with that name.
"""

from __future__ import annotations

import ast
import re
from collections.abc import Callable, Iterator
from typing import cast

from .code import Code
from .names import Comprehension, Function
from .program import Program

MAX_PLACES = 3000
_ADDS = ("append", "appendleft", "extend", "add", "insert", "put", "setdefault", "update")
_NUMBERS = re.compile(r"item|tolist|numpy|detach|data|shape|size|ndim|dtype|device|numel|len|int|float|str|print|range")
_VIEWS = re.compile(
    r"T|values|data|flat|real|i?loc|i?at|reshape|ravel|view|(?:un)?squeeze|transpose|permute|swapaxes|flatten|split"
    r"|array_split|chunk|unbind|detach|numpy|to_numpy|cpu|to|float|contiguous|as(?:any|contiguous)?array|as_tensor"
    r"|from_numpy|DataFrame|Series|items|get|pop|enumerate|zip|list|tuple|iter|next|reversed|sorted|tqdm"
)
_WRITING_METHODS = re.compile(
    r"[a-z]\w*[a-z]_|sort|fill|put|resize|partition|itemset|append|extend|insert|pop\w*|remove|clear|reverse|update"
    r"|add|discard|setdefault|fit\w*|partial_fit|train|parameters|load_state_dict|shuffle"
)
_WRITING_FUNCTIONS = re.compile(r"shuffle|copyto|fill_diagonal|put\w*|place|setattr|heap\w+|[a-z]\w*[a-z]_")
_DIFFERENTIATES = re.compile(r"(?:manual_)?backward|grad|scale")
# What Lightning and Trainer call, and then differentiate the result of.
_LOSS_METHODS = ("training_step", "compute_loss", "forward")

Passes = Callable[[str], bool]  # whether the result of an attribute or a call of this name still carries the value


def _last_name(node: ast.AST) -> str:
    return node.attr if isinstance(node, ast.Attribute) else node.id if isinstance(node, ast.Name) else ""


def parameter(function: Code[Function], call: ast.Call, argument: ast.AST) -> list[Code[ast.AST]]:
    """The parameters that may receive an argument or a keyword of the call."""
    spec = function.node.args
    static = any(_last_name(each) == "staticmethod" for each in function.node.decorator_list)
    by_place = [*spec.posonlyargs, *spec.args][isinstance(function.parent.node, ast.ClassDef) and not static :]
    every = [*by_place, *spec.kwonlyargs, *filter(None, [spec.vararg, spec.kwarg])]
    found = []
    if isinstance(argument, ast.keyword):
        found = [each for each in every if each.arg == argument.arg]
    elif not any(isinstance(each, ast.Starred) for each in call.args):
        found = [each for each, given in zip(by_place, call.args, strict=False) if given is argument]
    return [function.at(each) for each in found or every]


def _functions(program: Program, callee: Code[ast.expr]) -> Iterator[Code[Function]]:
    """Those that a call may enter: a class's constructor, and the `forward` of one of its instances."""
    made = program.value_of(callee)
    of_instance = program.definitions(made.at(made.node.func)) if isinstance(made.node, ast.Call) else []
    for definition in (*program.definitions(callee), *of_instance):
        wanted = ("forward", "__call__") if definition in of_instance else ("__init__",)
        for node in definition.node.body if isinstance(definition.node, ast.ClassDef) else [definition.node]:
            if isinstance(node, Function) and (node is definition.node or node.name in wanted):
                yield definition.at(node)


def _stored_in(program: Program, target: Code[ast.AST]) -> Iterator[Code[ast.AST]]:
    match target.node:
        case ast.Tuple(parts) | ast.List(parts):
            for part in parts:
                yield from _stored_in(program, target.at(part))
        case ast.Subscript(inner) | ast.Starred(inner):
            yield from _stored_in(program, target.at(inner))
        case _:
            yield from program.reads(target)


def _unpacked(program: Program, returned: Code[ast.AST], index: int) -> list[Code[ast.AST]]:
    """Where one part of a returned tuple goes, if each caller unpacks it."""
    function, parts = returned.function, list(ast.iter_child_nodes(returned.node))[:-1]
    targets: list[Code[ast.AST]] = []
    for call in program.callers(function) if function and isinstance(returned.parent.node, ast.Return) else ():
        match call.parent.node:
            case ast.Assign([ast.Tuple(names)]) if len(names) == len(parts):
                if any(isinstance(each, ast.Starred) for each in (*names, *parts)):
                    return []
                targets.append(call.at(names[index]))
            case _:
                return []
    return targets


def _next_places(program: Program, place: Code[ast.AST], passes: Passes, computes: bool) -> Iterator[Code[ast.AST]]:
    parent, node = place.parent, place.node
    match parent.node:
        case ast.Assign(targets, value) if value is node:
            yield from (read for target in targets for read in _stored_in(program, place.at(target)))
        case ast.AugAssign(target, _, value) if value is node:
            yield from _stored_in(program, place.at(target)) if computes else ()
        case ast.AnnAssign(target) | ast.NamedExpr(target) | ast.For(target) | ast.comprehension(target):
            yield from _stored_in(program, place.at(target))
            yield from [parent] * isinstance(parent.node, ast.NamedExpr)
        case ast.Return() | ast.Yield() | ast.YieldFrom():
            yield from program.callers(place.function) if place.function else ()
        case ast.Attribute(_, name):
            yield from [parent] * passes(name)
        case ast.Subscript(value):
            yield from [parent] * (value is node)
        case ast.Call(function) if function is node:
            yield parent
        case ast.Call() | ast.keyword():
            yield from _through_call(program, place, passes)
        case ast.BinOp() | ast.UnaryOp():
            yield from [parent] * computes
        case ast.Tuple(parts) if unpacked := _unpacked(program, parent, parts.index(cast(ast.expr, node))):
            yield from (read for target in unpacked for read in _stored_in(program, target))
        case ast.Tuple() | ast.List() | ast.Dict() | ast.Starred() | ast.IfExp() | ast.BoolOp() | ast.Await():
            yield parent
        case other if isinstance(other, Comprehension):
            yield parent


def _call_around(place: Code[ast.AST]) -> tuple[Code[ast.Call], ast.AST] | None:
    """The call that it is an argument of, and that argument or keyword."""
    argument = place.parent if isinstance(place.parent.node, ast.keyword) else place
    call = argument.parent.node
    return (place.at(call), argument.node) if isinstance(call, ast.Call) and call.func is not place.node else None


def _through_call(program: Program, place: Code[ast.AST], passes: Passes) -> Iterator[Code[ast.AST]]:
    if (found := _call_around(place)) is None:
        return
    call, argument = found
    for function in _functions(program, call.at(call.node.func)):
        yield from (read for each in parameter(function, call.node, argument) for read in program.reads(each))
    name = _last_name(call.node.func)
    if name in _ADDS and call.receiver:
        yield from _stored_in(program, call.receiver)
    if passes(name):
        yield call


def _follow(program: Program, start: Code[ast.AST], passes: Passes, computes: bool) -> list[Code[ast.AST]] | None:
    places = list(dict.fromkeys([start, *program.reads(start)]))
    seen = set(places)
    for place in places:
        fresh = [each for each in dict.fromkeys(_next_places(program, place, passes, computes)) if each not in seen]
        seen.update(fresh)
        places += fresh
        if len(places) > MAX_PLACES:
            return None
    return places


def aliases(program: Program, start: Code[ast.AST]) -> list[Code[ast.AST]] | None:
    """The expressions that may be it, a view of it or a container of it. None if they are too many to tell."""
    return _follow(program, start, lambda name: bool(_VIEWS.fullmatch(name)), computes=False)


def derived(program: Program, start: Code[ast.AST]) -> list[Code[ast.AST]] | None:
    """The expressions that may be computed from it, short of plain numbers. None if they are too many to tell."""
    return _follow(program, start, lambda name: not _NUMBERS.fullmatch(name), computes=True)


def writes(place: Code[ast.AST]) -> bool:
    """Whether the code around this expression changes it in place."""
    match place.parent.node, place.parent.parent.node:
        case ast.AugAssign(target), _ if target is place.node:
            return True
        case ast.Subscript(value, _, ast.Store() | ast.Del()) | ast.Attribute(value, _, ast.Store() | ast.Del()), _:
            return value is place.node
        case ast.Attribute(_, method), ast.Call(function, _, keywords) if function is place.parent.node:
            return bool(_WRITING_METHODS.fullmatch(method)) or any(each.arg == "inplace" for each in keywords)
        case ast.keyword("out"), _:
            return True
        case ast.Call(function, [first, *_], keywords), _ if first is place.node:
            in_place = any(re.match(r"inplace|copy|overwrite", each.arg or "") for each in keywords)
            return in_place or bool(_WRITING_FUNCTIONS.fullmatch(_last_name(function)))
    return False


def may_be_written(program: Program, start: Code[ast.AST]) -> bool:
    places = aliases(program, start)
    return places is None or any(map(writes, places))


def may_be_differentiated(program: Program, start: Code[ast.AST]) -> bool:
    """Whether gradients may be taken of anything that is computed from it."""
    places = derived(program, start)
    for place in places or ():
        call = _call_around(place)
        names = (_last_name(place.parent.node), _last_name(call[0].node.func) if call else "")
        function = place.function if isinstance(place.parent.node, ast.Return) else None
        if any(map(_DIFFERENTIATES.fullmatch, names)) or (function and function.node.name in _LOSS_METHODS):
            return True
    return places is None
