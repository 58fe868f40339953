"""Closing the figures that pyplot, or the inline backend, keeps after a loop has saved them."""

from __future__ import annotations

import ast

from ...diagnosis.facts import Pattern
from ...source.code import Changes, Code
from ...source.program import Program
from ...trace.records import Call
from ..evidence import under_way
from ..examples import Examples
from ..rule import Fix, Rank, Rule, Safety
from ..run_facts import RunFacts

_OPENS = r"matplotlib\.pyplot\.(?:figure|subplots|subplot_mosaic)"
_DRAWS = r"matplotlib\..*|seaborn\..*|.*\.(?:savefig|imshow|plot)"
_PYPLOT = r"matplotlib\.pyplot\..*"
_LOOP = "import matplotlib.pyplot as plt\nfor name in names:\n    figure = plt.figure()\n    plt.plot(rows)  # here\n"


@Rule(
    "close-figures",
    evidence="A loop opens figure after figure, or draws on the same axes",
    rank=Rank.FIRST,
    safety=Safety.CUTS,
    text="pyplot keeps all that was drawn. Call {how} once each pass's drawing is saved. The inline backend keeps "
    "closed figures too until plt.show(), and only gc.collect() frees them promptly.",
    condition="no later code draws on that figure, or shows it",
    cost="They are no longer displayed at the end of the cell.",
    examples=[
        Examples(
            pattern=Pattern.LEAK,
            call=Call("matplotlib", "plot"),
            edits={f"{_LOOP}    plt.savefig(name)": "plt.savefig(name)\n    plt.close()\n    plt.show()"},
            recipes={_LOOP: "plt.close()", f"{_LOOP}    plt.savefig(name)\nplt.gcf().show()": "plt.close()"},
        )
    ],
)
def close_figures(run: RunFacts) -> Fix | None:
    holder, opens = run.holder, under_way(run, _OPENS)
    repeated = [call for call in opens if call.loops or call.function]
    if holder and holder.name.endswith("._children") and run.uses("matplotlib") and not repeated:
        return Fix({"how": "plt.clf() or ax.clear()"}, saves_bytes=run.held_bytes, changes_results=True)
    if holder and (holder.name.startswith("matplotlib") or "Figure" in holder.item_type):
        is_figures = holder.kind not in ("variable", "local")
    else:  # a figure is too intricate to be sized whole, so memory that grows while a loop draws has no holder
        is_unnamed = not holder or holder.kind in ("garbage", "library-local")
        repeats = repeated and any(statement.loops for statement in run.active) and not run.finding.complete
        is_figures = bool(is_unnamed and repeats and (run.measured_call("matplotlib|seaborn") or run.at_blamed(_DRAWS)))
    if not is_figures:
        return None
    changes = _closed(run.program, opens[0]) if len(opens) == len(repeated) == 1 else []
    return Fix({"how": "plt.close()"}, changes, saves_bytes=run.finding.bytes)


def _closed(program: Program, opening: Code[ast.Call]) -> Changes:
    """Only where one block opens the figure and saves it, and nothing else can get at it."""
    statement, pyplot = opening.statement, opening.receiver
    block = [each for each in statement.following() if each.parent == statement.parent]
    saves = [each for each in block if each.head == [each] and each.calls("savefig")]
    is_numbered = opening.argument("num") or (opening.node.args and program.callee(opening).endswith("figure"))
    if not (pyplot and saves) or is_numbered or not isinstance(saves[-1].node, ast.Expr):
        return []
    block = [statement, *block[: block.index(saves[-1]) + 1]]
    names = [each for each in statement.under(ast.Name) if isinstance(each.node.ctx, ast.Store)]
    uses = [use for name in names for use in program.reads(name)]
    uses += [
        call for call in program.calls(_PYPLOT) if call.script is statement.script or call.script is program.running
    ]
    if not all(any(each.holds(use) for each in block) for use in uses) or any(each.calls("append") for each in block):
        return []
    lines = [f"{pyplot.text}.close()", "gc.collect()"]
    if statement.script.in_kernel:
        lines.insert(1, f"{pyplot.text}.show()  # shows nothing, but until then the inline backend keeps the figure")
    return program.importing("gc", saves[-1]) + saves[-1].after("\n".join(lines))
