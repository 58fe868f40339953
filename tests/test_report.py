"""What people see, from written traces: every format, every width of run, and traces that cannot be trusted."""

import base64
import json
import os
import subprocess
import sys
from html.parser import HTMLParser
from xml.etree import ElementTree

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from nbguard.diagnosis.facts import Where
from nbguard.errors import NbguardError
from nbguard.report import bands, live, saved
from nbguard.report.compare import compare
from nbguard.report.hosts import Host
from nbguard.report.model import Report
from nbguard.report.saved import list_runs, open_report
from nbguard.report.top import top
from nbguard.report.verdict import Advice, Forecast, ShownStack, Verdict
from nbguard.trace import machine
from nbguard.trace.records import Frame, Holder
from nbguard.units import GIB, MIB

HOSTILE = "</pre></text><script>alert(1)</script><img src=x onerror=alert(1)>\"' onload=\x1b]0;title\x07\x1b[31m\x00"
KERNEL = 100


def job(ranks=4, loaders=0, each_mib=500, ending="oom", text="model = load()", ticks=20, **header):
    """A kernel whose ranks each build a copy. With `oom` the last is killed at the limit."""
    workers = range(KERNEL + 1, KERNEL + 1 + ranks)
    owners = {5000 + i: workers[i % ranks] for i in range(ranks * loaders)}
    limit_mib = 200 + ranks * 500 + len(owners) * 20
    frame = {"file": "/cell.py", "line": 2, "function": "train", "source": text, "user": True}
    out = [
        {"k": "header", "format": 1, "root": KERNEL, "host": "box", "started": 1.7e9, "since": 1.7e9, **header},
        {"k": "limit", "bytes": limit_mib * MIB, "source": "cgroup-v2", "counter": "cgroup"},
        {"k": "source", "file": "/cell.py", "label": "cell 3", "text": f"def train(i):\n    {text}"},
        {"k": "birth", "pid": KERNEL, "command": "python", "before": True},
        {"k": "sample", "used": 200 * MIB, "p": [KERNEL, *[180 << 10] * 4]},
    ]
    for rank, pid in enumerate(workers):
        out.append({"k": "birth", "t": 0.1, "pid": pid, "ppid": KERNEL, "command": f"python {text}"})
        out.append({"k": "identity", "t": 0.1, "pid": pid, "role": "worker", "rank": rank})
        out.append({"k": "phase", "t": 0.1, "pid": pid, "name": "loading the model"})
    for pid, owner in owners.items():
        out.append({"k": "birth", "t": 0.1, "pid": pid, "ppid": owner})
        out.append({"k": "identity", "t": 0.1, "pid": pid, "role": "loader"})
    for tick in range(1, ticks + 1):
        mib = {KERNEL: 180, **dict.fromkeys(workers, each_mib * tick // ticks), **dict.fromkeys(owners, 20)}
        row = [n for pid, size in mib.items() for n in (pid, size << 10, max(0, size - 5) << 10, *[size << 10] * 2)]
        out.append({"k": "sample", "t": tick / 5, "used": (20 + sum(mib.values())) * MIB, "p": row})
    t = ticks / 5
    out += [{"k": "growth", "t": t, "pid": pid, "frame": frame, "bytes": each_mib * MIB} for pid in workers]
    if ending in ("oom", "died"):
        victim = workers[-1] if ending == "oom" else KERNEL
        out += [{"k": "oom", "t": t + 0.05}, {"k": "exit", "t": t + 0.05, "pid": victim, "code": -9}]
    return [*out, {"k": "end", "t": t + 0.1, "how": {"oom": "error"}.get(ending, ending)}] if ending else out


@pytest.fixture
def save(tmp_path, tmp_path_factory, monkeypatch):
    monkeypatch.setenv("NBGUARD_DIR", str(tmp_path))
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))  # each test uses the same ids

    def save(records):
        folder = tmp_path / f"20260101-000000-{len(list(tmp_path.iterdir())):06}"
        folder.mkdir()
        lines = [json.dumps(r, separators=(",", ":")) for r in [{**records[0], "id": folder.name}, *records[1:]]]
        (folder / "trace.jsonl").write_text("\n".join(lines) + "\n")
        return folder

    return save


class Fragment(HTMLParser):
    """Parses HTML, and fails on anything that an untrusted notebook would lose or that could run or load."""

    def __init__(self, html):
        super().__init__()
        self.text, self.charts = "", []
        assert "\x1b" not in html
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        assert tag in {"div", "span", "b", "code", "pre", "ul", "li", "table", "tr", "th", "td"} | {
            *("details", "summary", "img")
        }
        assert {name for name, _ in attributes} <= {"style", "class", "title", "alt", "src", "open", "colspan"}
        if tag == "img":
            prefix, _, data = dict(attributes)["src"].partition(",")
            assert prefix == "data:image/svg+xml;base64"
            chart = ElementTree.fromstring(base64.b64decode(data))
            tags = {element.tag.partition("}")[2] for element in chart.iter()}
            assert tags <= {"svg", "g", "style", "rect", "path", "line", "text", "circle"}
            self.charts.append(" ".join(chart.itertext()))

    def handle_data(self, data):
        self.text += data


def every_view(report):
    timeline, forecast = report.timelines[0], report.verdict.forecast
    both = compare(report, report)
    texts = [report.to_text(), live.line(timeline, forecast), live.brief(report.verdict), both.to_text()]
    for text in texts:
        assert all(character.isprintable() or character.isspace() for character in text)
    json.dumps(report.to_dict(), allow_nan=False)
    views = [report._repr_html_(), live.panel(timeline, forecast), live.strip(timeline, forecast), both._repr_html_()]
    return [Fragment(view) for view in views]


def test_json_and_attributes_follow_the_contract(save):
    report = open_report(save(job(name="first try")))
    result = json.loads(json.dumps(report.to_dict()))

    for key, value in {
        "outcome": "failed",
        "cause": "host-oom",
        "confidence": "confirmed",
        "name": "first try",
    }.items():
        assert result[key] == getattr(report, key) == value
    assert result["first_failure"] == {"host": "box", "pid": 104, "role": "worker", "rank": 3, "signal": "SIGKILL"}
    assert (result["where"]["line"], result["where"]["source"]) == (2, "model = load()")
    assert result["limit_bytes"] == result["peak_bytes"] == 2200 * MIB
    worker = {"pid": 101, "role": "worker", "rank": 0, "peak_bytes": 500 * MIB, "host": "box", "parts": None}
    assert result["processes"][1] == worker
    assert result["advice"][0].keys() >= {"id", "text", "code", "predicted_peak_bytes"}


def test_a_report_gives_what_happened_then_why_then_the_fix(save):
    report = open_report(save(job()))
    view = Fragment(report._repr_html_())

    for text in (view.text, str(report)):
        places = [text.index(part) for part in (report.headline, "cell 3, line 2", "Fix")]
        assert places == sorted(places)
    for label in ("limit 2.1 GiB", "rank 3: SIGKILL", "rank 0", "loading the model"):
        assert label in view.charts[0]
    assert "http" not in report.to_html().replace("http-equiv", "")
    assert len(live.brief(report.verdict).splitlines()) == 3


def test_the_table_adds_up_and_groups_loaders_under_their_owner(save):
    host = Host(open_report(save(job(ranks=2, loaders=3))).lead, running=False)

    assert [row.label for row in host.rows] == ["kernel", "rank 0", "3 loaders", "rank 1", "3 loaders"]
    assert (host.rows[2].private_bytes, host.rows[2].shared_bytes) == (45 * MIB, 15 * MIB)
    assert sum(row.private_bytes + row.shared_bytes for row in host.rows) + host.rest_bytes == host.timeline.peak_bytes


def test_a_crowd_is_one_band_but_its_failure_is_named(save):
    report = open_report(save(job(ranks=200)))

    assert [row.label for row in report.hosts()[0].rows] == ["kernel", "rank 199", "199 more workers"]
    assert len(report._repr_html_()) < 50_000
    assert len(report.to_dict()["processes"]) == 201


def test_a_chart_keeps_a_spike_of_one_sample_and_stays_small(save):
    records = job(ranks=8, each_mib=300, ticks=5000, ending="ok")
    spike = next(record for record in records if record.get("t") == 333.2)
    spike["used"] = 4 * GIB
    report = open_report(save(records))

    assert 333.2 in [point.t for point in bands.visible_points(report.lead, 20)]
    assert len(live.panel(report.lead, None)) < 60_000


def test_every_frame_is_useful_as_the_last(save):
    timeline = open_report(save(job(ranks=1, each_mib=360, ending=None))).lead
    forecast = Forecast("out of RAM in about 2 s", warn=True)

    strip = Fragment(live.strip(timeline, forecast, "Run `%guard report`"))
    for text in (strip.text, live.line(timeline, forecast)):
        for part in ("560 MiB of 700 MiB (80%)", "4.0 s", "rank 0 grew most (+355 MiB)", forecast.text):
            assert part in text
    assert "%guard report" in strip.text
    assert "140 MiB free" in Fragment(live.panel(timeline, forecast)).text


def test_a_limit_far_above_is_named_and_does_not_flatten_the_chart(save):
    view = Fragment(open_report(save(job(ranks=8, each_mib=10, ending="ok")))._repr_html_())
    assert "4.1 GiB, is far above" in view.charts[0]
    assert "256 MiB" in view.charts[0]


def test_a_phase_too_short_for_its_name_is_named_beside_it_or_in_a_legend(save):
    changes = [(0.2, "importing"), (0.3, None), (3, "checkpoint"), (3.1, "evaluation")]
    phases = [{"k": "phase", "t": t, "pid": 104, "name": name} for t, name in changes]
    report = open_report(save(job() + phases))

    for view in (Fragment(report.fragment()), Fragment(live.panel(report.lead, None))):
        assert "importing" in view.charts[0]
        assert "checkpoint" in view.text.partition("Bars under the chart")[2]


def test_devices_have_their_own_lanes(save):
    readings = [
        {"k": "device", "t": t, "name": "GPU 0", "used_bytes": t * GIB, "total_bytes": 16 * GIB} for t in (1, 3)
    ]
    report = open_report(save(job(ending=None) + readings))

    assert len(Fragment(report._repr_html_()).charts) == 2
    assert "GPU 0: peak 3.0 GiB of 16.0 GiB" in report.to_text()


def test_a_job_has_a_chart_per_host_and_leads_with_the_failure(save):
    for node in range(6):
        fate = {} if node == 4 else {"each_mib": 100, "ending": "ok"}
        folder = save(job(**fate, mode="command", job="7", host=f"n{node}", node=node, nodes=6))
    report = open_report(folder)

    assert (report.first_failure.host, report.peak_bytes) == ("n4", 2200 * MIB)
    charts = Fragment(report._repr_html_()).charts
    assert len(charts) == 6
    assert "SIGKILL" in charts[0]
    assert "n5 (node 5)" in report.to_text()


def test_a_large_job_is_skimmed_to_the_same_verdict(save, monkeypatch):
    for node in range(3):
        fate = {} if node == 1 else {"each_mib": 100, "ending": "ok"}
        records = job(**fate, ticks=3000, mode="command", job="7", host=f"n{node}", node=node, nodes=3)
        records[500]["used"] = GIB
        folder = save(records)
    whole = open_report(folder)
    monkeypatch.setattr(saved, "JOB_READS_BYTES", 0)
    skimmed = open_report(folder)

    for key in ("cause", "pattern", "confidence", "first_failure", "where", "advice", "peak_bytes"):
        assert getattr(skimmed, key) == getattr(whole, key)
    assert [timeline.peak_bytes for timeline in skimmed.timelines] == [GIB, 2200 * MIB, GIB]
    assert "outline" in skimmed.verdict.notes[-1]


@pytest.mark.parametrize(("predicted_mib", "words"), [(1000, "fits"), (2100, "tight"), (2300, "not enough")])
def test_a_prediction_near_the_limit_is_not_promised_to_fit(save, predicted_mib, words):
    verdict = Verdict("failed", advice=[Advice("a", "Do less", "x = 1", predicted_peak_bytes=predicted_mib * MIB)])
    report = Report(verdict, open_report(save(job())).timelines)
    assert f"B, {words}" in report.to_text()
    assert f"B, {words}" in Fragment(report._repr_html_()).text


def test_compare_says_whether_the_fix_worked(save):
    died, fixed = open_report(save(job())), open_report(save(job(each_mib=225, ending="ok")))
    larger_machine = open_report(save(job(ranks=16, each_mib=225, ending="ok")))

    assert str(compare(died, fixed)).startswith("It worked")
    assert "fell 50%" in Fragment(compare(died, fixed)._repr_html_()).text
    assert str(compare(died, died)).startswith("Not fixed")
    assert str(compare(fixed, died)).startswith("Worse")
    assert "would not have fitted" in str(compare(died, larger_machine))


def test_list_shows_the_latest_first(save):
    assert "No runs" in str(list_runs())
    save(job(name="before"))
    save(job(name="after", each_mib=100, ending="ok", since=1.8e9))

    _, latest, oldest = str(list_runs()).splitlines()
    assert {"after", "completed"} <= set(latest.split())
    assert "host-oom" in oldest


def test_top_orders_holders_and_says_what_keeps_them():
    page = top([Holder("a", 20 * MIB, "list", aliases=["b"]), Holder("Out[3]", GIB, "ndarray", kind="output")])
    _, first, second, total = str(page).splitlines()
    assert total.split() == ["Total", "1.0", "GiB"]
    assert "1.0 GiB" in first
    assert "output cache" in first
    assert "also b" in second
    assert "No large objects" in Fragment(top([])._repr_html_()).text


def test_a_trace_without_an_end_is_running_only_while_its_owner_is(save):
    owner = {"host": machine.host_name(), "owner": os.getpid(), "owner_start": machine.start_time(os.getpid())}
    assert open_report(save(job(ending=None, boot=machine.boot_id(), **owner))).outcome == "running"

    after_reboot = open_report(save(job(ending=None, boot="an earlier boot", **owner)))
    assert after_reboot.lead.rebooted
    assert (after_reboot.outcome, after_reboot.cause, after_reboot.confidence) == ("kernel-died", "host-oom", "likely")


@pytest.mark.parametrize(("ending", "each_mib", "logged"), [("died", 500, True), ("restarted", 100, False)])
def test_after_a_death_the_log_and_the_files_are_written(save, ending, each_mib, logged):
    folder = save(job(ending=ending, each_mib=each_mib))
    command = [sys.executable, "-m", "nbguard.report.saved", folder, "1"]
    log = subprocess.run(command, capture_output=True, text=True, check=True).stdout

    headline = open_report(folder).headline
    assert headline in log if logged else log == ""
    for name in ("report.txt", "report.html", "verdict.html"):
        assert headline in (folder / name).read_text()
        assert (folder / name).stat().st_mode & 0o077 == 0


def test_markup_and_escapes_stay_text(save):
    extra = [
        {"k": "phase", "t": 0.2, "pid": 104, "name": HOSTILE},
        {"k": "device", "t": 1, "name": HOSTILE, "used_bytes": 1, "total_bytes": 2},
        {"k": "error", "t": 4.1, "pid": KERNEL, "type": HOSTILE, "message": HOSTILE},
    ]
    report = open_report(save(job(text=HOSTILE, name=HOSTILE, host=HOSTILE) + extra))
    assert "<script>alert(1)</script>" in every_view(report)[0].text

    from_log = Verdict("failed", "hang", headline=HOSTILE, why=f"`{HOSTILE}`", message=HOSTILE, notes=[HOSTILE])
    from_log.where, from_log.advice = Where(HOSTILE, 1, HOSTILE, HOSTILE), [Advice(*[HOSTILE] * 4, place=HOSTILE)]
    from_log.stacks = [ShownStack(HOSTILE, [Frame(HOSTILE, 1, HOSTILE, HOSTILE)])]
    for page in (Report(from_log), list_runs(), top([Holder(HOSTILE, MIB, HOSTILE, aliases=[HOSTILE])])):
        assert "<script>" in Fragment(page._repr_html_()).text
        assert "<script>" not in page.to_html()
        assert "\x1b" not in page.to_text()
    assert live.poller(HOSTILE).count("<script>") == 1


def test_a_trace_cut_anywhere_opens(save):
    trace = save(job(ranks=2, ticks=3)) / "trace.jsonl"
    whole = trace.read_bytes()
    for length in range(len(whole)):
        trace.write_bytes(whole[:length])
        report = open_report(trace)
        assert report.outcome != "completed"
        if length == 0 or whole[length - 1] == ord("\n"):
            every_view(report)


def test_damaged_lines_are_counted(save):
    trace = save(job()) / "trace.jsonl"
    lines = trace.read_bytes().splitlines(keepends=True)
    trace.write_bytes(b"".join([*lines[:20], b"\xff\x00\n", b'{"k":"sample","used":"much"}\n', *lines[20:]]))

    report = open_report(trace)
    assert report.cause == "host-oom"
    assert [note for note in report.verdict.notes if "damaged" in note.lower() and "2" in note]


NUMBERS = st.sampled_from([0, 1, -1, -9, -999, KERNEL, 101, 102, 10**10, -(10**10), 2**61, -(2**61)])
VALUES = st.one_of(NUMBERS, st.sampled_from([None, "", HOSTILE, 1e-300, "loader"]), st.lists(NUMBERS, max_size=11))


@settings(max_examples=150, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))
@given(st.lists(st.tuples(st.integers(0, 999), st.integers(0, 99), VALUES), min_size=1, max_size=25))
def test_any_values_in_a_trace_give_a_report_or_a_clear_refusal(save, changes):
    records = job(ranks=2, loaders=1, ticks=6)
    for line, field, value in changes:
        record = records[line % len(records)]
        keys = [*list(record)[1:], "t"]
        record[keys[field % len(keys)]] = value
    folder = save(records)
    try:
        report = open_report(folder / "trace.jsonl")
    except NbguardError as error:
        assert str(folder) in str(error)
    else:
        assert report.headline in every_view(report)[0].text
