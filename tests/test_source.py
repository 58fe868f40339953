"""The parser on cells as typed and as IPython transforms them, and the lines that reports and fixes name."""

import ast
import random
import warnings

import pytest
from harness import Kernel
from IPython.core.inputtransformer2 import TransformerManager

from nbguard.ipython_syntax import as_typed, logical_lines
from nbguard.source import syntax
from nbguard.source.calls import called, calls
from nbguard.source.dependencies import cells_needed, cells_writing
from nbguard.source.names import binds
from nbguard.source.parser import parse
from nbguard.source.parts import part_that_ran
from nbguard.source.saved_code import SavedCode
from nbguard.source.script import Script
from nbguard.trace.records import Cell, Source

transform = TransformerManager().transform_cell
CODE = [
    "fit(X)",
    "é = 'é'; fit(X)",
    "%time fit(X)",
    "%time  é = fit(X)  # note",
    "é = %time fit(X)",
    "a, b = %time fit(X)",
    "%time for _ in 'é': fit(X)",
    "%timeit -n 1 -r1 -qo fit(X)",
    "%prun -s cumulative -l 10 -q fit(X)",
    "n = (7\n%fit(X))",
    "n = 7 \\\n  %fit(X)",
    "same = (a\n!= fit(X))",
]
NOT_CODE = [
    "!echo 'a' (b)",
    "!!ls",
    "files = !ls fit(X)",
    "d['='] = %env A",
    "%matplotlib inline",
    "%time",
    "%time !ls",
    "obj?",
    "obj.fit??",
    "?obj",
    "text = '''\n%time fit(X)\n!ls\nget_ipython().system('ls')\n'''",
    "pass  # what?",
]
CONTINUED = ["!pip install a \\\n   fit(X) \\\n   b", "out = %sx ls \\\n -l"]
HEADERS = ["", "\n\n", "%%time\n", "%%capture out\n", "\n%%guard --rescue\n\n%%time\n", "%%writefile train.py\n"]


def fits(text):
    script = Script("cell 1", text)
    return [(call.lineno, script.source(call)) for call in calls(script.tree, "fit")]


@pytest.mark.parametrize("seed", range(150))
def test_calls_are_found_where_the_editor_shows_them_and_edits_land(seed):
    pick = random.Random(seed)
    cell, expected = pick.choice(HEADERS), []
    for _ in range(pick.randint(1, 8)):
        piece = pick.choice(CODE + NOT_CODE + CONTINUED * (seed % 2))
        cell += pick.choice(["", "", "\n", "if True:\n    ", "def f():\n\t"])
        if piece in CODE:
            expected.append(((cell + piece[: piece.index("fit(X)")]).count("\n") + 1, "fit(X)"))
        cell += piece + "\n"
    assert fits(cell) == expected
    assert parse(cell).body

    script = Script("cell 1", cell)
    for call in calls(script.tree, "fit"):
        assert (call.lineno, "fit(X, fast=True)") in fits(script.edited(script.with_keywords(call, fast="True")))

    part = part_that_ran(cell, transform(cell))
    assert fits(transform(cell)) == fits(part.text)
    assert seed % 2 or [(line + part.offset, code) for line, code in fits(part.text)] == expected


def test_parsing_hides_its_own_warnings_and_no_others(monkeypatch):
    """The view's thread parses while the program runs, so the program may warn or set a filter halfway."""

    def parse_beside_the_program(*arguments):
        warnings.warn("the program's", stacklevel=1)
        warnings.simplefilter("error", BytesWarning)
        return real_parse(*arguments)

    real_parse = ast.parse
    with warnings.catch_warnings(record=True) as shown, monkeypatch.context() as patch:
        warnings.resetwarnings()
        patch.setattr(ast, "parse", parse_beside_the_program)
        assert parse(r"digits = '\d+'").body
        filters = list(warnings.filters)
    assert [str(warning.message) for warning in shown] == ["the program's"]
    assert filters == [("error", None, BytesWarning, None, 0)]


def test_no_text_breaks_the_parser():
    pick = random.Random(0)
    pieces = [*"'\"\\\n\n\r\t #%!?=([)]é\0", "'''", "%%time", "%time ", "x", "get_ipython().system('", "')", "\ud800"]
    for _ in range(3000):
        text = "".join(pick.choices(pieces, k=pick.randint(0, 12)))
        assert "\n".join(line.head + line.rest for line in logical_lines(text)) == text
        script = Script("", text)
        assert all(script.source(statement) for statement in script.statements())


@pytest.mark.parametrize("cell", ["%%bash\nfit(X)", "%%time\n%%sql\nfit(X)", "%%writefile notes.txt\nfit(X)"])
def test_another_language_has_no_statements(cell):
    assert parse(cell).body == parse(transform(cell)).body == []


@pytest.mark.parametrize("cell", ["x = %time f('a', \"b\")\n", "if x:\n  y = !ls \\d\n", "%%time\n!ls\n\nf()\n"])
def test_the_transformation_is_undone(cell):
    assert as_typed(transform(cell)) == cell


def test_a_magic_binds_its_target_and_spans_its_lines():
    script = Script("", "  a, b = !ls \\\n    -l\n  f()")
    assert binds(script.tree) == {"a", "b"}
    assert [script.source(statement) for statement in script.tree.body] == ["a, b = !ls \\\n    -l", "f()"]


def test_a_shell_line_opens_no_string_or_bracket():
    assert fits("!echo it's (\n%time fit(X)") == [(2, "fit(X)")]


def test_no_lines_go_between_a_magic_and_its_code():
    script = Script("", "%time x = f()\ny = %time f()")
    assert [script.stands_alone(statement) for statement in script.tree.body] == [False, True]


@pytest.mark.parametrize(
    ("line", "stored"),
    [("a = np.concatenate([a, b])", {"np", "b"}), ("category = f(category, b)", None), ("a = locate(a, b)", None)],
)
def test_joining_is_told_by_the_function_called(line, stored):
    assert syntax.stored_names(ast.parse(line).body[0]) == stored


WRITERS = [
    "%%writefile train.py\nrows = 1",
    "%%writefile train.py\nrows = 2",
    "%%writefile src/model.py\nrows = 3",
    "%%writefile keys.json\n{}",
]


@pytest.mark.parametrize(
    ("cell", "saved"),
    [
        ("!torchrun ./train.py keys.json", [1]),
        ("!python -m src.model", [2]),
        ("from src import model\nsubprocess.run(['python', '/work/train.py'])", [1, 2]),
        ("!python pretrain.py lib/model.py\ntrain(rows)  # as train.py does", []),
    ],
)
def test_a_written_script_is_needed_only_where_it_is_named(cell, saved):
    earlier = [transform(text) for text in WRITERS]
    assert (cells_writing(cell, earlier), cells_needed(cell, earlier)) == (saved, [])


def located(sources, file, line, cell=None):
    code = SavedCode({source.file: source for source in sources}, cell)
    script, number = code.locate(file, line)
    return (
        script.label,
        number,
        [called(call) for call in calls(script.around(number)[-1], r"\w+")],
        len(code.scripts()),
    )


def test_timed_code_is_edited_in_its_cell():
    timed = [Source(file=name, label="cell 2", text="f()\ng()", offset=3) for name in ("<timed exec>", "<timed eval>")]
    assert located(timed, "<timed exec>", 5) == ("cell 2", 5, ["g"], 1)
    whole = Source(file="c", label="cell 2", text=transform("%%time\n\nf()\ng()"), offset=1)
    assert located([whole, *timed], "<timed exec>", 5, Cell(label="cell 2")) == ("cell 2", 5, ["g"], 1)


def test_a_written_script_is_edited_in_its_cell_unless_it_has_changed():
    cell = Source(file="c", label="cell 2", text="%%writefile train.py\nf()\ng()")
    same, changed = (Source(file="/w/train.py", label="train.py", text=text) for text in ("f()\ng()\n", "f()\nh()\n"))
    assert located([cell], "/w/train.py", 2) == located([cell, same], "/w/train.py", 2) == ("cell 2", 3, ["g"], 1)
    assert located([cell, changed], "/w/train.py", 2)[:3] == ("train.py", 2, ["h"])


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    with Kernel(tmp_path_factory.mktemp("source")) as started:
        started.run("import numpy as np, time")
        yield started


GROWS = "table = np.ones((6000, 6000))"


@pytest.mark.parametrize(
    ("above", "magic"),
    [
        ("\n\n{guard}\n\n", ""),
        ("{guard}\n%%time\n\n", ""),
        ("\n%%time\n{guard}\n", ""),
        ("{guard}\n%%capture\n\n", ""),
        ("%%capture\n\n{guard}\n", ""),
        ("{guard}\n%%capture\n%%time\n", ""),
        ("{guard}\n%env A=1\n", "%time "),
    ],
)
def test_reports_and_fixes_name_the_editors_line(kernel, above, magic):
    kernel.run("table = None")
    cell = above.format(guard="%%guard --limit 300MB") + f"size = 1\n{magic}{GROWS}\ntime.sleep(0.5)"
    kernel.run(cell)
    report, line = kernel.report(), cell.count("\n")
    assert (report["where"]["label"][:4], report["where"]["line"]) == ("cell", line)
    advice = report["advice"][0]
    assert (advice["instead_of"], advice["place"].rpartition(" line ")[2]) == (GROWS, str(line))


def test_the_cell_that_wrote_the_script_is_saved_and_no_other(kernel):
    kernel.run("%%writefile other.py\nunrelated = 1")
    kernel.run(f"%%writefile train.py\nimport numpy as np, time\n{GROWS}\ntime.sleep(0.5)")
    kernel.run("table = None")
    kernel.run("%%guard --limit 300MB\n!python train.py")
    traces = "".join(path.read_text() for path in kernel.runs.rglob("trace.jsonl"))
    assert "%%writefile train.py" in traces
    assert "unrelated" not in traces
    assert kernel.report()["advice"][0]["place"].startswith("For example, in place of cell")
