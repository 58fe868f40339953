"""Finds where the parent starts the workers, which is the last place to do something once for all of them."""

from __future__ import annotations

import ast
from typing import NamedTuple

from ...source.calls import called
from ...source.code import Changes, Code
from ...source.names import Function, assigns, reads
from ...source.program import Program
from ..run_facts import RunFacts

_TAKES_START_METHOD = ("spawn", "start_processes", "launch")


class Launch(NamedTuple):
    worker: Code[Function]
    call: Code[ast.Call]  # that is given the worker function
    first: Code[ast.stmt]  # the statement at which the first process is forked

    @property
    def arguments(self) -> dict[str, Code[ast.expr]]:
        """By the worker's parameter, what every worker is given alike."""
        name, spec = _last_name(self.call), self.worker.node.args
        given = self.call.argument("args", None if name == "Process" else 1)
        if name not in (*_TAKES_START_METHOD, "notebook_launcher", "Process") or given is None:
            return {}
        values = given.node.elts if isinstance(given.node, ast.Tuple | ast.List) else []
        if any(isinstance(value, ast.Starred) for value in values):
            return {}
        parameters = [*spec.posonlyargs, *spec.args][name in _TAKES_START_METHOD :]  # the first is the index
        per_worker = assigns(self.first.node)
        pairs = zip(parameters, values, strict=False)
        return {parameter.arg: given.at(value) for parameter, value in pairs if not reads(value) & per_worker}


def find_launches(run: RunFacts) -> list[Launch]:
    """Each place that starts the worker function, in order. Empty unless every use of the function is one.

    A pool is none: its worker would keep what one task did to the shared data for the next.
    """
    program = run.program
    for worker in _outermost_first(run):
        uses = program.reads(worker)
        if uses and not (worker.function or program.callers(worker) or isinstance(worker.parent.node, ast.ClassDef)):
            calls = [next((use.at(n) for n in use.ancestors() if isinstance(n, ast.Call)), None) for use in uses]
            launches = [_launch(program, worker, call) if call else None for call in calls]
            return list(filter(None, launches)) if all(launches) else []
    return []


def _outermost_first(run: RunFacts) -> list[Code[Function]]:
    """The functions in progress. Where the stack is not known to the end, also all that may lead to them."""
    found = [each.function for each in run.active if each.function]
    for function in found if run.active and run.active[-1].function else ():
        callers = dict.fromkeys(call.function for call in run.program.callers(function))
        found += [each for each in callers if each and each not in found]
    return found[::-1]


def _launch(program: Program, worker: Code[Function], call: Code[ast.Call]) -> Launch | None:
    name = _last_name(call)
    if name in (*_TAKES_START_METHOD, "notebook_launcher", "Process"):
        first = call.loops[0] if call.loops and name == "Process" else call
        return Launch(worker, call, first.statement)
    for helper in program.definitions(call.at(call.node.func)):  # the user's own, which must do no more than start them
        names = set(map(_last_name, helper.under(ast.Call)))
        starts_only = "Process" in names and names <= {"Process", "get_context", "start", "join", "range", "append"}
        return Launch(worker, call, call.statement) if starts_only else None
    return None


def _last_name(call: Code[ast.Call]) -> str:
    return called(call.node).rpartition(".")[2]


def with_fork(run: RunFacts, launch: Launch) -> Changes | None:
    """What makes the workers forks. None if they are not, and cannot be made so."""
    call, callee = launch.call, run.program.callee(launch.call)
    chooses = callee.rpartition(".")[2] in _TAKES_START_METHOD
    were_forks = all(worker.identity.start_method in (None, "fork") for worker in run.involved)
    if were_forks and (not chooses or call.argument("start_method", 5) or not callee.startswith("torch_xla")):
        return []
    if not chooses or (run.program.has("cuda") and not run.on_xla) or len(call.node.args) > 4:
        return None
    changes = call.with_keywords(start_method='"fork"')
    if callee == "torch.multiprocessing.spawn":  # it ignores the argument
        return (
            changes + call.at(call.node.func).swap(f"{call.receiver.text}.start_processes") if call.receiver else None
        )
    return changes
