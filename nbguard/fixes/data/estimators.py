"""Recipes for the estimators whose memory grows faster than their input."""

from __future__ import annotations

import re

from ...trace.records import Call
from ..evidence import making, took_it_at_once, working
from ..examples import Examples, kept
from ..rule import Fix, Rule
from ..run_facts import RunFacts
from .histogram_cache import Training

_EVERY_PAIR = "holds a value for every pair of rows."
_LIGHTER = {
    r"DBSCAN|dbscan|RadiusNeighbors\w+": "lists every point's neighbours at once. Use a smaller eps or radius, merge "
    "near-duplicate points and pass their counts as sample_weight, or use HDBSCAN or OPTICS.",
    r"AgglomerativeClustering": f"{_EVERY_PAIR} Pass connectivity=kneighbors_graph(...), or use Birch.",
    r"SpectralClustering": f'{_EVERY_PAIR} Pass affinity="nearest_neighbors".',
    r"LabelPropagation|LabelSpreading": f'{_EVERY_PAIR} Pass kernel="knn".',
    r"KernelRidge|KernelPCA|GaussianProcess\w+": f"{_EVERY_PAIR} Use Nystroem and a linear model, or fit on a sample.",
    r"AffinityPropagation|MDS|Isomap": f"{_EVERY_PAIR} Fit it on a sample.",
    r"PolynomialFeatures": "makes a column for every product of features. Lower its degree, or pass "
    "interaction_only=True.",
    r"(?:Count|Tfidf)Vectorizer": "builds its whole vocabulary before max_features or min_df prune it. Use "
    "HashingVectorizer, or a narrower ngram_range.",
    r"confusion_matrix": "has a cell for every pair of labels. Check that they are classes, and not ids or scores.",
    r"PCA": 'works on copies of its input. Pass svd_solver="randomized", or fit IncrementalPCA in batches.',
}
_TREES = "has trees with about a node for each row. Pass min_samples_leaf=16, or limit max_depth or n_estimators."


def running_in_sklearn(run: RunFacts, pattern: str) -> str | None:
    """The name of one of these functions and estimators, if it was at work."""
    if not took_it_at_once(run):
        return None
    if seen := run.measured_call("sklearn", rf"(?:{pattern})(?:\..*)?"):
        return seen.name.partition(".")[0]
    # A census in another call says which one of the statement's it was, unless that call only passes work on.
    other = run.measured_call("sklearn|scipy|pandas|lightgbm|xgboost")
    if other and not re.search(r"Pipeline|Transformer\.|Search|Union|cross_val|_curve", other.name):
        return None
    if making(run, r".*\.(?:toarray|todense)"):
        return None
    function = making(run, rf"sklearn\.[\w.]+\.(?=[a-z])(?:{pattern})")
    calls = [function[0]] if function else working(run, rf"sklearn\.[\w.]+\.(?:{pattern})")
    return run.program.callee(calls[0]).rpartition(".")[2] if calls else None


def _heavy_model(run: RunFacts) -> Fix | None:
    if run.holder and run.holder.item_type.endswith(("TreeClassifier", "TreeRegressor")):
        return Fix({"name": "The forest", "remedy": _TREES})
    for pattern, remedy in _LIGHTER.items():
        if name := running_in_sklearn(run, pattern):
            return Fix({"name": name, "remedy": remedy})
    return None


def _keeps_every_fold(run: RunFacts) -> Fix | None:
    found = making(run, r"sklearn\.model_selection\.cross_validate")
    if found and run.program.constant(found[0].argument("return_estimator")) is True:
        return Fix({"call": "cross_validate()", "what": "model", "how": "Remove return_estimator=True."})
    if making(run, r"xgboost\.cv"):
        return Fix({"call": "xgboost.cv()", "what": "copy of the data", "how": "Call xgboost.train in a loop."})
    return None


def _copies_its_input(run: RunFacts) -> Fix | None:
    if Training(run, "lightgbm", r"LGBM\w+").is_running:
        how = "Give it one float32 array, since a column of int32 or wider makes all float64, or lower max_bin."
        return Fix({"name": "LightGBM", "how": how}, changes_results=True)
    if not (making(run, r"xgboost\.DMatrix") or Training(run, "xgboost", r"XGB\w+").is_running):
        return None
    if run.program.calls(r"xgboost\.DMatrix") and not run.older("xgboost", 1, 7):
        how = 'With tree_method="hist", use QuantileDMatrix, and give the validation set ref= the training set.'
        return Fix({"name": "XGBoost", "how": how})
    return Fix({"name": "XGBoost", "how": "Give it float32, or lower max_bin or max_depth."}, changes_results=True)


RULES = [
    Rule(
        "lighter-model",
        evidence="A scikit-learn estimator holds every pair, every term or fully grown trees",
        find=_heavy_model,
        changes_results=True,
        text="{name} {remedy}",
        cost="It is another model, with other results.",
        examples=[
            Examples(call=Call("sklearn", "DBSCAN.fit"), recipes={"labels = model.fit(x)": "smaller eps"}),
            Examples(recipes={"from sklearn.manifold import MDS\nmodel = MDS()\nmodel.fit(x)": "MDS holds a value"}),
            Examples(holder=kept("model.estimators_", "DecisionTreeClassifier"), recipes={"model.fit(x)": "leaf=16"}),
        ],
    ),
    Rule(
        "one-fold-at-a-time",
        evidence="Cross-validation keeps every fold's model or data",
        find=_keeps_every_fold,
        text="`{call}` keeps the {what} of every fold. {how}",
        condition="no later code needs all the folds at once, as early stopping on their mean does",
        examples=[Examples(recipes={"import xgboost\nxgboost.cv(params, rows)": "xgboost.train in a loop"})],
    ),
    Rule(
        "smaller-boosting-input",
        evidence="LightGBM or XGBoost copies its input",
        find=_copies_its_input,
        fallback=True,
        text="{name} makes its own copy of the data. {how}",
        examples=[Examples(recipes={"import xgboost\nrows = xgboost.DMatrix(x)": "QuantileDMatrix"})],
    ),
]
