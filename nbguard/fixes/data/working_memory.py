"""Having scikit-learn work in smaller blocks, or with a smaller kernel cache."""

from __future__ import annotations

from ...source.settings import entry, with_setting
from ...trace.records import Call
from ...units import MIB
from ..evidence import power_of_two, working
from ..examples import Examples
from ..rule import Fix, Rank, Rule, Safety
from ..run_facts import RunFacts
from .estimators import running_in_sklearn

MAX_WORKING_MB = 128  # an eighth of the default
# These size their blocks of distances by `working_memory`, and hold a few temporaries of that size beside each.
_IN_BLOCKS = r"silhouette_(?:score|samples)|KNNImputer|KNeighbors\w+|NearestNeighbors|LocalOutlierFactor"


@Rule(
    "working-memory",
    evidence="scikit-learn computes distances in blocks of 1 GiB, or an SVM has a large cache",
    rank=Rank.FIRST,
    safety=Safety.SETTING,
    text="{name} takes as much memory as its {argument} allows. Lower that to {size_mb} (MB).",
    cost="It is a little slower.",
    examples=[
        Examples(
            call=Call("sklearn", "silhouette_score"),
            edits={"score = silhouette_score(x, y)": "import sklearn\nsklearn.set_config(working_memory=128)\nscore"},
        ),
        Examples(edits={"from sklearn.svm import SVC\nSVC(cache_size=9000).fit(x, y)": "SVC(cache_size=512)"}),
    ],
)
def working_memory(run: RunFacts) -> Fix | None:
    program = run.program
    size_mb = power_of_two(run.room_bytes / 4 / MIB)
    for model in working(run, r"sklearn\.[\w.]+\.(?:(?:Nu)?SV[CR]|OneClassSVM)"):
        given = entry(program, model, "cache_size")
        if isinstance(given, int | float) and given > 2 * size_mb:
            facts = {"name": "The SVM", "argument": "cache_size", "size_mb": size_mb}
            return Fix(facts, with_setting(program, model, "cache_size", size_mb))
    name = running_in_sklearn(run, _IN_BLOCKS)
    if not (name and run.blamed) or program.has("working_memory"):
        return None
    size_mb = power_of_two(size_mb / 4, MAX_WORKING_MB)
    line = f"sklearn.set_config(working_memory={size_mb})"
    changes = program.importing("sklearn", run.blamed) + run.blamed.before(line)
    return Fix({"name": name, "argument": "working_memory", "size_mb": size_mb}, changes, example=line)
