"""Fixes for Python's own and the data libraries: each edit, run on small data, and what must stop it."""

import os
import textwrap

import pytest
from advising import advised, applied, fix, ids
from harness import need

from nbguard.trace import records as r
from nbguard.units import GIB, MIB


def once(code, **options):
    """One statement took it all."""
    return advised("single-allocation", textwrap.dedent(code), workers=False, **options)


def kept(code, name, kind, item_type="ndarray", rows=900, **options):
    where = "local" if "()" in name else "variable"
    holder = r.Holder(name, 3600 * MIB, kind, where, rows, item_type=item_type, item_bytes=4 * MIB)
    return advised("leak", textwrap.dedent(code), holder=holder, workers=False, **options)


def edited(code, verdict, name):
    assert ids(verdict)[0] == name
    return applied(textwrap.dedent(code), verdict.advice[0])


def has_no_edit(verdict, name):
    return not fix(verdict, name).edits


def result_of(code):
    exec(textwrap.dedent(code), names := {})
    return names["result"]


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


# The standard library

CACHED = """\
import functools
from functools import cache, lru_cache
{decorator}
def load(n):
    return {body}  # here
result = [load(n % 300) for n in range(900)]
"""


@pytest.mark.parametrize(
    "decorator",
    ["@cache", "@functools.cache", "@lru_cache", "@lru_cache()", "@lru_cache(None)", "@lru_cache(maxsize=999)"],
)
def test_a_cache_is_bounded(decorator):
    code = CACHED.format(decorator=decorator, body="n * n")
    verdict = kept(code, "load", "_lru_cache_wrapper")
    new = edited(code, verdict, "bound-cache")
    assert result_of(new) == result_of(code) and not verdict.advice[0].changes_results
    assert result_of(f"{new}\nresult = load.cache_info().maxsize") == 100


def test_a_cache_of_random_results_changes_them_and_a_recursion_keeps_its_cache():
    drawn = "import random\n" + CACHED.format(decorator="@cache", body="random.random()")
    assert fix(kept(drawn, "load", "_lru_cache_wrapper"), "bound-cache").changes_results
    recursive = CACHED.format(decorator="@cache", body="n and load(n - 1) + load(n // 2)")
    assert has_no_edit(kept(recursive, "load", "_lru_cache_wrapper"), "bound-cache")


CYCLED = """\
from itertools import cycle
def batches(n):
    yield from range(n)
stream = cycle({source})
result = [next(stream) for _ in range(7)]  # here
"""


def test_cycle_reads_its_source_again_unless_that_can_run_out():
    code = CYCLED.format(source="batches(3)")
    new = edited(code, kept(code, "stream", "cycle"), "iterate-again")
    assert "cycle(" not in new and result_of(new) == result_of(code)
    for source in ("iter([1, 2])", "batches(iter([1]))"):
        assert has_no_edit(kept(CYCLED.format(source=source), "stream", "cycle"), "iterate-again")


LINES = """\
open("in.txt", "w").write("a\\nbb\\n\\nccc")
def count():
    with open("in.txt") as file:
        lines = file.{read}  # here
    total = 0
    for line in lines:
        {body}
    return total
result = count()
"""


@pytest.mark.filterwarnings("ignore::ResourceWarning", "ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("read", ["readlines()", "read().splitlines()"])
def test_lines_are_read_one_by_one(read):
    code = LINES.format(read=read, body="total += len(line) ** 2")
    new = edited(code, once(code), "iterate-lazily")
    assert "file.read" not in new and result_of(new) == result_of(code)


@pytest.mark.parametrize("body", ["total += len(lines)", 'open("in.txt", "w").write(line)'])
def test_lines_stay_a_list_if_it_is_used_again_or_the_file_is_written(body):
    assert has_no_edit(once(LINES.format(read="readlines()", body=body)), "iterate-lazily")


def test_combinations_are_listed_where_a_later_cell_may_use_them():
    code = (
        "import itertools\npairs = list(itertools.combinations(range(9), 2))  # here\nresult = sum(a for a, _ in pairs)"
    )
    assert has_no_edit(once(code), "iterate-lazily")
    assert has_no_edit(once(code, later=["print(len(pairs))"]), "iterate-lazily")
    new = edited(code, once(code, later=[]), "iterate-lazily")
    assert "list(" not in new and result_of(new) == result_of(code)


def test_combinations_are_found_in_the_function_that_the_blamed_line_calls():
    code = """\
    import itertools
    def count():
        pairs = list(itertools.product(range(9), repeat=2))
        return sum(a for a, _ in pairs)
    result = count()  # here
    """
    new = edited(code, once(code), "iterate-lazily")
    assert "list(" not in new and result_of(new) == result_of(code)
    assert "iterate-lazily" not in ids(once(code, holder=r.Holder("other", 3 << 30, "list")))


def test_a_generator_is_listed_if_the_loop_changes_what_it_reads():
    code = """\
    queue = [1, 2]
    def waiting():
        yield from queue
    for item in list(waiting()):  # here
        queue.append(item)
    """
    assert has_no_edit(once(code), "iterate-lazily")


MAPPED = """\
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.pool import ThreadPool
with {pool}(2) as pool:
    result = {use}  # here
{after}
"""


@pytest.mark.parametrize(
    ("pool", "use"),
    [
        ("ThreadPool", "[each for each in pool.imap(abs, (-n for n in range(500)), chunksize=3)]"),
        ("ThreadPool", "pool.map(abs, (-n for n in range(500)))"),
        ("ThreadPoolExecutor", "sum(pool.map(abs, range(500)))"),
    ],
)
def test_a_pool_is_fed_in_batches(pool, use):
    code = MAPPED.format(pool=pool, use=use, after="")
    new = edited(code, kept(code, "pool._inqueue", "SimpleQueue"), "feed-in-batches")
    assert result_of(new) == result_of(code)


def test_a_pool_is_not_fed_after_it_has_closed():
    code = MAPPED.format(pool="ThreadPoolExecutor", use="pool.map(abs, range(500))", after="print(sum(result))")
    assert has_no_edit(kept(code, "pool._work_queue", "SimpleQueue"), "feed-in-batches")


FUTURES = """\
from concurrent.futures import ThreadPoolExecutor, as_completed
def work():
    total = 0
    with ThreadPoolExecutor(2) as pool:
        futures = [pool.submit(abs, n) for n in range(50)]
        for future in {loop}:
            total += future.result()  # here
    return total, {also}
result = work()
"""


@pytest.mark.parametrize("loop", ["as_completed(futures)", "futures"])
def test_futures_are_released_unless_they_are_read_again(loop):
    code = FUTURES.format(loop=loop, also="0")
    new = edited(code, kept(code, "work().futures", "list", "Future"), "release-futures")
    assert result_of(new.replace("total, 0", "total, len(futures)")) == result_of(code)
    again = FUTURES.format(loop=loop, also="len(futures)")
    assert has_no_edit(kept(again, "work().futures", "list", "Future"), "release-futures")


QUEUED = """\
import queue, threading
def produce():
    for n in range(500):
        items.put(n)  # here
    items.put(None)
items, result = queue.Queue(), 0
thread = threading.Thread(target=produce)
{start}
while (item := items.get()) is not None:
    result += item
"""


def test_a_queue_is_bounded():
    code = QUEUED.format(start="thread.start()")
    new = edited(code, kept(code, "items.queue", "deque"), "bound-queue")
    assert "maxsize=100" in new and result_of(new) == result_of(code)


@pytest.mark.parametrize("start", ["thread.start()\nthread.join()", "produce()", "thread.start()\nitems.put_nowait(1)"])
def test_a_queue_is_not_bounded_if_that_could_block_or_raise(start):
    assert has_no_edit(kept(QUEUED.format(start=start), "items.queue", "deque"), "bound-queue")


def test_workers_that_grow_are_replaced():
    code = "from multiprocessing import Pool\nwith Pool(4) as pool:\n    out = pool.map(abs, range(9))  # here"
    after = edited(code, advised("leak", code), "fresh-workers")
    assert "Pool(4, maxtasksperchild=1)" in after and "range(9), chunksize=1)" in after
    assert "fresh-workers" not in ids(advised("leak", code, workers=False))


THREADS = """from concurrent.futures import ThreadPoolExecutor
def score(size):
    return expand(size).sum()  # here
with ThreadPoolExecutor(8) as pool:
    scores = list(pool.map(score, sizes))  # running"""


def test_tasks_that_take_the_memory_get_fewer_threads():
    def advice_for(code, **options):
        return advised("single-allocation", code, workers=False, **options)

    assert "ThreadPoolExecutor(2)" in edited(THREADS, advice_for(THREADS), "fewer-workers")
    assert not fix(advice_for(f"import threading\nready = threading.Barrier(8)\n{THREADS}"), "fewer-workers").edits
    assert "fewer-workers" not in ids(advice_for(THREADS.replace("(8)", "(1)")))
    assert "fewer-workers" not in ids(advice_for(THREADS.replace("map(score", "map(other")))
    assert "fewer-workers" not in ids(advice_for(THREADS, holder=r.Holder("scores", 3 << 30, "list")))


# NumPy and SciPy

ARRAYS = """\
import numpy as np
from scipy.spatial.distance import cdist
from sklearn.metrics.pairwise import cosine_similarity
rng = np.random.default_rng(0)
A, B, C, w = rng.random((23, 4)), rng.random((17, 4)), rng.random((23, 5, 4)), rng.random(23)
def work(k=3):
{body}
result = work()
"""


def arrays(body):
    first, *rest = body.split("; ")
    return ARRAYS.format(body=textwrap.indent("\n".join([f"{first}  # here", *rest]), "    "))


def assert_same_arrays(new, old):
    need("numpy", "sklearn")
    import numpy

    got, wanted = result_of(new), result_of(old)
    for a, b in zip(*(each if isinstance(each, tuple) else [each] for each in (got, wanted)), strict=True):
        assert numpy.shape(a) == numpy.shape(b) and numpy.allclose(a, b)


@pytest.mark.parametrize(
    "body",
    [
        "return np.linalg.norm(A[:, None] - B[None], axis=-1)",
        "return ((A[:, None, :] - C) ** 2).sum(2).argmin(1)",
        "return np.abs(w[:, None] - w).sum() / 2",
        "d = cdist(A, B); return d.argmin(axis=1), d.min(axis=1)",
        "d = A[:, None, :] - B[None, :, :]; d = np.sqrt((d**2).sum(-1)); return d",
        "d = cosine_similarity(A); np.fill_diagonal(d, -1); top = np.argsort(-d, axis=1)[:, :k]; return top",
        "d = (A * 2) @ B.T; d -= d.max(axis=1, keepdims=True); return np.exp(d / k).sum(axis=1)",
        "d = (A**2).sum(1)[:, None] + (B**2).sum(1)[None, :] - 2 * A.dot(B.T); return np.sort(d)[:, -k:]",
        "return np.exp(-cdist(B, A, 'sqeuclidean')) @ w",
        "d = cdist(A, B).min(1); e = cdist(B, A).min(1); return d, e",
        "return w[np.argpartition(cdist(B, A), k, axis=1)[:, k]].mean()",
    ],
)
def test_all_pairs_are_computed_in_blocks(body):
    code = arrays(body)
    new = edited(code, once(code), "row-blocks")
    assert "4_194_304" in new
    assert_same_arrays(new.replace("4_194_304", "70"), code)


@pytest.mark.parametrize(
    "body",
    [
        "d = cdist(A, B); return d",
        "d = cdist(A, B); return d.min(axis=0)",
        "d = cdist(A, A); return (d - d.max(axis=1)).sum(axis=1)",
        "d = cdist(A, A); return (d + d.T).sum(axis=1)",
        "d = cdist(A, A); return (d * w).sum(axis=1)",
        "d = cdist(A, A); return (d / d.max()).sum(axis=1), d[0]",
        "d = cdist(A, B); k = 2; return np.sort(d)[:, :k]",
        "d = cdist(A, A); d[0] = 9; return d.min(axis=1)",
        "return cdist(A, B).min(1).sum() + cdist(B, A).min(1).sum()",
        "return cdist(np.random.rand(9, 4), B).min(1)",
    ],
)
def test_blocks_are_not_used_where_a_row_needs_the_others(body):
    assert has_no_edit(once(arrays(body)), "row-blocks")


def test_a_metric_that_looks_at_all_rows_and_tensors_get_no_blocks():
    assert not any(advice.edits for advice in once(arrays("return cdist(A, B, 'mahalanobis').min(1)")).advice)
    assert has_no_edit(once("import torch\nbest = (a @ b.T).argmax(1)  # here"), "row-blocks")


def test_a_matrix_that_later_cells_may_read_goes_to_disk_if_there_is_room():
    code = ARRAYS.partition("def ")[0] + "d = cdist(A, B)  # here\nbest = d.argmin(1)\nresult = d, best"
    options = {"complete": True, "each_bytes": 8 * GIB}
    new = edited(code, once(code, extra=[r.System(disk_free_bytes=99 * GIB)], **options), "row-blocks-on-disk")
    assert_same_arrays(new.replace("4_194_304", "70"), code)
    assert not os.listdir()
    assert has_no_edit(once(code, extra=[r.System(disk_free_bytes=9 * GIB)], **options), "row-blocks")
    vector = "scores = query @ table.T  # here"
    assert has_no_edit(once(vector, extra=[r.System(disk_free_bytes=99 * GIB)], **options), "row-blocks")


@pytest.mark.parametrize(
    ("name", "body"),
    [
        ("window-view", "return np.array([A[i : i + k] for i in range(len(A) - k)])"),
        ("window-view", "return np.stack([A[i - k : i, 1] for i in range(5, 20, 2)])"),
        ("window-view", "return np.array([C[i : i + k, :] for i in range(2, 9)], dtype='float32')"),
        ("scale-by-vector", "return A.T @ np.diag(w) @ A"),
        ("scale-by-vector", "W = np.diag(w); return W @ A, W.dot(w), np.dot(A.T, W)"),
        ("thin-svd", "u, s, _ = np.linalg.svd(A); return np.abs(u[:, :k]), s"),
        ("grid-views", "x, y = np.meshgrid(w, w); return x + 2 * y"),
        ("float32", "return np.array(A * 255, dtype='uint8') / 255.0"),
        ("float32", "return A.astype(np.float64)"),
    ],
)
def test_a_smaller_array_gives_the_same_values(name, body):
    code = arrays(body)
    assert_same_arrays(edited(code, once(code), name), code)


@pytest.mark.parametrize(
    ("name", "body"),
    [
        ("window-view", "X = np.array([A[i : i + k] for i in range(9)]); X -= 1; return X"),
        ("window-view", "X = np.array([A[i : i + k] for i in range(9)]); A[0] = 1; return X"),
        ("scale-by-vector", "W = np.diag(w); return np.linalg.inv(W)"),
        ("thin-svd", "u, s, vt = np.linalg.svd(A); return u[:, k:]"),
        ("thin-svd", "u, s, vt = np.linalg.svd(A); return vt[-1]"),
        ("grid-views", "x, y = np.meshgrid(w, w); x += 1; return x"),
        ("diagonal-of-product", "return np.diag(A @ np.linalg.pinv(A))"),
        ("no-identity-matrix", "return np.eye(99)[[1, 2]]"),
        ("match-the-shapes", "return np.mean((A - B) ** 2)"),
        ("broadcast-instead", "return np.tile(A, 9)"),
    ],
)
def test_other_uses_of_an_array_get_a_sentence(name, body):
    assert has_no_edit(once(arrays(body)), name)


def test_strings_become_objects_and_numbers_stay():
    need("numpy")
    code = "import numpy as np\nitems = {}\nresult = np.array(items)  # here"
    for items, kind in (("['a', 'bb']", "O"), ("[1.0, 2.0]", "f")):
        new = edited(code.format(items), once(code.format(items)), "object-strings")
        assert result_of(new).dtype.kind == kind and list(result_of(new)) == eval(items)


def test_a_call_in_a_loop_that_keeps_its_results_is_not_blamed():
    code = "import numpy as np\nout = []\nfor a in parts:\n    out.append(np.linalg.svd(a))  # here"
    assert "thin-svd" not in ids(kept(code, "out", "list"))


TEXTS = """\
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.model_selection import cross_val_score, train_test_split
from sklearn.naive_bayes import GaussianNB, MultinomialNB
texts, y = ["aa bb", "cc dd", "aa aa", "dd bb"] * 5, [0, 1, 0, 1] * 5
X = CountVectorizer().fit_transform(texts).toarray()  # here
{use}
"""


@pytest.mark.parametrize(
    "use",
    [
        "result = cross_val_score(MultinomialNB(), X, y)",
        "a, b, p, q = train_test_split(X, y, random_state=0)\nresult = MultinomialNB().fit(a, p).predict_proba(b)",
        "def fit(data):\n    return MultinomialNB().fit(data, y).predict(data[:3])\nresult = fit(X), X.shape",
    ],
)
def test_a_matrix_stays_sparse(use):
    code = TEXTS.format(use=use)
    verdict = once(code)
    assert verdict.advice[0].changes_results
    assert_same_arrays(edited(code, verdict, "stay-sparse"), code)


@pytest.mark.parametrize("use", ["GaussianNB().fit(X, y)", "MultinomialNB().fit(X, y)\nprint(len(X))", "X -= 1", ""])
def test_a_matrix_stays_dense_for_what_may_need_it(use):
    assert has_no_edit(once(TEXTS.format(use=use)), "stay-sparse")


def test_totals_are_taken_of_the_sparse_matrix():
    code = TEXTS.format(use="result = X").replace(".toarray()", ".toarray().sum(axis=0)")
    assert_same_arrays(edited(code, once(code), "sparse-totals"), code)


@pytest.mark.parametrize(("model", "has_edit"), [("MultinomialNB", True), ("GaussianNB", False)])
def test_an_encoder_is_made_sparse_for_a_model_that_takes_it(model, has_edit):
    code = f"""\
    from sklearn.naive_bayes import {model}
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import OneHotEncoder
    model = make_pipeline(OneHotEncoder(sparse_output=False), {model}())
    model.fit(X, y)  # here
    """
    assert ("sparse_output=True" in fix(once(code), "sparse-one-hot").code) == has_edit


# pandas


def merged(code, rows=1000):
    call = r.Call("pandas", "DataFrame.merge", shapes={"self": [rows, 9], "right": [500, 3]})
    return once(f"import pandas as pd\nout = {code}  # here", call=call)


def test_a_lookup_table_loses_its_repeated_rows():
    advice = fix(merged('sales.merge(weekly[["store", "area"]], on="store")'), "merge-keys")
    assert advice.changes_results and 'weekly[["store", "area"]].drop_duplicates()' in advice.code


@pytest.mark.parametrize(
    "code",
    [
        'sales.merge(visits, on="store")',
        'sales.merge(weekly[["area"]], on="store")',
        'sales.merge(sales[["store", "item"]], on="store")',
        'sales.merge(weekly[["area"]], left_on="store", right_index=True)',
        'sales.merge(weekly[["store"]], how="right")',
    ],
)
def test_rows_that_may_be_meant_are_not_dropped(code):
    assert has_no_edit(merged(code), "merge-keys")


def test_duplicates_are_not_blamed_for_a_cross_merge_or_for_large_tables():
    assert ids(merged('sales.merge(weekly[["store"]], how="cross")')) == ["merge-in-parts"]
    assert ids(merged('sales.merge(weekly[["store"]])', rows=50_000_000)) == ["merge-fewer-columns"]


@pytest.mark.parametrize(("version", "applies"), [("2.2.3", True), ("3.0.0", False)])
def test_observed_is_set_where_it_was_not_the_default(version, applies):
    code = 'import pandas\nt = t.astype("category")\nout = t.groupby(["a", "b"]).sum()  # here'
    verdict = advised("single-allocation", code, {"version.pandas": version}, workers=False)
    assert any("observed=True" in advice.code for advice in verdict.advice) == applies


TABLE = """\
import pandas as pd
pd.DataFrame({{"a": range(9), "b": [1, 2, 3] * 3, "c": 0.5}}).to_csv("t.csv", index=False)
table = pd.read_csv("t.csv")  # here
{use}
"""


@pytest.mark.parametrize(
    ("use", "argument"),
    [
        ('table = table[["b", "a"]]\nresult = table', "usecols=['b', 'a']"),
        ('result = table.groupby("b")["a"].sum()', "usecols=['b', 'a']"),
        ('table = table[(table["a"] > 2) & table["b"].isin([1, 3])]\nresult = table', "chunksize=20_000"),
    ],
)
def test_only_what_is_used_is_read(use, argument):
    need("pandas")
    code = TABLE.format(use=use)
    new = edited(code, once(code, later=[]), "read-less")
    assert argument in new and result_of(new.replace("20_000", "2")).equals(result_of(code))


@pytest.mark.parametrize(
    "use",
    [
        'result = table["a"].sum()',  # a later cell may use the other columns
        'table = table[table["a"] > table["a"].mean()]',
        'table = table[~table["a"].duplicated()]',
        'table = table[table["a"].isin(table["b"])]',
        'table = table.dropna()[["a"]]',
        'table = table[table["a"] > limits]',
    ],
)
def test_a_table_is_read_whole_if_all_of_it_may_matter(use):
    assert has_no_edit(once(TABLE.format(use=use)), "read-less")


def test_columns_are_not_chosen_by_a_list_that_grows():
    code = 'wanted = ["a"]\nwanted.append("b")\n' + TABLE.format(use="table = table[wanted]")
    assert has_no_edit(once(code), "read-less")


# scikit-learn, joblib, LightGBM and XGBoost


def test_an_estimator_is_blamed_only_while_it_runs():
    code = """\
    from sklearn.impute import KNNImputer
    from sklearn.cluster import DBSCAN
    X = KNNImputer().fit_transform(X)
    labels = DBSCAN().fit_predict(X)  # here
    """
    assert ids(once(code)) == ["smaller-neighbourhoods"]


def test_working_memory_is_set_unless_the_user_sets_it():
    code = "from sklearn.metrics import silhouette_score\nscore = silhouette_score(X, labels)  # here"
    assert "import sklearn\nsklearn.set_config(working_memory=128)\nscore" in edited(code, once(code), "working-memory")
    assert has_no_edit(once(f"set_config(working_memory=9000)\n{code}"), "working-memory")


def test_a_kernel_cache_is_lowered_only_if_it_is_large():
    code = "from sklearn.svm import SVC\nSVC(cache_size={}).fit(X, y)  # here"
    assert "cache_size=512" in fix(once(code.format(8000)), "working-memory").code
    assert "working-memory" not in ids(once(code.format(200)))


@pytest.mark.parametrize(("key", "has_edit"), [("test_score", True), ("estimator", False)])
def test_fold_models_are_dropped_if_nothing_reads_them(key, has_edit):
    code = (
        "from sklearn.model_selection import cross_validate\nout = cross_validate(m, X, return_estimator=True)  # here"
    )
    assert bool(fix(once(code, later=[f"out[{key!r}]"]), "drop-fold-models").edits) == has_edit


@pytest.mark.parametrize(
    ("code", "wanted"),
    [
        ("from joblib import Parallel\nout = Parallel(-1)(tasks)  # here", "Parallel(1)"),
        (
            "from sklearn.model_selection import GridSearchCV\nfrom sklearn.ensemble import BaggingClassifier\n"
            "search = GridSearchCV(BaggingClassifier(n_jobs=2), grid, n_jobs=-1)\nsearch.fit(X, y)  # here",
            "(n_jobs=2), grid, n_jobs=1)",
        ),
    ],
)
def test_the_outermost_n_jobs_is_lowered_if_workers_took_the_memory(code, wanted):
    assert wanted in edited(code, advised("per-rank-copy", code), "fewer-workers")
    assert "fewer-workers" not in ids(once(code))


@pytest.mark.parametrize(("use", "has_edit"), [("total = sum({})", True), ("out = {}", False)])
def test_results_are_streamed_if_they_are_looped_over_at_once(use, has_edit):
    code = "from joblib import Parallel\n" + use.format("Parallel(n_jobs=4)(tasks)") + "  # here"
    advice = fix(once(code, call=r.Call("joblib", "Parallel.__call__")), "stream-results")
    assert ('return_as="generator"' in advice.code) == has_edit


def test_fewer_jobs_change_what_tasks_draw_from_a_shared_generator():
    code = "import random, joblib\nout = joblib.Parallel(4)(joblib.delayed(draw)() for _ in range(9))  # here"
    drawing = f"def draw():\n    return random.random()\n{code}"
    assert fix(advised("per-rank-copy", drawing), "fewer-workers").changes_results


@pytest.mark.parametrize(
    ("code", "wanted"),
    [
        ("lgb.train(params, data)", 'lgb.train({**params, "histogram_pool_size": 512}, data)'),
        ("lgb.LGBMRanker(**params).fit(X, y)", 'LGBMRanker(**{**params, "histogram_pool_size": 512})'),
        ("lgb.LGBMRanker(num_leaves=999, histogram_pool_size=9000).fit(X, y)", "999, histogram_pool_size=512)"),
        ("xgb.train(params, data)", 'xgb.train({**params, "max_cached_hist_node": 64}, data)'),
    ],
)
def test_a_histogram_cache_is_bounded(code, wanted):
    code = f'import lightgbm as lgb, xgboost as xgb\nparams = {{"num_leaves": 4095, "max_depth": 14}}\n{code}  # here'
    advice = once(code).advice[0]
    assert wanted in applied(code, advice) and not advice.changes_results


def test_a_histogram_cache_is_left_where_it_is_small_or_cannot_be_bounded():
    leaves = "import lightgbm as lgb\nlgb.LGBMRanker(num_leaves=255{}).fit(X, y)  # here"
    narrow = r.Call("lightgbm", "LGBMRanker.fit", shapes={"X": [9_000_000, 40]})
    assert ids(once(leaves.format(""), call=narrow)) == ["lightgbm-input"]
    assert once(leaves.format(", extra_trees=True")).advice[0].changes_results
    deep = "import xgboost as xgb\nxgb.XGBRanker(max_depth=15).fit(X, y)  # here"
    assert ids(advised("single-allocation", deep, {"version.xgboost": "1.7.6"}, workers=False)) == [
        "shallower-boosting"
    ]


# matplotlib

PLOTS = """\
import matplotlib.pyplot as plt
{before}
def draw(n):
    fig, ax = plt.subplots()
    ax.plot(range(n))  # here
    {end}
for n in range(999):  # running
    draw(n)
"""


def plotted(before="", end="fig.savefig(f'{n}.png')"):
    code = PLOTS.format(before=before, end=end)
    return fix(advised("leak", code, workers=False), "close-figures")


def test_a_saved_figure_is_closed_and_collected():
    assert [line.split()[0] for line in plotted().code.splitlines()[-3:]] == [
        "plt.close()",
        "plt.show()",
        "gc.collect()",
    ]
    assert plotted(end="fig.savefig('a.png')\n    plt.close(fig)").code.count("plt.close") == 1


def test_show_is_not_called_while_another_figure_is_open():
    code = plotted(before="summary = plt.figure()").code
    assert "plt.close()" in code and "plt.show" not in code


@pytest.mark.parametrize("end", ["return fig", "ax.grid()", "fig.savefig('a.png')\n    figures.append(fig)"])
def test_a_figure_that_is_used_later_stays_open(end):
    assert not plotted(end=end).edits


def test_drawing_on_the_same_axes_is_not_taken_for_open_figures():
    code = "import matplotlib.pyplot as plt\nfor x in xs:\n    plt.imshow(x)  # here"
    holder = r.Holder("imshow().self._children", 3 << 30, "list", "library-local", rows=50, item_type="AxesImage")
    assert ids(advised("leak", code, holder=holder, workers=False)) == ["clear-axes"]
    opened = code.replace("plt.imshow", "plt.figure()\n    plt.imshow")
    assert ids(advised("leak", opened, holder=holder, workers=False))[0] == "close-figures"
