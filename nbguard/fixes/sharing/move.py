"""One set of steps that goes to the parent: what the worker gets back, and whether it then behaves the same."""

from __future__ import annotations

import ast
import re
from enum import Enum, auto
from functools import cached_property
from typing import NamedTuple

from ...source.calls import called
from ...source.code import Code
from ...source.effects import run_at_once
from ...source.flow import aliases, writes
from ...source.names import Definition, Function
from ...source.program import Program, assigned_value
from . import randomness
from .ledger import mentions
from .models import builds_model, is_model
from .steps import Kind, Scope, Step, Variable, with_needs

_CHEAP_CALLS = re.compile(
    r"len|int|float|str|bool|min|max|round|Path|(?:os\.)?path\.\w+|.*\.(?:format|lower|upper|get)"
)
_CHEAP_NODES = (
    ast.Constant | ast.Name | ast.Attribute | ast.Subscript | ast.JoinedStr | ast.FormattedValue | ast.Tuple | ast.Call
)
_ARITHMETIC = ast.BinOp | ast.UnaryOp | ast.Compare | ast.BoolOp | ast.IfExp
_SETS_WEIGHTS = re.compile(r"load_state_dict|_?init_weights|apply|(?:copy|normal|uniform|zero|fill|mul|add|constant)_")


class Workers(NamedTuple):
    ranks: int
    on_xla: bool
    alone_in_process: bool  # not so on a TPU v2 or v3, where two ranks are threads of one process
    were_forks: bool


class Form(Enum):
    """How the parent hands a value over."""

    PLAIN = auto()
    WRAPPED = auto()  # in xmp.MpModelWrapper, whose `to` moves the one module in place
    LENT = auto()  # in a class whose `to` moves a copy
    COPIED = auto()  # in that class, for a worker that does more with the model before it moves it


class Move:
    def __init__(self, program: Program, workers: Workers, every: list[Step], wanted: list[Step]) -> None:
        self.program, self.workers, self._every, self.wanted = program, workers, every, wanted
        needed = with_needs(wanted)
        self.steps = [step for step in every if step in needed]
        self.folds = [step for step in self.steps if step.kind is Kind.LOOP]

    def is_passed(self, scope: Scope) -> bool:
        """Whether the function gets what is shared as an argument. It then still works when called without."""
        if scope.caller is None:
            return False
        is_method = isinstance(scope.function.parent.node, ast.ClassDef)
        uses = self.program.reads(scope.function)
        has_other_uses = is_method or len(uses) != 1 or not self.program.knows_all_uses(uses[0])
        return has_other_uses or any(loop in self.folds for loop in scope.loops) or self.is_passed(scope.caller)

    @cached_property
    def gone(self) -> list[Step]:
        """The steps that the worker no longer takes. It repeats the cheap ones whose values it needs."""
        gone: list[Step] = []
        for step in reversed(self.steps):
            read = any(self._is_read(variable, gone) for variable in step.makes.values())
            repeated = is_cheap(step) and (read or step.kind is Kind.VALUE or self.is_passed(step.scope))
            if not (repeated or step.seeds or step.kind in (Kind.LOOP, Kind.GIVEN)):
                gone.insert(0, step)
        return gone

    def _is_read(self, variable: Variable, gone: list[Step]) -> bool:
        if any(reader not in gone and not _only_deletes(reader) for reader in variable.read_by):
            return True
        made, function = variable.made_by.code, variable.made_by.scope.function
        above = (at for name, at in mentions(function, variable.made_by.scope) if name == variable.name)
        in_closure = any(
            at.function != function and self.program.position(at) < self.program.position(made) for at in above
        )
        return in_closure or bool(self.program.calls(r"builtins\.(?:locals|vars|eval|exec)", function))

    @cached_property
    def exports(self) -> dict[Variable, Form]:
        arguments = [step for step in self.wanted if step.kind is Kind.GIVEN]
        made = (variable for step in (*arguments, *self.gone) for variable in step.makes.values())
        return {variable: self._form(variable) for variable in made if self._is_read(variable, self.gone)}

    def is_only_deleted(self, variable: Variable) -> bool:
        """The worker needs the name and not the value, which the parent can then let go of."""
        return variable not in self.exports and any(map(_only_deletes, variable.read_by))

    def _is_reused(self, variable: Variable) -> bool:
        """Whether the worker would have built it more than once in one process."""
        step = variable.made_by
        repeats = [loop for loop in step.loops if loop is not step.fold]
        return bool(repeats) or not self.workers.alone_in_process

    def _form(self, variable: Variable) -> Form:
        if not (self.workers.on_xla and holds_model(self.program, variable)):
            return Form.PLAIN
        if self._is_reused(variable):
            return Form.LENT if self.move_of(variable) else Form.COPIED
        return Form.WRAPPED if self.move_of(variable) else Form.PLAIN

    def move_of(self, variable: Variable) -> Code[ast.Call] | None:
        """The `to(device)` that is the first thing that the worker does with a model. A wrapper has no other method."""
        step, readers = variable.made_by, [reader for reader in variable.read_by if reader not in self.gone]
        if step.kind is Kind.VALUE:
            call = step.code.parent.parent
            return _as_move(call, step.code.text) if call.receiver == step.code else None
        if not readers or readers[0].scope is not step.scope or readers[0].code.parent != step.code.parent:
            return None
        match readers[0].code.node:
            case ast.Expr(value):
                return _as_move(step.code.at(value), variable.name)
            case ast.Assign([target], value) if len(readers) == 1 or ast.unparse(target) == variable.name:
                return _as_move(step.code.at(value), variable.name)
        return None

    @cached_property
    def is_safe(self) -> bool:
        if not self.exports or any(not loop.passes or loop.passes >= self.workers.ranks for loop in self.folds):
            return False  # a copy for each fold must be fewer than a copy for each rank
        return all(_is_bound(variable) and self._can_share(variable, form) for variable, form in self.exports.items())

    def _can_share(self, variable: Variable, form: Form) -> bool:
        program, reused = self.program, self._is_reused(variable)
        if form in (Form.LENT, Form.COPIED):  # a copy would not be the module that another variable points into
            others = [
                each for each in self.exports if each is not variable and builds_model(program, each.made_by.code)
            ]
            tied = any(
                each.made_by in with_needs([variable.made_by]) or variable.made_by in with_needs([each.made_by])
                for each in others
            )
            return not tied and bool(program.calls(r".*\.(?:to|prepare)"))
        if reused and not holds_model(program, variable) and builds_model(program, variable.made_by.code):
            return False  # it may contain a model, and moving one changes it
        return (self.workers.on_xla and not reused) or not self._is_written(variable)

    def _is_written(self, variable: Variable) -> bool:
        if any(step not in self.gone for part in variable.with_parts() for step in part.changed_by):
            return True
        places = aliases(self.program, _target(variable))
        built = [body for step in self.gone for body in run_at_once(self.program, step.code)]
        return places is None or any(writes(place) and not any(b.holds(place) for b in built) for place in places)

    @cached_property
    def _draws(self) -> list[tuple[Step, str]]:
        return [(step, name) for step in self.gone for name in sorted(step.draws)]

    def _since_seed(self, step: Step, generator: str) -> list[Step]:
        """The worker's earlier uses of a generator, back to its last seed."""
        earlier = [each for each in self._every[: self._every.index(step)] if generator in each.draws]
        return earlier[max((n for n, each in enumerate(earlier) if each.seeds), default=0) :]

    def _seed_of(self, step: Step, generator: str) -> Step | None:
        return next((each for each in self._since_seed(step, generator) if each.seeds), None)

    def _draws_the_same(self, step: Step, generator: str) -> bool:
        seed = self._seed_of(step, generator)
        if not randomness.is_seeded(self.program):  # no two runs are alike, but each rank or fold had its own numbers
            of_model = builds_model(self.program, step.code) and generator == "torch"
            return of_model and (not step.loops or randomness.only_loads(self.program, step.code))
        if generator == randomness.FRESH or not step.same_numbers:
            return False
        if not all(each in self.steps for each in self._since_seed(step, generator)):
            return False
        if seed is None:  # a fork inherits the state, except that of `random`
            return self.workers.were_forks and generator != "random" and not step.loops
        return seed.loops == step.loops and seed.fold is step.fold

    @cached_property
    def changes_numbers(self) -> bool:
        return not all(self._draws_the_same(step, generator) for step, generator in self._draws)

    @cached_property
    def changes_weights(self) -> bool:
        """A copy has the parent's storage, so what one fold writes there before the move, the next one starts from."""
        worker = self._every[0].scope.function
        built = [body for step in self.gone for body in run_at_once(self.program, step.code)]
        calls = (call for body in self.program.reached_from(worker) for call in body.under(ast.Call))
        sets = [call for call in calls if _SETS_WEIGHTS.fullmatch(called(call.node).rpartition(".")[2])]
        return Form.COPIED in self.exports.values() and any(not any(b.holds(c) for b in built) for c in sets)

    @property
    def changes_results(self) -> bool:
        return self.changes_numbers or self.changes_weights

    @cached_property
    def generators(self) -> list[str]:
        """Those whose state the parent must get back after the build."""
        used = {name for step in self.steps for name in step.draws} if randomness.is_seeded(self.program) else set()
        return [name for name in randomness.GENERATORS if name in used]

    @cached_property
    def carried(self) -> list[tuple[Step, str]]:
        """The steps after which the worker takes over the state of the parent's generator."""
        found = []
        for step, generator in self._draws:
            later = (each for each in self._every[self._every.index(step) + 1 :] if generator in each.draws)
            following = next(later, None)
            is_last = following is None or not (following.seeds or following in self.gone)
            found += [(step, generator)] * (
                is_last and generator in self.generators and self._draws_the_same(step, generator)
            )
        return found


def _only_deletes(step: Step) -> bool:
    return isinstance(step.code.node, ast.Delete) and all(isinstance(each, ast.Name) for each in step.code.node.targets)


def is_cheap(step: Step) -> bool:
    """Whether it takes no memory, and gives nothing that could be changed in place unless another step made it."""
    node = step.code.node
    if step.kind in (Kind.LOOP, Kind.GIVEN) or step.seeds or isinstance(node, Definition | ast.Import | ast.ImportFrom):
        return True
    value = node.value if isinstance(node, ast.Assign | ast.AnnAssign) else node
    if not isinstance(value, ast.expr) or step.changes:
        return False
    for part in step.code.at(value).under(ast.expr):
        match part.node:
            case ast.Call() as call if not _CHEAP_CALLS.fullmatch(called(call)):
                return False
            case ast.Subscript(_, index) if not isinstance(index, ast.Constant):
                return False
            case other if isinstance(other, _ARITHMETIC):
                counted = (name for name in part.under(ast.Name) if called(name.parent.node) != "len")
                if not all(is_cheap(step.uses[name.text].made_by) for name in counted if name.text in step.uses):
                    return False
            case other if not isinstance(other, _CHEAP_NODES):
                return False
    return True


def _target(variable: Variable) -> Code[ast.AST]:
    step = variable.made_by
    if step.kind is not Kind.STATEMENT:
        return step.code
    stored = (at for name, at in mentions(step.code, step.scope) if name == variable.name)
    return [at for at in stored if not isinstance(getattr(at.node, "ctx", None), ast.Load)][-1]


def holds_model(program: Program, variable: Variable) -> bool:
    target = _target(variable)
    value = (
        target.at(target.node)
        if variable.made_by.kind is Kind.VALUE and isinstance(target.node, ast.expr)
        else assigned_value(target)
    )
    return value is not None and is_model(program, value)


def _as_move(code: Code[ast.AST], model: str) -> Code[ast.Call] | None:
    match code.node:
        case ast.Call(ast.Attribute(inner, "to"), [ast.expr() as device], []) if not isinstance(device, ast.Starred):
            return code.at(code.node) if code.at(inner).text == model else None
    return None


def _is_bound(variable: Variable) -> bool:
    node = variable.made_by.code.node
    return bool(variable.continues) or not isinstance(node, ast.stmt) or _always_binds([node], variable.name)


def _always_binds(block: list[ast.stmt], name: str) -> bool:
    for node in block:
        match node:
            case ast.If(_, body, orelse) if _always_binds(body, name) and _always_binds(orelse, name):
                return True
            case ast.With(_, body) if _always_binds(body, name):
                return True
            case ast.Try(body, handlers) if all(
                _always_binds(each, name) for each in [body, *(h.body for h in handlers)]
            ):
                return True
            case _ if not hasattr(node, "body") or isinstance(node, Function):
                stored = (
                    each for each in ast.walk(node) if isinstance(each, ast.Name) and isinstance(each.ctx, ast.Store)
                )
                if any(each.id == name for each in stored):
                    return True
    return False
