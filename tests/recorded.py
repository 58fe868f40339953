"""The crash cases in cases/, and the traces that were recorded from them.

python tests/recorded.py [NAME ...] runs cases for real, checks their verdicts and records them in traces/.
A case without a trace there uses that of the first release, in formats/1-585154d/.

A case is cells split by "# %%". The one under "# %% guard" is guarded, or else the last.
Its header gives the memory cap and the expected keys of `nbguard report --json`,
where a list means any of. Lines that end in "# culprit" are the ones that may be blamed. `holds` is a pattern
for the first holder's path followed by the why, and `source` the public report that a case is modelled on.
`fix` lists the ids of the first fixes. With `check` or `same`, cure.py proves the last of them. That has an edit,
unless `follow` lists the [old, new] replacements that its recipe asks for beside its own example.
"""

import gzip
import json
import re
import sys
import tempfile
import time
from pathlib import Path

from harness import Kernel

from nbguard.blanking.code import blank_code
from nbguard.report.judge import judge
from nbguard.report.model import Report
from nbguard.source.parser import parse as parse_code
from nbguard.timeline.history import Timeline
from nbguard.trace import folders
from nbguard.trace.reader import parse, upgraded

HERE = Path(__file__).parent
NAMES = sorted(path.stem for path in HERE.glob("cases/*.txt"))


class Case:
    def __init__(self, name, folder=HERE / "cases"):
        head, *cells = re.split(r"^# %%", (folder / f"{name}.txt").read_text(), flags=re.M)
        fields = dict(re.findall(r"^# (\w+): (.*)$", head, flags=re.M))
        self.cap_mb, self.expect = int(fields["cap_mb"]), json.loads(fields["expect"])
        self.holds, self.names, self.fixes = (
            fields.get("holds", ""),
            fields.get("names", ""),
            fields.get("fix", "").split(),
        )
        self.result_check, self.same = fields.get("check"), fields.get("same")
        self.is_proven = bool(self.result_check or self.same)
        self.follow = json.loads(fields["follow"]) if "follow" in fields else None
        self.guarded = next((index for index, cell in enumerate(cells) if cell.startswith(" guard")), len(cells) - 1)
        self.interrupt_after_s = float(fields.get("interrupt_after_s", "inf"))
        self.culprits = re.findall(r"^\s*(.*?)  # culprit$", "".join(cells), flags=re.M)
        self.cells = [cell.replace("  # culprit", "").split("\n", 1)[1] for cell in cells]

    def run(self, folder):
        with Kernel(folder, cap_mb=self.cap_mb) as kernel:
            for cell in self.cells[: self.guarded]:
                assert kernel.run(cell).ended == "ok"
            give_up_s = time.monotonic() + self.interrupt_after_s
            cell = "%%guard\n" + self.cells[self.guarded]
            kernel.run(cell, interrupt_when=lambda _: time.monotonic() > give_up_s, again_after_s=15)
            return kernel.report()

    def advice(self, report):
        return report["advice"][max(0, len(self.fixes) - 1)]

    def check(self, report, has_census=True):
        for key, wanted in self.expect.items():
            found = report
            for part in key.split("."):
                found = (found or {}).get(part)
            assert found in (wanted if isinstance(wanted, list) else [wanted]), f"{key} is {found}"
        assert not self.culprits or blank_code(report["where"]["source"]) in map(blank_code, self.culprits)
        first = next((holder["path"] for holder in report["holders"]), "")
        assert not has_census or re.search(self.holds, f"{first} {report['why']}"), report["why"]
        assert report["advice"] or report["cause"] != "host-oom"
        if has_census and self.fixes:
            assert [advice["id"] for advice in report["advice"][: len(self.fixes)]] == self.fixes, report["advice"]
            assert bool(self.advice(report)["edits"]) == (self.is_proven and self.follow is None), report["advice"]
        for advice in report["advice"] if has_census else ():
            assert all(parse_code(cell).body for cell in applied(self.cells, advice["edits"]) if "%" not in cell)


def applied(cells, edits, first=0):
    """The cells after a fix's edits, as JSON has them. Code to run first becomes a cell at the place `first`."""
    cells = list(cells)
    for edit in edits:
        if edit["old"] is None:
            cells.insert(first, edit["new"])
        else:
            assert sum(cell.count(edit["old"]) for cell in cells) == 1, edit
            cells = [cell.replace(edit["old"], edit["new"]) for cell in cells]
    return cells


def followed(cells, advice, first, by_hand=()):
    """The cells after a fix's edits, or after its recipe: the example in its place, and the changes made by hand.

    In those, `{example}` stands for an example that has no place of its own.
    """
    if advice["edits"]:
        return applied(cells, advice["edits"], first)
    edits = []
    if old := advice["instead_of"]:
        line = next(line for cell in cells for line in cell.split("\n") if old.partition("\n")[0] in line)
        edits.append({"old": old, "new": advice["code"].replace("\n", "\n" + re.match(" *", line)[0])})
    edits += [{"old": old, "new": new.replace("{example}", advice["code"])} for old, new in by_hand or ()]
    assert edits, advice
    return applied(cells, edits, first)


def records(name):
    choices = (HERE / folder / f"{name}.jsonl.gz" for folder in ("traces", "formats/1-585154d"))
    trace = next(filter(Path.exists, choices))
    lines = gzip.decompress(trace.read_bytes()).splitlines()
    if json.loads(lines[0])["format"] == 1:
        lines = [upgraded(lines[0])[-1], *(each for line in lines[1:] for each in upgraded(line))]
    return [parse(line) for line in lines]


def timeline_of(recorded):
    header, *rest = recorded
    timeline = Timeline(header)
    for record in rest:
        timeline.add(record)
    return timeline


def verdict_of(name, without=()):
    return judge(timeline_of([record for record in records(name) if not isinstance(record, without)]))


def report_of(name):
    return Report(verdict_of(name)).to_dict()


def save(name, trace, folder="traces"):
    """Keep a trace as a fixture, without the names of the machine that recorded it."""
    header, _, text = trace.read_text().partition("\n")
    header = {**json.loads(header), "host": "host", "boot": "", "scratch": "", "folder": "", "kernel": None, "env": {}}
    places = {str(HERE.parent): "/src", sys.prefix: "/usr", sys.base_prefix: "/usr"}
    for place, plain in places.items():
        text = re.sub(rf"{re.escape(place)}\b", plain, text)
    text = re.sub(r'("folders":\[)"[^"]*/nbguard/"', r'\1"/src/nbguard/"', text)  # another checkout may be installed
    text = re.sub(r"/tmp/tmp\w+", "/tmp/run", text)
    (HERE / folder).mkdir(exist_ok=True)
    (HERE / folder / f"{name}.jsonl.gz").write_bytes(gzip.compress(f"{json.dumps(header)}\n{text}".encode(), mtime=0))


if __name__ == "__main__":
    for name in sys.argv[1:] or NAMES:
        with tempfile.TemporaryDirectory() as scratch:
            Case(name).check(Case(name).run(scratch))
            save(name, next(Path(scratch, "runs").glob(f"*/{folders.TRACE}")))
        print(name, "right", flush=True)
