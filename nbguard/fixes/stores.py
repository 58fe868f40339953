"""Finds the statement that adds to the holder, pass after pass."""

from __future__ import annotations

import ast
from enum import Enum, auto
from typing import NamedTuple

from ..diagnosis.facts import Keeper
from ..source.code import Code
from ..source.flow import aliases
from ..trace.labels import WEIGHTS
from ..trace.records import Holder
from .run_facts import RunFacts


class How(Enum):
    ONE = auto()  # `kept.append(value)`
    MANY = auto()  # `kept.extend(values)`
    BY_KEY = auto()  # `kept[key] = value`
    SUM = auto()  # `kept += value`, or `kept = kept + value`


class Store(NamedTuple):
    container: Code[ast.expr]
    value: Code[ast.expr]
    how: How

    @property
    def statement(self) -> Code[ast.stmt]:
        return self.value.statement


def store_into(place: Code[ast.AST]) -> Store | None:
    """The store that this mention is the container of."""
    if not isinstance(place.node, ast.expr):
        return None
    match place.statement.node:
        case ast.Expr(ast.Call(ast.Attribute(kept, "append" | "appendleft" | "add"), [value])):
            how = How.ONE
        case ast.AugAssign(kept, ast.Add(), ast.List([value])):
            how = How.ONE
        case ast.Expr(ast.Call(ast.Attribute(kept, "extend"), [value])):
            how = How.MANY
        case ast.Assign([ast.Subscript(kept)], value):
            how = How.BY_KEY
        case ast.AugAssign(kept, ast.Add(), value):
            how = How.SUM
        case ast.Assign([target], ast.BinOp(kept, ast.Add(), value)) if ast.unparse(target) == ast.unparse(kept):
            how = How.SUM
        case _:
            return None
    return (
        Store(place.at(kept), place.at(value), how)
        if kept is place.node and not isinstance(value, ast.Starred)
        else None
    )


def store_of(run: RunFacts, holder: Holder | None) -> Store | None:
    """None unless it is plain which statement it is."""
    variable = run.variable(holder) if holder else None
    if variable is None:
        return None
    direct = list(filter(None, map(store_into, run.program.mentions(variable))))
    stores = direct or list(filter(None, map(store_into, aliases(run.program, variable) or ())))
    stores = [store for store in stores if run.program.has_run(store.value.script)]
    stores = [store for store in stores if store.value.loops or store.value.function]
    blamed = [store for store in stores if store.statement == run.blamed]
    beside = [store for store in stores if _is_in_running_loop(run, store)]
    return next((found[0] for found in (blamed, stores, beside) if len(found) == 1), None)


def _is_in_running_loop(run: RunFacts, store: Store) -> bool:
    return any(loop.holds(store.value) for statement in run.active for loop in statement.loops)


def piled_models(run: RunFacts) -> Keeper | None:
    """A collection of the running loop's earlier models. So few fit that the run dies before it looks like a leak."""
    for keeper in run.diagnosis.why.leading:
        store = store_of(run, keeper.holder) if keeper.holder.parts.get(WEIGHTS) else None
        if store and _is_in_running_loop(run, store):
            return keeper
    return None
