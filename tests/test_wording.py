"""Lines are quoted as they were typed, and nouns agree with their numbers."""

import json
import re

import pytest
from recorded import NAMES, verdict_of
from test_report import KERNEL, job
from test_report import save as save

from nbguard.blanking.code import blank_code
from nbguard.cli.explain import explain
from nbguard.report.saved import open_report
from nbguard.report.sentences.holders import contents
from nbguard.trace import labels
from nbguard.trace.records import Holder


@pytest.mark.parametrize(
    ("typed", "ran", "cell_is_saved"),
    [
        ("!python train.py &", "get_ipython().system('python train.py &')", True),
        ("!python train.py &", "get_ipython().system('python train.py &')", False),
        ("out = !ls", "out = get_ipython().getoutput('ls')", False),
        ("%run train.py", "get_ipython().run_line_magic('run', 'train.py')", True),
        ("!echo " + "word " * 150 + "&", ("get_ipython().system('echo " + "word " * 150)[:500], True),
    ],
)
def test_a_shell_line_is_quoted_as_typed(save, typed, ran, cell_is_saved):
    frame = {"file": "/cell.py", "line": 2, "function": "train", "source": ran, "user": True}
    *records, end = (
        each for each in job(each_mib=9, ending="error", text=typed) if cell_is_saved or "text" not in each
    )
    error = {"k": "error", "t": 4, "pid": KERNEL + 1, "type": "OSError", "frames": [frame]}
    report = open_report(save([*records, error, {"k": "exit", "t": 4, "pid": KERNEL + 1, "code": 1}, end]))
    assert report.to_dict()["where"]["source"] == typed
    assert report.verdict.stacks[0].frames[0].source == blank_code(typed)
    assert "get_ipython" not in report.to_text() + report.to_html() + json.dumps(report.to_dict())


def test_a_shell_line_in_a_log_is_quoted_as_typed(tmp_path):
    frame = "  File \"/tmp/ipykernel_7/1.py\", line 1, in <module>\n    get_ipython().system('sleep 1 &')\n"
    (tmp_path / "log").write_text(f"Traceback (most recent call last):\n{frame}OSError: not supported\n")
    assert explain(str(tmp_path / "log")).real_source == "!sleep 1 &"


def test_one_of_anything_is_singular():
    assert contents(Holder("a", 2048, "list", rows=1, parts={labels.VIEWS: 2048})) == "list of 1 view, pinning 2 KiB"


@pytest.mark.parametrize("name", [name for name in NAMES if re.search("pool|worker|fork|loader|rank", name)])
def test_no_recorded_verdict_has_a_wrong_plural(name):
    verdict = verdict_of(name)
    said = " ".join([verdict.why, *verdict.evidence, *verdict.notes, *(advice.text for advice in verdict.advice)])
    assert not re.findall(r"(?<![\d.,=])(?<!rank )\b1 (?:\w+ )?(?:worker|rank|process|row|item|batche)e?s\b", said)


def test_ranks_that_had_yet_to_load_are_counted(save):
    records = job(ranks=6, each_mib=750)
    for row in (record["p"] for record in records if len(record.get("p", ())) > 5):
        row[6:10] = row[11:15] = [1024] * 4
    report = open_report(save([each for each in records if each["k"] != "growth" or each["pid"] > KERNEL + 2]))
    assert report.verdict.why.startswith("4 of 6 workers each built")
    assert any("instead of 6" in advice.text for advice in report.advice)
