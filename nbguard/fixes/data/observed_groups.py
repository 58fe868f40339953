"""Leaving out the empty groups of categorical keys."""

from __future__ import annotations

from ...source.origins import made_from
from ...trace.records import Call
from ..evidence import makers, shown
from ..examples import Examples
from ..rule import Fix, Rank, Rule, Safety
from ..run_facts import RunFacts

_KEYS = "sales = read().astype('category')\n"


@Rule(
    "observed-groups",
    evidence="A `groupby` of categorical keys makes every combination",
    rank=Rank.FIRST,
    safety=Safety.TRADE,
    text="Pass observed=True to `{call}`. With categorical keys it otherwise makes a row for every combination.",
    cost="Combinations that never occur get no row.",
    examples=[
        Examples(
            call=Call("pandas", "GroupBy.sum"),
            settings={"version.pandas": "2.2.0"},
            edits={f"{_KEYS}totals = sales.groupby(['a', 'b']).sum()": "groupby(['a', 'b'], observed=True)"},
            silent=[f"{_KEYS}totals = sales.groupby('a').sum()", "totals = sales.groupby(['a', 'b']).sum()"],
        )
    ],
)
def observed_groups(run: RunFacts) -> Fix | None:
    program = run.program
    if not run.measured_call("pandas") or not program.has("category", "Categorical", "CategoricalDtype", "cut", "qcut"):
        return None
    for statement, size_bytes in makers(run):
        for call in made_from(program, statement.head, "groupby|pivot_table")[:1]:
            given = call.argument("observed")
            has_empty_groups = program.constant(given) is False if given else run.older("pandas", 3)
            if has_empty_groups and not isinstance(program.constant(call.argument("by", 0)), str):
                return Fix({"call": shown(call)}, call.with_argument("observed", None, "True"), saves_bytes=size_bytes)
    return None
