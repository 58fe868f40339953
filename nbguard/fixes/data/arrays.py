"""Recipes for arrays and lists that are far larger than what is wanted from them."""

from __future__ import annotations

import ast
import re

from ...diagnosis.facts import Pattern
from ...source.code import Code
from ...source.origins import origins
from ...source.program import is_called
from ...source.shapes import first_operand, is_a_window, pairs_rows
from ...trace.records import Holder
from ...units import GIB
from ..evidence import makers, making, result_name, shown, sized, working
from ..examples import Examples
from ..recipes import as_example, call_facts, took, when_making
from ..rule import Fix, Rank, Rule
from ..run_facts import RunFacts

_PAIRWISE = (
    r"scipy\.(?:spatial\.(?:distance\.(?:[cp]dist|squareform)|distance_matrix)|cluster\.hierarchy\.(?:linkage|ward))"
    r"|sklearn\.metrics\.(?:pairwise\.)?(?:cosine_similarity|\w+_distances|\w+_kernel)|torch\.cdist"
    r"|numpy\.(?:outer|cov|corrcoef)"
)
# What makes a dense result of mostly zeros, and how to keep it sparse.
_DENSE = {
    r".*\.get_dummies": "Pass sparse=True, and leave out columns such as ids",
    r".*\.(?:pivot|pivot_table|unstack|crosstab)": "Build a scipy.sparse.csr_matrix from the category codes, or stay "
    "in long form with groupby",
    r".*keras.*\.to_categorical": "Keep the integer labels, and use sparse_categorical_crossentropy",
    r"numpy\.(?:eye|identity)": "Keep the integer labels, or use np.fill_diagonal or scipy.sparse.eye",
    r"numpy\.diag": "Multiply by the vector itself, which broadcasts, or use scipy.sparse.diags",
}
_LISTS = r".*\.(?:readlines|splitlines)|json\.loads?|builtins\.list"


def _made_dense(run: RunFacts) -> Fix | None:
    if found := making(run, r".*\.(?:toarray|todense)"):
        call, size_bytes = found
        facts = {**call_facts(run, call), "how": "Most of scikit-learn takes the sparse matrix as it is"}
        matrix, outer = call.receiver.text if call.receiver else "", call.parent
        changes = call.swap(matrix)
        if isinstance(outer.node, ast.Call) and run.program.callee(outer.at(outer.node)) == "pandas.DataFrame":
            maker = outer.at(outer.node.func)
            changes += maker.swap(f"{maker.text}.sparse.from_spmatrix")
        elif getattr(outer.node, "attr", "") in ("sum", "mean") and is_called(outer):
            total = outer.parent
            # A sparse matrix gives its totals as a matrix.
            changes = total.swap(f"np.ravel({total.rewritten(changes)})")
        return as_example(call, changes, facts, size_bytes)
    for callee, how in _DENSE.items():
        if (found := making(run, callee)) and not any(map(pairs_rows, found[0].under(ast.expr))):
            return Fix({**call_facts(run, found[0]), "how": how})
    for encoder in working(run, r"sklearn\.preprocessing\.(?:OneHotEncoder|(?:Multi)?LabelBinarizer)"):
        option = encoder.argument("sparse_output") or encoder.argument("sparse")
        if run.blamed and (run.program.constant(option) is False if option else "Binarizer" in shown(encoder)):
            facts = {"call": shown(encoder), "made": result_name(run, run.blamed), "how": "Pass sparse_output=True"}
            return Fix(facts)
    return None


def _every_pair(run: RunFacts) -> Fix | None:
    if found := making(run, _PAIRWISE):
        return _in_blocks(run, *found)
    for statement, size_bytes in makers(run):
        for code in (each for part in statement.head for each in part.under(ast.expr)):
            if pairs_rows(code) and not (code.function and code.function.node.name == "forward"):
                return _in_blocks(run, code, size_bytes)
    return None


def _in_blocks(run: RunFacts, pairs: Code[ast.AST], size_bytes: int) -> Fix:
    return Fix({"made": result_name(run, pairs), "took": took(size_bytes), "rows": first_operand(pairs) or "rows"})


def _copies_windows(run: RunFacts) -> Fix | None:
    if (found := making(run, r"numpy\.(?:array|asarray|stack)")) is None:
        return None
    call, size_bytes = found
    given = [call.at(each) for each in call.node.args[:1]]
    appended = [use.parent.parent for each in given for use in run.program.reads(each)]
    parts = [*origins(run.program, given)[:2], *(each for each in appended if each.calls("append"))]
    for window in (each for part in parts for each in part.under(ast.Subscript) if is_a_window(each)):
        facts = {**call_facts(run, call), "series": window.at(window.node.value).shown}
        return Fix(facts, saves_bytes=size_bytes)
    return None


def _pads_strings(run: RunFacts) -> Fix | None:
    """Of all lists, only one of strings is small beside the array that is made of it."""
    if (found := making(run, r"numpy\.(?:array|asarray)")) is None or len(found[0].node.args) != 1:
        return None
    call, size_bytes = found
    given = call.at(call.node.args[0])
    holder = sized(run, given)
    is_a_list = (
        holder.type == "list" if holder else isinstance(run.program.value_of(given).node, ast.List | ast.ListComp)
    )
    is_small = is_a_list and not (holder and holder.item_type) and run.rest_bytes < size_bytes / 2
    if call.node.keywords or not (is_small or run.printed(r"data type <U\d")) or _copies_windows(run):
        return None
    return as_example(call, call.with_keywords(dtype="object"), call_facts(run, call), None)


def _listed_at_once(run: RunFacts) -> Fix | None:
    found = making(run, _LISTS)
    if found and (not found[0].loops) and (run.program.callee(found[0]) != "builtins.list" or _is_lazy(run, found[0])):
        return Fix(call_facts(run, found[0]), saves_bytes=found[1])
    return None


def _is_lazy(run: RunFacts, listing: Code[ast.Call]) -> bool:
    """Whether `list` is given combinations, or one of the user's generators."""
    inner = [call for call in listing.under(ast.Call) if call.parent == listing]
    bodies = [body for call in inner for body in run.program.definitions(call.at(call.node.func))]
    is_itertools = any(re.fullmatch(r"itertools\.\w+", run.program.callee(call)) for call in inner)
    return is_itertools or any(body.under(ast.Yield) for body in bodies)


def _cycles(run: RunFacts) -> Fix | None:
    holder = run.holder
    return Fix({"holder": holder.name}, saves_bytes=run.held_bytes) if holder and holder.type == "cycle" else None


RULES = [
    Rule(
        "stay-sparse",
        evidence="A matrix of mostly zeros is made dense",
        find=_made_dense,
        rank=Rank.FIRST,
        text="`{call}` stores every zero of `{made}`. Keep it sparse. {how}.",
        condition="the code that uses it takes the sparse form, or converts one batch of rows at a time",
        cost="Some solvers give slightly other numbers, and XGBoost takes an absent entry for a missing one.",
        examples=[
            Examples(
                recipes={
                    "x = counts.toarray()": "\nx = counts",
                    "terms = pd.DataFrame(x.todense(), columns=names)": "DataFrame.sparse.from_spmatrix(x, columns=",
                    "n = counts.toarray().sum(axis=0)": "n = np.ravel(counts.sum(axis=0))",
                    "x = pd.get_dummies(rows)": "sparse=True",
                    "y = x @ np.diag(weights)": "scipy.sparse.diags",
                }
            )
        ],
    ),
    Rule(
        "row-blocks",
        evidence="A product, a broadcast or a distance function makes a value for every pair",
        find=_every_pair,
        text="`{made}`{took} has a value for every pair of rows. Compute it for a block of rows at a "
        "time, and reduce each block to what you need before the next. A KDTree or NearestNeighbors finds the "
        "closest rows directly.",
        condition="what you need of each row does not depend on the other rows",
        example="parts = []\nfor start in range(0, len({rows}), 1000):\n"
        "    block = ...  # the same, for {rows}[start : start + 1000] against all\n"
        "    parts.append(block.argmin(1))  # or whatever you need of each row",
        examples=[
            Examples(
                recipes={
                    "near = (x @ x.T).argmax(1)": "`near` (3.5 GiB) has a value for every pair",
                    "gaps = a[:, None] - b": "`gaps`",
                    "gaps = torch.cdist(a, b)": "`gaps`",
                    "near = a[:, None] - b": "len(a)",
                    "near = a.dot(b.T)": "len(a)",
                    "near = torch.cdist(a, b)": "len(a)",
                },
                silent=["y = x @ w", "y = weights[:, None] * x"],
            )
        ],
    ),
    Rule(
        "jacobian-products",
        evidence="JAX builds a whole Jacobian or Hessian",
        find=when_making(r"jax\.(?:hessian|jacobian|jacfwd|jacrev)"),
        text="`{call}` makes a derivative for every pair of values. Compute only the products or the diagonal that "
        "you use, with jax.jvp, and loop over the directions with jax.lax.map.",
        condition="no later code needs the whole matrix",
        examples=[Examples(recipes={"import jax\ncurve = jax.hessian(loss)(weights)": "`jax.hessian()` makes"})],
    ),
    Rule(
        "window-view",
        evidence="Overlapping windows are copied into one array",
        find=_copies_windows,
        rank=Rank.FIRST,
        text="The overlapping windows of `{series}` are copied into `{made}`. sliding_window_view gives them as a "
        "view, which takes no memory.",
        condition="nothing writes to either, and the code that uses the windows takes a batch at a time",
        example="windows = np.lib.stride_tricks.sliding_window_view({series}, width, axis=0)\n"
        "{made} = np.moveaxis(windows, -1, 1)",
        examples=[Examples(recipes={"x = np.array([s[i : i + 9] for i in range(n)])": "sliding_window_view(s, "})],
    ),
    Rule(
        "thin-svd",
        evidence="`svd` makes a full square factor",
        find=when_making(r"(?:numpy|scipy|torch)\.linalg\.svd", full_matrices="False"),
        text="Call `{call}` with full_matrices=False. The default makes a square factor as large as the longer side.",
        condition="no code uses the vectors that have no singular value",
        examples=[Examples(recipes={"u, s, v = np.linalg.svd(x)": "np.linalg.svd(x, full_matrices=False)"})],
    ),
    Rule(
        "broadcast-instead",
        evidence="`tile`, `repeat`, `kron` or `meshgrid` stores every repetition",
        find=when_making(r"numpy\.(?:tile|repeat|kron|meshgrid)"),
        text="`{call}` stores every repetition. Let the operands broadcast instead, as np.broadcast_to and meshgrid's "
        "sparse=True do with views.",
        condition="nothing writes to `{made}`, or flattens it",
        examples=[Examples(recipes={"xx, yy = np.meshgrid(x, x)": "sparse=True"})],
    ),
    Rule(
        "object-strings",
        evidence="A small list becomes a much larger array",
        find=_pads_strings,
        text="If `{call}` is given strings, it pads each to the longest, at 4 bytes a character. Use dtype=object for "
        "`{made}`, or keep the list.",
        condition="no code gives it to np.char, or loads it without allow_pickle",
        examples=[Examples(message="data type <U9000", recipes={"texts = np.array(pages)": "(pages, dtype=object)"})],
    ),
    Rule(
        "iterate-lazily",
        evidence="`readlines`, `json.load` or `list` of a generator makes everything at once",
        find=_listed_at_once,
        text="`{call}` builds all of `{made}` at once. Loop over the file or the generator itself, one item at a time. "
        "For JSON, use JSON Lines or ijson.",
        condition="the code goes through it once, and needs no len() or index",
        examples=[
            Examples(
                recipes={
                    "lines = file.readlines()": "all of `lines`",
                    "import itertools\npairs = list(itertools.product(a, b))": "all of `pairs`",
                },
                silent=["rows = list(found)"],
            )
        ],
    ),
    Rule(
        "iterate-again",
        evidence="`itertools.cycle` saves every item",
        find=_cycles,
        rank=Rank.FIRST,
        changes_results=True,
        text="itertools.cycle, in `{holder}`, saves every item of the first pass. Iterate over the source again.",
        condition="the source can be looped over more than once, as a DataLoader can",
        cost="Each pass is loaded, shuffled and augmented anew, where cycle repeated the first.",
        example="itertools.chain.from_iterable(itertools.repeat(loader))",
        examples=[
            Examples(
                pattern=Pattern.LEAK, holder=Holder("batches", 3 * GIB, "cycle"), recipes={"next(batches)": "repeat("}
            )
        ],
    ),
]
