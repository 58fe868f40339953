"""Running fewer of a pool's tasks at a time: in processes, in threads, or under joblib and scikit-learn."""

from __future__ import annotations

import ast
import re

from ...diagnosis.facts import Pattern
from ...source.calls import method
from ...source.code import Code
from ...source.effects import changes_globals, draws_random
from ...source.settings import whole_number, with_setting
from ..evidence import feeding, shown, took_it_at_once, under_way
from ..examples import Examples
from ..rule import Fix, Rank, Rule, Safety
from ..run_facts import RunFacts
from .rank_sizes import RankSizes, saved_by_fewer

# The argument that holds the count, and its position.
_COUNTS = {
    r"multiprocessing\.(?:.*\.)?(?:Thread)?Pool": ("processes", 0),
    r"concurrent\.futures\.(?:\w+\.)?(?:Process|Thread)PoolExecutor": ("max_workers", 0),
    r"joblib\.Parallel": ("n_jobs", 0),
    r"joblib\.parallel_(?:backend|config)|sklearn\.[\w.]+": ("n_jobs", None),
    r".*\.optimize": ("n_jobs", 3),
    r".*\.(?:map|filter)": ("num_proc", None),
}
_GIVES_TASKS = r".*\.(?:i?map\w*|starmap\w*|apply\w*|submit|optimize|delayed)"
_POOL = "import multiprocessing as mp\nwith mp.Pool(4) as pool:\n    found = pool.map(work, range(9))"
_TASK = "def work(n):\n    return np.ones(10**9).sum()  # here\n"


@Rule(
    "fewer-workers",
    evidence="The tasks of a pool, of joblib or of scikit-learn each take memory at the same time",
    rank=Rank.FIRST,
    safety=Safety.SETTING,
    text="Give `{call}` {argument}={count}: its tasks run at the same time, each with its own memory.",
    condition="no task waits for another, or depends on what its worker did or drew at random before it",
    cost="It is slower.",
    examples=[
        Examples(
            pattern=Pattern.PER_RANK_COPY,
            workers="fork",
            edits={
                _TASK + _POOL: "mp.Pool(1)",
                f"from joblib import Parallel, delayed\nJOBS = 4\n{_TASK}"
                "Parallel(n_jobs=JOBS)(delayed(work)(n) for n in range(9))": "JOBS = 2",
            },
            recipes={
                f"def work(n):\n    return np.random.rand(10**9).sum()  # here\n{_POOL}": "processes=1",
                f"seen = []\ndef work(n):\n    seen.append(n)\n    return f(n)  # here\n{_POOL}": "processes=1",
            },
        ),
        Examples(
            edits={
                f"from concurrent.futures import ThreadPoolExecutor\n{_TASK}"
                "with ThreadPoolExecutor(9) as pool:\n    list(pool.map(work, range(9)))": "ThreadPoolExecutor(3)"
            }
        ),
    ],
)
def fewer_workers(run: RunFacts) -> Fix | None:
    program = run.program
    pools = _pools(run)
    if not pools or run.finding.pattern is Pattern.LEAK:
        return None
    call, name, position = pools[0]
    tasks = [call.at(task) for call in under_way(run, _GIVES_TASKS) for task in call.node.args[:1]]
    workers = [process for process in run.involved if process.role == "worker" and process.parent]
    if len(workers) > 1:
        running = max(run.ranks, 2)
        count = RankSizes(run).fitting_ranks(running // 3)
    elif not workers and _is_in_threads(run, tasks):
        seen = run.measured_call("joblib", r"Parallel\..*")
        given = seen.numbers.get("n_jobs") if seen else whole_number(program, call.argument(name, position))
        running = given if given and given > 0 else 0
        count = max(1, running // 3)  # the death cut every task short
    else:
        return None
    if name == "n_jobs" and workers:
        count = max(2, count)  # with one, joblib runs the tasks in this process, on the caller's own objects
    if 0 < running <= count:
        return None
    fix = Fix({"call": shown(call), "argument": name, "count": count})
    fix.saves_bytes = saved_by_fewer(run, count, running) if running else None
    # Optuna chooses each trial from those that have ended, and a dataset's batches begin where its parts do.
    waits = run.find("Barrier|Event|Queue|Condition") or method(call.node) in ("optimize", "map", "filter")
    remembers = any(draws_random(program, task) or changes_globals(program, task) for task in tasks or [call])
    is_written = run.keeper and run.keeper.copied and run.keeper.holder.detail
    if len(pools) == 1 and not (waits or remembers or is_written):
        fix.changes = with_setting(program, call, name, count, position)
    return fix


def _pools(run: RunFacts) -> list[tuple[Code[ast.Call], str, int | None]]:
    """The calls that set how many tasks of the running statement go on at once, outermost first."""
    pools = []
    for call in dict.fromkeys([*under_way(run, ".*"), *feeding(run, r"\w+")]):
        for callee, (name, position) in _COUNTS.items():
            if re.fullmatch(callee, run.program.callee(call)) and (
                name in ("processes", "max_workers") or call.argument(name, position)
            ):
                pools.append((call, name, position))
    outer = [pool for pool in pools if "sklearn" not in run.program.callee(pool[0])]
    return outer or pools[:1]


def _is_in_threads(run: RunFacts, tasks: list[Code[ast.expr]]) -> bool:
    """Whether the memory went inside the tasks, and not into their results."""
    holder = run.holder
    is_passing = holder.kind in ("local", "library-local") if holder else took_it_at_once(run)
    bodies = [body for task in tasks for body in run.program.reached_from(task, values=False)]
    places = [place for place in (run.blamed, holder and run.variable(holder)) if place]
    return is_passing and bool(places) and all(any(body.holds(place) for body in bodies) for place in places)
