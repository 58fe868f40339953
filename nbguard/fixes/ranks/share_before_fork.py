"""Building once, before the fork, what every worker builds alike."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator

from ...diagnosis.facts import Pattern
from ...source.calls import called
from ...source.code import Changes, Code
from ...source.patch import make_patch
from ...units import format_size
from ..examples import Examples
from ..rule import Fix, Rank, Rule, Safety, only
from ..run_facts import RunFacts
from ..sharing.models import unmoved
from ..sharing.move import Form, Move, Workers
from ..sharing.rewrite import Rewrite
from ..sharing.selection import Copy, moves
from .launch import Launch, find_launches, with_fork
from .rank_sizes import RankSizes, saved_by_fewer

MAX_NAMES = 4
SPMD = "SPMD, with xr.use_spmd() in place of the spawn, drives every chip from one process and so from one host copy"
_WORKER = "def work(rank):\n    table = np.load(PATH)  # here\n    use(table, rank)\n"


@Rule(
    "share-before-fork",
    evidence="Each forked worker builds the same model or data",
    patterns=only(Pattern.PER_RANK_COPY, Pattern.LEAK, Pattern.DATASET_IN_RAM, Pattern.LOAD_SPIKE, Pattern.FREED_HEAP),
    rank=Rank.FIRST,
    safety=Safety.SHARES,
    text="Build {what} once, before the fork, so that {workers} share one {size}copy.{remark}",
    condition='it is the same in each, none of them writes to it, and they are started with "fork"',
    cost="Workers share it only until they write to it.{costs}",
    examples=[
        Examples(
            pattern=Pattern.PER_RANK_COPY,
            workers="fork",
            edits={
                f"{_WORKER}torch.multiprocessing.start_processes(work, nprocs=4, start_method='fork')": (
                    "SHARED_TABLE = np.load(PATH)"
                )
            },
        )
    ],
)
def share_before_fork(run: RunFacts) -> Fix | None:
    forks = [process for process in run.involved if process.role == "worker" and process.identity.start_method]
    is_a_copy, size = run.finding.pattern is Pattern.PER_RANK_COPY, RankSizes(run)
    if size.launched or not (is_a_copy or len(forks) > 1) or all(each.role == "loader" for each in run.involved):
        return None
    move, changes = _best_move(run, size)
    saves_bytes = saved_by_fewer(run, 1, max(2, run.ranks))
    if move:
        if size.copy_bytes and len(move.exports) == 1:  # a rank's copy for its device stays
            saves_bytes = min(saves_bytes, size.copy_bytes * max(1, run.ranks - 1))
        fix = Fix(_facts(run, size, move), changes, saves_bytes=saves_bytes, changes_results=move.changes_results)
        fix.predicted_peak_bytes = _predicted(run, size, move) if is_a_copy else None
        return fix
    # A loop that each worker is still filling looks like a leak. Only the code can tell that it builds a copy.
    if not is_a_copy or run.program.has("MpModelWrapper") or (size.trains_on_host and not size.xla):
        return None
    # What each worker builds may differ. But on XLA all else costs chips or precision.
    return Fix(_facts(run, size, None), saves_bytes=saves_bytes if size.xla else None, fallback=not size.xla)


def loads(run: RunFacts) -> Iterator[Code[ast.Assign]]:
    """The assignments that may have built the copy, innermost first.

    Mapped weights cost nothing until they are moved, so the blame may fall below the line that loads them.
    """
    made = run.variable(run.holder) if run.holder else None
    path = set(re.findall(r"\w+", run.holder.name)) if run.holder and run.holder.kind in ("variable", "local") else None
    bound = run.program.bindings(made) if made else []
    for statement in (*run.active[:1], *(each.statement for each in bound[:1]), *run.active[1:]):
        for call in run.program.calls(r".*\.(?:to|cuda)", statement) if statement.head == [statement] else ():
            if isinstance(moved := unmoved(call.node), ast.Name):
                statement = next(iter(run.program.bindings(call.at(moved))), statement).statement
        if isinstance(statement.node, ast.Assign) and len(statement.node.targets) == 1:
            target = statement.node.targets[0]
            name = target.id if isinstance(target, ast.Name) else getattr(target, "attr", None)
            names = {name, *(called(call.node) for call in statement.under(ast.Call))}  # a constructor may be running
            if name and (path is None or names & path) and statement.under(ast.Call):
                yield statement.at(statement.node)


def _where_built(run: RunFacts) -> Copy:
    """Up to the line that binds the holder: what the lines around that one build is something else."""
    made = run.variable(run.holder) if run.holder else None
    bound = [each for each in run.program.bindings(made)[:1] if each.function] if made else []
    if bound and isinstance(bound[0].node, ast.arg):
        return Copy(bound, run.active)
    found: list[Code[ast.AST]] = list(dict.fromkeys(loads(run)))
    own = [each.statement for each in bound if isinstance(each.statement.node, ast.Assign)]
    if not run.holder:
        return Copy([*run.active[:1], *found], run.active)
    return Copy(found[: found.index(own[0]) + 1] if own and own[0] in found else [*own, *found], run.active)


def _best_move(run: RunFacts, size: RankSizes) -> tuple[Move | None, Changes]:
    """The first that keeps the results, or else the first that is safe."""
    launches = find_launches(run)
    forks = [with_fork(run, launch) for launch in launches]
    if not launches or None in forks or not all(map(_shares_globals, launches)):
        return None, []
    were_forks = all(worker.identity.start_method in (None, "fork") for worker in run.involved)
    is_alone = not (size.xla and run.tpu) or run.tpu.threads_share_a_process is False
    chosen: tuple[Move | None, Changes] = None, []
    for move in moves(run.program, launches, Workers(run.ranks, size.xla, is_alone, were_forks), _where_built(run)):
        if chosen[0] and move.changes_results:
            continue
        changes = Rewrite(move, launches, limits_threads=not size.xla and run.uses("torch")).changes()
        if changes and make_patch(run.program, changes := changes + [each for fork in forks for each in fork or ()]):
            chosen = move, changes
            if not move.changes_results:
                break
    return chosen


def _shares_globals(launch: Launch) -> bool:
    here, there = launch.first.script, launch.worker.script
    return here is there or (here.in_kernel and there.in_kernel)


def _predicted(run: RunFacts, size: RankSizes, move: Move) -> int | None:
    in_turn = bool({Form.WRAPPED, Form.LENT} & set(move.exports.values()))
    is_dense = in_turn or (run.holder and run.holder.detail) or size.model_bytes  # reading objects copies them
    return size.shared(in_turn) if is_dense and not move.folds and len(move.exports) == 1 else None


def _facts(run: RunFacts, size: RankSizes, move: Move | None) -> dict[str, object]:
    names = [f"`{name}`" for name in _names(run, move)] or ["it"]
    if len(names) > MAX_NAMES:
        names[MAX_NAMES:] = ["more"]
    return {
        "what": f"{', '.join(names[:-1])} and {names[-1]}" if len(names) > 1 else names[0],
        "size": f"{format_size(size.copy_bytes)} " if size.copy_bytes and len(names) == 1 else "",
        "workers": f"{run.ranks} workers" if run.ranks > 1 else "the workers",
        "remark": "".join(f" {sentence}" for sentence in _remarks(run, move)),
        "costs": "".join(f" {sentence}" for sentence in _costs(run, size, move)) if move else "",
    }


def _names(run: RunFacts, move: Move | None) -> list[str]:
    if move:
        return list(dict.fromkeys(variable.name for variable in move.exports if variable.name))
    if run.keeper and not any(process.role == "worker" for process in run.keeper.processes):
        return []
    name = run.holder.name if run.holder else run.diagnosis.why.target
    return [name] if name else []


def _remarks(run: RunFacts, move: Move | None) -> Iterator[str]:
    forms = set(move.exports.values()) if move else set()
    if not move and run.xla_spawned:
        yield f"{SPMD}."
    if Form.WRAPPED in forms:
        yield "MpModelWrapper also moves the model to the devices one rank at a time."
    if not forms & {Form.LENT, Form.COPIED}:
        return
    if run.tpu and run.tpu.threads_share_a_process:
        why = f"On this TPU {run.tpu.generation} two ranks run in one process, and would share MpModelWrapper's module"
    elif run.tpu and run.tpu.threads_share_a_process is None:
        why = "This TPU's generation is not known, and on some two ranks would share MpModelWrapper's module"
    else:
        why = "With MpModelWrapper each pass of the loop would go on with the weights that the last one trained"
    yield f"{why}, so the edit has a class that gives each a module on the same weights."


def _costs(run: RunFacts, size: RankSizes, move: Move) -> Iterator[str]:
    forms = set(move.exports.values())
    if folds := max((loop.passes or 0 for loop in move.folds), default=0):
        yield f"What differs from pass to pass of the loop is built for all {folds} at once."
    if size.device_is_host and forms - {Form.PLAIN}:
        yield "On the CPU backend every rank still keeps its device copy in host RAM."
    if Form.WRAPPED in forms and not run.tpu:
        yield "This run had no TPU: on a v2 or v3, where two ranks share a process, take the fix from a run there."
    if move.changes_numbers:
        yield "Whatever is drawn at random while it is built, such as new weights, is drawn once for all."
    if move.changes_weights:
        yield "Weights that a worker sets before it moves the model are still set in the next pass."
