"""Bounding the histograms that LightGBM and XGBoost keep, one of every feature for each node of a tree."""

from __future__ import annotations

from ...source.code import Changes
from ...source.settings import entry, with_entry, with_setting
from ...trace.records import Call
from ...units import MIB
from ..evidence import making, power_of_two, took_it_at_once, working
from ..examples import Examples
from ..rule import Fix, Rank, Rule, Safety
from ..run_facts import RunFacts

HISTOGRAM_BYTES = 256 * 16  # of one feature in one node: two doubles for each bin
MANY_LEAVES, DEEP = 127, 9  # where the number of features is not known; the defaults are 31 and 6
MAX_POOL_MB, MIN_NODES, USUAL_NODES = 2048, 16, 64


class Training:
    """A library's training that was running: its settings, and where to add one."""

    def __init__(self, run: RunFacts, package: str, estimators: str) -> None:
        self._program = run.program
        self._seen = run.measured_call(package, r"train|cv|.*\.fit") if took_it_at_once(run) else None
        found = making(run, rf"{package}\.(?:engine\.)?(?:train|cv)")
        self._settings = found[0].argument("params", 0) if found else None
        self._estimators = working(run, rf"{package}\.(?:sklearn\.)?{estimators}")
        self.is_running = bool(self._seen or found or self._estimators)
        shape = self._seen.shapes.get("X", ()) if self._seen else ()
        bins = self.number("max_bin") or 256
        self.node_bytes = shape[1] * HISTOGRAM_BYTES * bins // 256 if len(shape) == 2 else None
        self.folds = self.number("nfold") or 1  # cv trains them side by side

    def number(self, name: str) -> int | None:
        found: list[object] = [self._seen.numbers.get(name) if self._seen else None]
        found += [entry(self._program, each, name) for each in (self._settings, *self._estimators) if each]
        return next((each for each in found if type(each) is int), None)

    def with_setting(self, name: str, value: int) -> Changes:
        if self._settings:
            return with_entry(self._program, self._settings, name, value)
        return [change for each in self._estimators for change in with_setting(self._program, each, name, value)]


@Rule(
    "histogram-cache",
    evidence="LightGBM grows many leaves, or XGBoost deep trees",
    rank=Rank.FIRST,
    safety=Safety.SETTING,
    text="Set {argument}={value}. {library} otherwise keeps a histogram of every feature for each of {nodes}.",
    condition="extra_trees is off: it draws other thresholds for a histogram that is built again",
    cost="It is slower, as some histograms are built again, and their sums may round differently.",
    examples=[
        Examples(
            call=Call("lightgbm", "train"),
            edits={
                'import lightgbm\nparams = {\n    "num_leaves": 999,\n}\nlightgbm.train(params, rows)': (
                    '    "num_leaves": 999,\n    "histogram_pool_size": 512,\n}'
                ),
                "import lightgbm\nlightgbm.LGBMRegressor(num_leaves=999).fit(x, y)": "999, histogram_pool_size=512)",
            },
            recipes={"import lightgbm\nlightgbm.train(dict(num_leaves=999, extra_trees=True), rows)": "extra_trees"},
            silent=["import lightgbm\nlightgbm.train({}, rows)"],
        ),
        Examples(
            call=Call("xgboost", "train"),
            edits={"import xgboost\nxgboost.train(dict(max_depth=14), rows)": "14, max_cached_hist_node=64)"},
        ),
    ],
)
def histogram_cache(run: RunFacts) -> Fix | None:
    return _lightgbm(run) or _xgboost(run)


def _lightgbm(run: RunFacts) -> Fix | None:
    training = Training(run, "lightgbm", r"LGBM\w+")
    leaves = training.number("num_leaves") or 31
    pool_mb = power_of_two(run.room_bytes / 4 / training.folds / MIB, MAX_POOL_MB)
    if training.node_bytes:
        is_large = leaves * training.node_bytes * training.folds > run.finding.bytes / 4
    else:
        is_large = leaves >= MANY_LEAVES
    if not (training.is_running and is_large) or 0 < (training.number("histogram_pool_size") or 0) <= pool_mb:
        return None
    facts = {"argument": "histogram_pool_size", "value": pool_mb, "library": "LightGBM"}
    is_random = run.program.has("extra_trees", "extra_tree")
    changes = [] if is_random else training.with_setting("histogram_pool_size", pool_mb)
    return Fix({**facts, "nodes": f"num_leaves={leaves} leaves"}, changes)


def _xgboost(run: RunFacts) -> Fix | None:
    training = Training(run, "xgboost", r"XGB\w+")
    depth, node_bytes = training.number("max_depth"), training.node_bytes
    depth = 6 if depth is None else min(depth, 16) or 16  # 0 means no limit, and the cache ends at 2**16 nodes
    is_deep = node_bytes << depth > run.finding.bytes / 4 if node_bytes else depth >= DEEP
    nodes = max(MIN_NODES, power_of_two(run.room_bytes / 8 / node_bytes)) if node_bytes else USUAL_NODES
    is_bounded = (training.number("max_cached_hist_node") or 1 << 16) <= nodes or nodes >= 1 << depth
    if not (training.is_running and is_deep) or is_bounded or run.older("xgboost", 2) or run.program.has("exact"):
        return None
    facts = {"argument": "max_cached_hist_node", "value": nodes, "library": "XGBoost"}
    return Fix({**facts, "nodes": f"up to {1 << depth:,} nodes"}, training.with_setting("max_cached_hist_node", nodes))
