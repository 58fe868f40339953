"""The changes that carry a move out: in the parent, around each launch, and in the worker's functions."""

from __future__ import annotations

import ast
import textwrap
from itertools import groupby

from ...source.code import Change, Changes, Code
from ...source.names import Function
from ...source.program import is_called
from ...source.script import Edit
from ..ranks.launch import Launch
from .builder import Builder, Item, Shelf
from .changes import last_name
from .move import Form, Move
from .randomness import GENERATORS
from .steps import Kind, Scope, Step

_THREADS = "torch.set_num_threads(1)  # forked workers hang in a thread pool that their parent has started"
_SHARED_MODEL = '''\
class {name}:
    """As xmp.MpModelWrapper, but each caller gets a module of its own. The weights on the host are not copied."""
    def __init__(self, model):
        self.model, self.lock = model, torch.multiprocessing.Lock()
    def copy(self):
        same = {{id(p): torch.nn.Parameter(p.data, p.requires_grad) for p in self.model.parameters()}}
        same.update((id(a), a) for m in self.model.modules() for a in vars(m).values() if hasattr(a, "flags"))
        return deepcopy(self.model, same)
    def to(self, device):
        with self.lock:
            return self.copy().to(device)
'''
_WAITS = ("spawn", "launch", "start_processes", "notebook_launcher")


class Rewrite:
    def __init__(self, move: Move, launches: list[Launch], limits_threads: bool) -> None:
        self.move, self.launches, self.program = move, launches, move.program
        self._modules = {*move.generators, *["torch"] * limits_threads}
        self._definitions = [_THREADS] * limits_threads
        self.builder = Builder(move, self._wrappers())
        only = self.builder.only_item
        self.root = self.program.unused_name(f"SHARED_{only.key.upper()}" if only else "SHARED")
        self.parameter = self.program.unused_name("shared")

    def _wrappers(self) -> dict[Form, str]:
        forms, wrappers = set(self.move.exports.values()), {}
        if Form.WRAPPED in forms:
            spawn = next(iter(self.program.calls(r"torch_xla\.distributed\.xla_multiprocessing\.spawn")), None)
            known = spawn and spawn.receiver
            module = known.text if known else self.program.unused_name("xmp")
            self._definitions += [f"import torch_xla.distributed.xla_multiprocessing as {module}"] * (not known)
            wrappers[Form.WRAPPED] = f"{module}.MpModelWrapper"
        if forms & {Form.LENT, Form.COPIED}:
            wrappers[Form.LENT] = wrappers[Form.COPIED] = name = self.program.unused_name("SharedModel")
            self._modules.add("torch")
            self._definitions += ["from copy import deepcopy\n", _SHARED_MODEL.format(name=name)]
        return wrappers

    def changes(self) -> Changes | None:
        """None if two calls of one function would need different edits."""
        by_function: dict[Code[Function], Changes] = {}
        scopes = (scope for item in self.builder.items.values() for scope in item.step.scope.chain)
        for scope in dict.fromkeys([*scopes, *(step.scope for step in self.move.gone)]):
            if by_function.setdefault(scope.function, changes := self._in_worker(scope)) != changes:
                return None
        return self._in_parent() + [change for changes in by_function.values() for change in changes]

    def _in_parent(self) -> Changes:
        first, built = self.launches[0].first, self.builder.expression()
        name = self.program.unused_name(f"build_{self.root.lower()}")
        changes = [change for module in sorted(self._modules) for change in self.program.importing(module, first)]
        is_argument = [step.kind for step in self.move.steps] == [Kind.GIVEN]
        definitions = self._definitions + ([] if built or is_argument else [self.builder.function(name)])
        changes += first.outermost.before("\n".join(definitions)) if definitions else []
        declared = set()
        for launch in self.launches:
            given = ", ".join(launch.arguments[each].text for each in self.builder.parameters)
            call = given if is_argument else built or f"{name}({given})"
            function = launch.first.function
            lines = [f"global {self.root}"] * bool(function and function not in declared)
            declared.add(function)
            changes += launch.first.before("\n".join([*lines, f"{self.root} = {call}"]))
            for step in (step for step in self.move.wanted if step.kind is Kind.GIVEN):
                changes += [change for each in step.makes for change in launch.arguments[each].swap("None")]
            # The parent held none of it before, and a later launch must not get what was built for this one.
            freed = launch.first.after(f"del {self.root}") if last_name(launch.call.node) in _WAITS else []
            changes += [
                change for change in freed if change.edit and isinstance(launch.first.node, ast.Expr | ast.Assign)
            ]
        return changes

    def _part(self, scope: Scope, shelves: list[Shelf]) -> str:
        """How code in that function comes to the last of the shelves."""
        start = shelves.index(scope) + 1 if scope in shelves else 0
        text = self.parameter if start else self.root
        for end in range(start + 1, len(shelves) + 1):
            shelf = shelves[end - 1]
            text += f'["{self.builder.key_of(shelves[:end])}"]' + (f"[{shelf.key}]" if isinstance(shelf, Step) else "")
        return text

    def _fetch(self, item: Item, form: Form = Form.PLAIN) -> str:
        scope = item.step.scope
        part = self._part(scope, self.builder.shelves(scope, item.step.loops))
        return (part if self.builder.only_item else f'{part}["{item.key}"]') + ".copy()" * (form is Form.COPIED)

    def _in_worker(self, scope: Scope) -> Changes:
        move, passed, changes = self.move, self.move.is_passed(scope), Changes()
        for step, generator in (each for each in move.carried if each[0].scope is scope):
            line = f"{GENERATORS[generator].set_state}({self._fetch(self.builder.items[step, generator])})"
            changes += step.code.before(f"if {self.parameter}:\n    {line}" if passed else line)
        for variable, form in move.exports.items():
            step = variable.made_by
            if step.scope is not scope:
                continue
            fetched = self._fetch(self.builder.items[variable], form)
            if step.kind is Kind.GIVEN:
                changes += _first_statement(scope.function).before(f"{variable.name} = {fetched}")
            elif step.kind is Kind.VALUE:
                changes += step.code.swap(self._either(step.code, fetched) if passed else fetched)
            if (
                form in (Form.WRAPPED, Form.LENT)
                and (to := move.move_of(variable))
                and isinstance(to.parent.node, ast.Expr)
                and step.kind is Kind.STATEMENT
            ):
                changes += to.swap(f"{variable.name} = {to.text}")
        for run in _runs([step for step in move.gone if step.scope is scope and step.kind is Kind.STATEMENT], move):
            changes += self._unless_shared(run) if passed else self._instead(run)
        return changes + self._handed_on(scope) + (_with_parameter(scope.function, self.parameter) if passed else [])

    def _either(self, value: Code[ast.AST], fetched: str) -> str:
        built = f"({value.text})" if isinstance(value.node, ast.Tuple | ast.Lambda) else value.text
        text = f"{fetched} if {self.parameter} else {built}"
        stands_free = isinstance(value.parent.node, ast.Assign | ast.Return | ast.keyword | ast.Call)
        return text if stands_free and not is_called(value) else f"({text})"

    def _taken_over(self, step: Step) -> list[str]:
        exported = ((variable, self.move.exports.get(variable)) for variable in step.makes.values())
        lines = [f"{each.name} = {self._fetch(self.builder.items[each], form)}" for each, form in exported if form]
        return lines + [f"{each.name} = None" for each in step.makes.values() if self.move.is_only_deleted(each)]

    def _instead(self, run: list[Step]) -> Changes:
        changes: Changes = []
        empties = not any(map(self._taken_over, run)) and len(run) == len(_block_of(run[0].code))
        for step in run:
            lines = self._taken_over(step) or ["pass"] * (empties and step is run[0])
            indent = step.code.script.indent(step.code.statement.node)
            changes += step.code.swap(f"\n{indent}".join(lines)) if lines else step.code.remove()
            changes += [Change(step.code.script, None)] * (
                len(lines) > 1 and not step.code.script.stands_alone(step.code.statement.node)
            )
        return changes

    def _unless_shared(self, run: list[Step]) -> Changes:
        script, first, last = run[0].code.script, run[0].code.statement.node, run[-1].code.statement.node
        if not all(change.edit for step in run for change in step.code.within("")):
            return [Change(script, None)]
        indent, start, end = script.indent(first), script.swap(first, "").start, script.swap(last, "").end
        built = textwrap.indent(indent + script.text[start:end], "    ")
        fetched = [f"{indent}    {line}" for step in run for line in self._taken_over(step)]
        lines = [f"if {self.parameter}:", *fetched, f"{indent}else:"] if fetched else [f"if not {self.parameter}:"]
        return [Change(script, Edit(start, end, "\n".join([*lines, built])))]

    def _handed_on(self, scope: Scope) -> Changes:
        """The calls of the functions that take their part as an argument."""
        changes: Changes = []
        chains = (each for item in self.builder.items.values() for each in item.step.scope.chain)
        for inner in dict.fromkeys(each for each in chains if each.caller is scope and self.move.is_passed(each)):
            part = self._part(scope, self.builder.shelves(inner, inner.loops))
            value = f"{self.parameter} and {part}" if self.move.is_passed(scope) else part
            changes += inner.call.with_keywords(**{self.parameter: value}) if inner.call else []
        return changes


def _block_of(statement: Code[ast.AST]) -> list[ast.stmt]:
    blocks = (getattr(statement.parent.node, field, []) for field in ("body", "orelse", "finalbody"))
    return next(block for block in blocks if statement.node in block)


def _runs(steps: list[Step], move: Move) -> list[list[Step]]:
    """Statements that follow one another. A run begins anew where a generator's state is set."""
    starts = [step for step, _ in move.carried]

    def start_of(numbered: tuple[int, Step]) -> tuple[int, int, int]:
        number, step = numbered
        block = _block_of(step.code)
        return (
            id(block),
            block.index(step.code.statement.node) - number,
            sum(each in starts for each in steps[: number + 1]),
        )

    return [[step for _, step in run] for _, run in groupby(enumerate(steps), start_of)]


def _first_statement(function: Code[Function]) -> Code[ast.stmt]:
    body = function.node.body
    return function.at(body[len(body) > 1 and ast.get_docstring(function.node) is not None])


def _with_parameter(function: Code[Function], name: str) -> Changes:
    spec, script = function.node.args, function.script
    if spec.kwarg:
        at = script.text.rindex("**", 0, script.swap(spec.kwarg, "").start)
        return [Change(script, Edit(at, at, f"{name}=None, "))]
    if spec.posonlyargs:
        return [Change(script, None)]
    ends = [script.swap(each, "").end for each in ast.iter_child_nodes(spec) if isinstance(each, ast.arg | ast.expr)]
    at = max(ends, default=script.text.index("(", script.swap(function.node, "").start) + 1)
    return [Change(script, Edit(at, at, ", " * bool(ends) + f"{name}=None"))]
