"""Runs that a release has saved open whole. Each folder in formats/ holds real traces of one format and commit."""

import gzip
from pathlib import Path

import pytest
from recorded import NAMES, Case

import nbguard
from nbguard.trace.reader import parse

FORMATS = Path(__file__).parent / "formats"
TRACES = sorted(FORMATS.glob("*/*.jsonl.gz"))
OTHER_MODES = {
    "session_death": ("kernel-died", "host-oom", "held-before-cell"),
    "rescued_cell": ("rescued", "host-oom", "leak"),
    "command_crash": ("failed", "native-crash", None),
    "shell_line_raises": ("failed", "exception", None),
}


@pytest.mark.parametrize("saved", TRACES, ids=lambda path: f"{path.parent.name}-{path.name.partition('.')[0]}")
def test_a_released_trace_opens_whole_with_its_verdict(saved, tmp_path):
    name, trace = saved.name.partition(".")[0], tmp_path / "trace.jsonl"
    trace.write_bytes(gzip.decompress(saved.read_bytes()))
    assert all(parse(line) for line in trace.read_bytes().splitlines())
    report = nbguard.load(trace)
    assert "<img" in report.to_html()
    assert report.timelines[0].damaged_lines == 0
    if name in NAMES and saved.parent.name != "1-585154d":
        Case(name).check(report.to_dict())
    elif name in NAMES:  # the first release took no census
        Case(name).check(report.to_dict(), has_census=False)
        assert report.why_confidence != "measured" or report.pattern in ("held-before-cell", "other-process")
    else:
        assert (report.outcome, report.cause, report.pattern) == OTHER_MODES[name]


def test_a_trace_of_format_1_still_has_its_text_for_json_and_shows_none_of_it(tmp_path):
    trace = tmp_path / "trace.jsonl"
    trace.write_bytes(gzip.decompress((FORMATS / "1-4c0aeea" / "rescued_cell.jsonl.gz").read_bytes()))
    report = nbguard.load(trace)
    assert report.to_dict()["where"]["source"] == "kept.append(b'Sunflower' * 200_000)"
    assert "Sunflower" not in report.to_text() + report.to_html()
