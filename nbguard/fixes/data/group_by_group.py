"""Running the user's function on one group of a table at a time."""

from __future__ import annotations

import ast

from ...source.code import Code
from ...trace.records import Call
from ..evidence import making
from ..examples import Examples
from ..recipes import call_facts, took
from ..rule import Fix, Rank, Rule
from ..run_facts import RunFacts

_LOOP = """\
{values} = np.full(len({table}), np.nan)
for {rows} in {groups}.indices.values():
    {values}[{rows}] = {table}[{column}].iloc[{rows}].pipe({function})
{statement}"""
_SCALE = "def scale(part):\n    return part / part.max()\n"


@Rule(
    "group-by-group",
    evidence="A `groupby` transforms a large table with a Python function",
    rank=Rank.FIRST,
    text="With a Python function, `{call}` sorts a copy of the data, and keeps each group's result and index until it "
    "joins them{took}. Fill one array a group at a time, and put that into `{made}`. Before pandas 3, a text key also "
    'takes less to group once it is a "category".',
    condition="the function returns floats in the order of its rows, and no key is missing",
    cost="The example's result is float64.",
    examples=[
        Examples(
            call=Call("pandas", "SeriesGroupBy.transform"),
            recipes={
                "log['z'] = log.groupby('id')['x'].transform(lambda x: x.cumsum())": "log.groupby('id').indices",
                f"{_SCALE}rows = log.groupby(keys)[name].transform(scale)": "log[name].iloc[rows_2].pipe(scale)",
                f"{_SCALE}scaled = log.dropna().groupby(keys).transform(scale)": "put that into `scaled`",
            },
            silent=["z = log.groupby('id')['x'].transform('mean')"],
        )
    ],
)
def group_by_group(run: RunFacts) -> Fix | None:
    if not run.measured_call("pandas", r"\w*GroupBy\.transform") or not (found := making(run, r".*\.transform")):
        return None
    call, size_bytes = found
    function = call.argument("func", 0)
    if not function or not (isinstance(function.node, ast.Lambda) or run.program.definitions(function)):
        return None
    example = _as_a_loop(run, call, function)
    facts = {**call_facts(run, call), "took": took(size_bytes)}
    return Fix(facts, example=example, instead_of=call.statement if example else None)


def _as_a_loop(run: RunFacts, call: Code[ast.Call], function: Code[ast.expr]) -> str:
    """Only for `result = table.groupby(keys)[column].transform(function)`."""
    match call.parent.node:
        case ast.Assign(
            value=ast.Call(
                func=ast.Attribute(ast.Subscript(ast.Call(ast.Attribute(ast.Name(table))) as groups, column)),
                args=[_],
                keywords=[],
            )
        ) if isinstance(column, ast.Constant | ast.Name):
            values = run.program.unused_name("values")
            return _LOOP.format(
                values=values,
                rows=run.program.unused_name("rows"),
                table=table,
                groups=call.at(groups).text,
                column=call.at(column).text,
                function=function.text,
                statement=call.statement.rewritten(call.swap(f"pd.Series({values}, {table}.index)")),
            )
    return ""
