"""Having a Hugging Face dataset buffer fewer rows while it is mapped or generated."""

from __future__ import annotations

import ast

from ...source.calls import method
from ...source.code import Code
from ...source.origins import made_from
from ...source.program import Program
from ...source.row_by_row import has_uniform_types, is_row_by_row
from ...source.settings import passed, whole_number
from ...trace.records import Call
from ..evidence import active_calls, is_inside_call, power_of_two, ran_in, shown
from ..examples import Examples
from ..rule import Fix, Rank, Rule, Safety
from ..run_facts import RunFacts

DEFAULT_ROWS = 1000
IN_RAM = r"from_(?:dict|list|pandas|polars)"
FROM_FILES = r"load_dataset|load_from_disk|from_(?:generator|file|csv|json|parquet|text)"
_MAP = "\nrows = rows.map(encode, batched=True)"
_ENCODE = "import datasets\ndef encode(batch):\n    return {'wave': "


def running_map(run: RunFacts) -> Code[ast.Call] | None:
    """The map or filter whose own buffers took the memory. So do its function's locals, which last for one batch."""
    why = run.diagnosis.why
    seen = run.measured_call("datasets", r"\w+\.(?:map|filter)") or ran_in(run, "/datasets/", "map|_map_single")
    is_passing = all(k.holder.kind in ("local", "library-local") and not k.copied for k in why.leading)
    if not (seen and (why.spike_on_top or is_passing)):
        return None
    calls = [call for call in active_calls(run, "map|filter") if call.receiver]
    meant = [call for call in calls if any(body.holds(run.active[0]) for body in run.program.reached_from(call))]
    return next(iter(meant or calls), None)


def stays_in_ram(run: RunFacts, call: Code[ast.Call]) -> bool:
    """Whether what fills the memory is all that a map has made so far, and not just its current batch."""
    if run.holder and (run.holder.kind == "local" or "current_examples" in run.holder.name):
        return False
    has_no_file = made_from(run.program, [call], IN_RAM) and not made_from(run.program, [call], FROM_FILES)
    return bool(has_no_file or True in passed(run.program, "keep_in_memory")) and not run.program.has("cache_file_name")


@Rule(
    "map-batch-size",
    evidence="A dataset's `map`, `filter` or `from_generator` buffers large rows",
    rank=Rank.FIRST,
    safety=Safety.SETTING,
    text="Pass {arguments} to `{call}`: it holds that many rows at a time, 1,000 by default.",
    condition="each row's result depends on that row alone, and features= gives the type of any column that may "
    "begin with None, empty lists or whole numbers",
    examples=[
        Examples(
            call=Call("datasets", "Dataset.map"),
            edits={
                f"{_ENCODE}[read(n) for n in batch['id']]}}{_MAP}": "True, batch_size=32, writer_batch_size=32)",
                f"{_ENCODE}read(batch['id'])}}\nrows = rows.map(encode)": "(encode, writer_batch_size=32)",
            },
            recipes={
                f"{_ENCODE}pad(batch['id'])}}{_MAP}": "that row alone",
                f"{_ENCODE}[read(n) if n else 0 for n in batch['id']]}}{_MAP}": "features=",
            },
        )
    ],
)
def map_batch_size(run: RunFacts) -> Fix | None:
    program = run.program
    generated = run.in_progress(r"datasets\..*from_generator") if is_inside_call(run) else []
    if (call := running_map(run) or next(iter(generated), None)) is None:
        return None
    seen = run.measured_call("datasets", r"\w+\.(?:map|filter)") or Call()
    is_batched = seen.numbers.get("batched", program.constant(call.argument("batched")) is True)
    names = (
        ["batch_size", "writer_batch_size"] if is_batched or method(call.node) == "filter" else ["writer_batch_size"]
    )
    old = seen.numbers.get(names[0]) or whole_number(program, call.argument(names[0])) or DEFAULT_ROWS
    rows = (old if old > 0 else DEFAULT_ROWS) / 16
    if run.holder and run.holder.item_bytes:  # writing a batch makes several copies of it
        rows = min(rows, run.room_bytes / 16 / run.holder.item_bytes / max(1, seen.numbers.get("num_proc", 1)))
    if old == 1 or (call in generated and run.older("datasets", 2, 11)):
        return None
    sizes = dict.fromkeys(names, str(power_of_two(rows, 128)))
    fix = Fix({"call": shown(call), "arguments": " and ".join(f"{name}={size}" for name, size in sizes.items())})
    fix.saves_bytes = None if stays_in_ram(run, call) else run.finding.bytes * 15 // 16
    if _any_size_gives_the_same(program, call, bool(is_batched)):
        fix.changes = call.with_keywords(**sizes)
    return fix


def _any_size_gives_the_same(program: Program, call: Code[ast.Call], is_batched: bool) -> bool:
    function = call.argument("function", 0) or call.argument("generator")
    if not function or len(call.node.args) > 1 or program.has("streaming", "to_iterable_dataset"):
        return False
    has_types = method(call.node) == "filter" or call.argument("features") or has_uniform_types(program, function)
    return bool(has_types) and (not is_batched or is_row_by_row(program, call))
