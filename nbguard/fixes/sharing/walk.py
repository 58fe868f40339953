"""Follows a worker through the user's functions, and notes which of its steps are the same in every worker."""

from __future__ import annotations

import ast
import re
from collections.abc import Collection, Iterator

from ...source.code import Code
from ...source.effects import depends_on_process, draws_random, functions_of
from ...source.names import Comprehension, Function, declared_global
from ...source.program import Program
from ...source.settings import setting_value
from ..ranks.launch import Launch
from .changes import entered, find_unsettled, last_name
from .ledger import Ledger, Place
from .models import is_load
from .steps import Kind, Scope, Step, Variable

MAX_CALL_DEPTH = 6
MAX_STEPS = 1500
_CHANGES_NOTHING_BUILT = ("lock", "main_process_first", "master_first", "zero_first", "timer", "trace", "suppress")


def walk(
    program: Program, launches: list[Launch], seen: list[Code[ast.AST]], opened: Collection[ast.AST]
) -> list[Step]:
    """`seen` is code that the workers did run. The calls in `opened` are followed even if they are alike."""
    worker = launches[0].worker
    scope = Scope(worker)
    given = [
        {name: value for name, value in each.arguments.items() if _can_repeat(program, value)} for each in launches
    ]
    alike = set(given[0]).intersection(*given)
    same = {name: given[0][name].text for name in alike if len({each[name].text for each in given}) == 1}
    ledger = Ledger(program, find_unsettled(program, worker, same), opened)
    for parameter in worker.under(ast.arg):
        if parameter.parent.node is worker.node.args:
            ledger.given(parameter, scope, parameter.node.arg in alike)
    _Walker(ledger, seen).block(worker.node.body, Place(scope, (), True))
    return ledger.steps


def _can_repeat(program: Program, argument: Code[ast.expr]) -> bool:
    """The launch's argument is worked out once more, for the builder."""
    calls = argument.under(ast.Call)
    return not any(test(program, call) for call in calls for test in (is_load, draws_random, depends_on_process))


class _Walker:
    def __init__(self, ledger: Ledger, seen: list[Code[ast.AST]]) -> None:
        self.ledger, self.program, self.seen = ledger, ledger.program, seen

    def block(self, statements: list[ast.stmt], place: Place) -> None:
        for node in statements:
            if len(self.ledger.steps) > MAX_STEPS:
                place = place._replace(certain=False)
            self._statement(place.scope.function.at(node), place)

    def _statement(self, code: Code[ast.stmt], place: Place) -> None:
        if isinstance(code.node, ast.Global | ast.Pass) or self.ledger.try_whole(code, place):
            return
        match code.node:
            case ast.For() | ast.While():
                self._loop(code.at(code.node), place)
            case ast.If(_, body, orelse):
                self._stays(code.head[0], place)
                self._branches(code, [body, orelse], place)
            case ast.With(items, body):
                for item in items:
                    self._stays(code.at(item), place)
                heads = (ast.unparse(item.context_expr).lower() for item in items)
                plain = all(any(word in head for word in _CHANGES_NOTHING_BUILT) for head in heads)
                self.block(body, place._replace(certain=place.certain and plain))
            case ast.Try(body, handlers, orelse, finalbody):
                self.block(body + orelse, place)
                for handler in handlers:
                    self.block(handler.body, place._replace(certain=False))
                self.block(finalbody, place)
            case _:
                self._stays(code, place)

    def _branches(self, code: Code[ast.stmt], branches: list[list[ast.stmt]], place: Place) -> None:
        """The parent builds without asking, so only from a branch that the workers were seen to take."""
        before = dict(place.scope.variables)
        for branch in branches:
            taken = any(code.at(node).holds(each) for node in branch for each in self.seen)
            self.block(branch, place._replace(certain=place.certain and taken))
            self.ledger.blur(code, place, before)

    def _loop(self, code: Code[ast.For | ast.While], place: Place) -> None:
        node, before = code.node, dict(place.scope.variables)
        if isinstance(node, ast.For):
            key, passes = _passes(self.program, code.at(node))
            head = self.ledger.loop(code.at(node), place, key, passes)
            if not head.alike:
                self._inside(code.at(node.iter), place)
        else:
            head = self.ledger.add(Kind.LOOP, code.at(node.test), place, alike=False)
        inner = place._replace(loops=(*place.loops, head))
        entry = self.ledger.enter_loop(code, inner)
        self.block(node.body, inner)
        self.ledger.leave_loop(entry)
        self.block(node.orelse, place._replace(certain=False))
        self.ledger.blur(code, place, before)

    def _stays(self, code: Code[ast.AST], place: Place) -> None:
        """It has to run in the worker. Parts of it, or of the functions that it calls, may not."""
        values = self._inside(code, place)
        self.ledger.stays(code, place, values)

    def _inside(self, code: Code[ast.AST], place: Place) -> list[Variable]:
        match code.node:
            case ast.Assign([ast.Attribute(ast.Name(owner), name)], value) if owner == place.scope.instance:
                made = self.ledger.try_value(code.at(value), place, name)
                if made:
                    return [made]
        if isinstance(code.node, Function | ast.ClassDef | ast.Lambda):
            return []
        if isinstance(code.node, ast.IfExp | ast.BoolOp | Comprehension):
            place = place._replace(certain=False)
        if isinstance(code.node, ast.Call):
            return self._call(code.at(code.node), place)
        return [value for child in ast.iter_child_nodes(code.node) for value in self._inside(code.at(child), place)]

    def _call(self, call: Code[ast.Call], place: Place) -> list[Variable]:
        for_effect = isinstance(call.parent.node, ast.Expr)
        if not for_effect and (made := self.ledger.try_value(call, place, _name_for(call))):
            return [made]
        function = self._function(call, place)
        parameters = dict(_parameters(function, call)) if function else {}
        values, given = self._inside(call.at(call.node.func), place), dict[str, Variable]()
        for argument in map(call.at, [*call.node.args, *(each.value for each in call.node.keywords)]):
            name = parameters.get(argument.node)
            known = place.scope.variables.get(argument.text) if name else None
            made = known or (self.ledger.try_value(argument, place, name) if name else None)
            given |= {name: made} if name and made else {}
            values += [] if known else [made] if made else self._inside(argument, place)
        if function:
            self._enter(function, call, given, place)
        return values

    def _function(self, call: Code[ast.Call], place: Place) -> Code[Function] | None:
        found, chain = list(entered(self.program, call)), place.scope.chain
        if len(found) != 1 or len(chain) > MAX_CALL_DEPTH or any(each.function == found[0] for each in chain):
            return None
        return found[0]

    def _enter(self, function: Code[Function], call: Code[ast.Call], given: dict[str, Variable], place: Place) -> None:
        node, caller = function.node, place.scope
        constructs = node.name == "__init__" and not call.receiver
        scope = Scope(
            function, call, caller, place.loops, node.args.args[0].arg if constructs and node.args.args else None
        )
        together = function.script is call.script or (function.script.in_kernel and call.script.in_kernel)
        lazy = isinstance(node, ast.AsyncFunctionDef) or any(
            isinstance(n, ast.Yield | ast.YieldFrom) for n in ast.walk(node)
        )
        is_plain = together and not lazy and not node.decorator_list and self._surely_called(function, call, caller)
        inner = Place(scope, place.loops, place.certain and is_plain)
        if function.function == caller.function:  # it sees the variables of the function that defines it
            scope.variables |= caller.variables
        hidden = any(isinstance(each, ast.Starred) for each in call.node.args) or any(
            not k.arg for k in call.node.keywords
        )
        defaults, passed = dict(_defaults(function)), set(dict(_parameters(function, call)).values())
        for parameter in (each for each in function.under(ast.arg) if each.parent.node is node.args):
            name, default = parameter.node.arg, None if hidden else defaults.get(parameter.node.arg)
            is_constant = name not in passed and isinstance(default, ast.Constant)
            made = given.get(name) or (
                self.ledger.try_value(function.at(default), inner, name) if is_constant and default else None
            )
            if made:
                scope.variables[name] = made
            else:
                self.ledger.given(parameter, scope, alike=False)
        for name in declared_global(node):
            scope.variables.pop(name, None)
        self.block(node.body, inner)

    def _surely_called(self, function: Code[Function], call: Code[ast.Call], caller: Scope) -> bool:
        """A method is found by its name alone, which a library's object may have too."""
        if call.receiver is None:
            return True
        made = self.program.value_of(call.receiver)
        classes = functions_of(self.program, made.at(made.node)) if isinstance(made.node, ast.Call) else []
        return function.parent in classes or (
            call.receiver.text == "self" and function.parent == caller.function.parent
        )


def _parameters(function: Code[Function], call: Code[ast.Call]) -> Iterator[tuple[ast.expr, str]]:
    spec = function.node.args
    by_place = [*spec.posonlyargs, *spec.args][isinstance(function.parent.node, ast.ClassDef) :]
    if not any(isinstance(each, ast.Starred) for each in call.node.args):
        yield from ((given, parameter.arg) for given, parameter in zip(call.node.args, by_place, strict=False))
    names = {each.arg for each in (*spec.args, *spec.kwonlyargs)}
    yield from ((given.value, given.arg) for given in call.node.keywords if given.arg and given.arg in names)


def _defaults(function: Code[Function]) -> Iterator[tuple[str, ast.expr | None]]:
    spec = function.node.args
    by_place = reversed([*spec.posonlyargs, *spec.args])
    pairs = (
        *zip(by_place, reversed(spec.defaults), strict=False),
        *zip(spec.kwonlyargs, spec.kw_defaults, strict=True),
    )
    return ((parameter.arg, default) for parameter, default in pairs)


def _name_for(call: Code[ast.Call]) -> str:
    match call.statement.node:
        case ast.Assign([ast.Name(name) | ast.Attribute(attr=name)]) if isinstance(call.parent.node, ast.Attribute):
            return str(name)
    name = last_name(call.node).strip("_")
    return f"{name}_result" if name.islower() else re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower() or "value"


def _passes(program: Program, loop: Code[ast.For]) -> tuple[str | None, int | None]:
    """The loop's variable that is hashable and differs in each pass, and how many passes there are."""
    over = loop.at(loop.node.iter)
    match loop.node.target, over.node:
        case ast.Name(name), ast.Call(ast.Name("range"), bounds):
            numbers = [setting_value(program, loop.at(each)) for each in bounds]
            whole = [each for each in numbers if isinstance(each, int)]
            return name, len(range(*whole)) if whole and whole == numbers and whole[2:] != [0] else None
        case ast.Tuple([ast.Name(name), _]), ast.Call(ast.Name("enumerate"), [inner, *_]):
            made = program.value_of(loop.at(inner))
            splitter = program.value_of(made.receiver) if made.receiver else made
            count = splitter.at(splitter.node).argument("n_splits", 0) if isinstance(splitter.node, ast.Call) else None
            number = setting_value(program, count or made)
            return name, number if isinstance(number, int) else len(number) if isinstance(
                number, list | tuple
            ) else None
        case ast.Name(name), _ if isinstance(items := setting_value(program, over), list | tuple):
            plain = all(isinstance(each, int | str) for each in items) and len(set(items)) == len(items)
            return (name, len(items)) if plain else (None, None)
    return None, None
