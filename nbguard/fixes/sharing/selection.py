"""Chooses the steps to move: those that built the copy, then the other loads, which would be next to run out."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator
from typing import NamedTuple

from ...source.code import Code
from ...source.effects import run_at_once
from ...source.program import Program
from ..ranks.launch import Launch
from .changes import entered, last_name
from .models import is_load, unmoved
from .move import Move, Workers, holds_model, is_cheap
from .steps import Kind, Step
from .walk import walk

MAX_TRIES = 3
MAX_OTHERS = 40
_ONLY_KEEPS = re.compile(r"\w*Loader|\w*DataParallel|DDP|Subset|to|cuda|prepare\w*")


class Copy(NamedTuple):
    """Where the measurements point."""

    loads: list[Code[ast.AST]]  # the assignments or parameters that may have brought the copy, likeliest first
    seen: list[Code[ast.stmt]]  # the blamed statement, then those that were waiting for it


def moves(program: Program, launches: list[Launch], workers: Workers, copy: Copy) -> Iterator[Move]:
    """Safe ones: of the whole call that builds the copy, then of parts of it. Each with the other loads, then alone."""
    opened: set[ast.AST] = set()
    for _ in range(MAX_TRIES):
        steps = walk(program, launches, [*copy.loads[:1], *copy.seen], opened)
        goals = next(filter(None, (_goals(program, steps, load) for load in copy.loads)), [])
        if not goals:
            return
        goals += _fillings(goals)
        alone = Move(program, workers, steps, goals)
        if alone.is_safe and not _fills_it_anyway(alone, copy):
            yield _with_others(alone, steps, launches[0])
            yield alone
        calls = [
            call.node for step in goals for call in step.code.under(ast.Call) if next(entered(program, call), None)
        ]
        if not calls:
            return
        opened.update(calls)


def _goals(program: Program, steps: list[Step], load: Code[ast.AST]) -> list[Step]:
    if isinstance(load.node, ast.arg):
        passed = (s.scope.variables.get(load.node.arg) for s in steps if s.scope.function == load.function)
        return [step for step in dict.fromkeys(each.made_by for each in passed if each) if _is_worth_it(step, True)]
    value = load.at(unmoved(load.node.value)) if isinstance(load.node, ast.Assign) else load
    alike = [step for step in steps if _is_worth_it(step)]
    whole = [step for step in alike if any(body.holds(value) for body in run_at_once(program, step.code))]
    if whole:
        return whole
    inside = (
        s for s in alike if any(load.holds(at) for at in (s.code, *filter(None, (c.call for c in s.scope.chain))))
    )
    kept = (found for step in steps if step.code == load for found in _kept_by(step))
    return [step for step in inside if is_load(program, step.code)] or list(dict.fromkeys(kept))


def _is_worth_it(step: Step, or_given: bool = False) -> bool:
    return step.alike and (not is_cheap(step) or (or_given and step.kind is Kind.GIVEN))


def _kept_by(step: Step) -> Iterator[Step]:
    """A loader or a wrapper is measured with the data or the model in it."""
    value = getattr(step.code.node, "value", None)
    if isinstance(value, ast.Call) and _ONLY_KEEPS.fullmatch(last_name(value)):
        for variable in step.uses.values():
            yield from [variable.made_by] if _is_worth_it(variable.made_by) else _kept_by(variable.made_by)


def _fillings(steps: list[Step]) -> list[Step]:
    """What fills an array, or freezes a model's layers. Making an optimizer of its parameters is no such step."""
    changes = (change for step in steps for variable in step.makes.values() for change in variable.changed_by)
    return [step for step in changes if step.alike and not (isinstance(step.code.node, ast.Assign) and step.makes)]


def _fills_it_anyway(move: Move, copy: Copy) -> bool:
    """Each worker would get its own pages back at the very line that was blamed."""
    data = (variable for variable in move.exports if not holds_model(move.program, variable))
    staying = [step for variable in data for step in variable.changed_by if step not in move.gone]
    return any(step.code == blamed for step in staying for blamed in copy.seen[:1])


def _with_others(move: Move, steps: list[Step], launch: Launch) -> Move:
    """A function that is called twice gets one edit, so a line moves for all of its calls at once."""
    program, tried = move.program, set[Code[ast.AST]]()
    for step in steps:
        if step.code in tried or len(tried) > MAX_OTHERS or not _is_another(move, step, launch):
            continue
        tried.add(step.code)
        more = [each for each in steps if each.code == step.code and each.alike]
        wider = Move(program, move.workers, steps, [*move.wanted, *more, *_fillings(more)])
        if wider.is_safe and wider.changes_results <= move.changes_results:
            move = wider
    return move


def _is_another(move: Move, step: Step, launch: Launch) -> bool:
    program = move.program
    if step.kind is Kind.GIVEN:  # xmp.spawn pickles its arguments, even for forks
        given = launch.arguments.get(step.code.text.partition(":")[0]) if step.alike else None
        return move.workers.on_xla and given is not None and is_load(program, program.value_of(given))
    if step in move.wanted or not _is_worth_it(step):
        return False
    sources = [
        variable for variable in step.uses.values() if variable.made_by in move.gone and not is_cheap(variable.made_by)
    ]
    if any(holds_model(program, variable) for variable in sources):
        return any(holds_model(program, variable) for variable in step.makes.values())
    return is_load(program, step.code) or bool(sources and move.workers.on_xla)
