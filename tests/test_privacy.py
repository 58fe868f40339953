"""What reaches a run's folder and a cell's output, and what a stranger's trace can do. Every secret is made up."""

import json
import os
import shutil
import stat
from pathlib import Path

import pytest
from harness import Kernel, nbguard, need

from nbguard.source.dependencies import cells_needed
from nbguard.trace import folders, private, writer
from nbguard.trace.privacy import allowed_environment, printable
from nbguard.trace.reader import parse

SECRET = "Sunflower"
KEEPS_VIEWS = f"""%%guard
import time, numpy as np
firsts, password = [], "{SECRET}"  # {SECRET}
for step in range(150):
    hidden = np.full((512, 1024), step, "float64")
    firsts.append(hidden[0])  # {SECRET}
    time.sleep(0.02)"""


def all_in(folder):
    return "".join(path.read_text(errors="replace") for path in Path(folder).rglob("*") if path.is_file())


@pytest.mark.parametrize(
    "cell",
    [
        f"config = {{}}\nconfig['{SECRET}']",
        f"raise OSError('cannot log in with ' + '{SECRET.lower()}'.title())",
        f"!python -c 'import sys; raise OSError(sys.argv[1])' {SECRET}",
        f"import os\nos.write(2, b'token {SECRET}\\n')\nos.abort()",
    ],
)
def test_a_failure_leaves_its_text_in_the_private_folder_alone(kernel, cell):
    shown = kernel.run(f"%%guard\n{cell}").frames
    report = kernel.report()
    assert report["outcome"] != "completed"
    if not kernel.manager.is_alive():
        shown += kernel.restart().frames
    assert SECRET not in all_in(kernel.runs) + str(shown + kernel.run("%guard report").frames)
    assert SECRET in all_in(private.folder_of(report["id"]))
    assert stat.S_IMODE(os.stat(private.folder_of(report["id"])).st_mode) == 0o700


def test_a_rescue_shows_no_string_of_the_cell(kernel):
    cell = f"password, kept = '{SECRET}', []\nwhile True: kept.append(b'x' * (1 << 20))"
    result = kernel.run(f"%%guard --rescue --limit 200M\n{cell}")
    assert result.ended == "Rescued"
    assert "kernel and its variables are intact" in str(result.errors)
    assert SECRET not in str(result.frames) + str(result.errors) + all_in(kernel.runs)


def test_standby_keeps_nothing_of_unrelated_cells_that_failed(kernel):
    kernel.run(f"unrelated_name = {{}}['{SECRET}']")
    kernel.run(f"!python -c 'raise UnrelatedError' {SECRET}")
    assert kernel.run("import ctypes\nctypes.string_at(0)").ended == "kernel-died"
    report = kernel.report()
    saved = all_in(kernel.runs) + all_in(private.folder_of(report["id"]))
    assert "string_at" in saved
    assert [word for word in (SECRET, "unrelated_name", "KeyError", "UnrelatedError") if word in saved] == []


@pytest.mark.oom
def test_a_copied_run_gives_the_same_verdict_and_no_edit_that_needs_the_missing_text(tmp_path):
    need("numpy")
    with Kernel(tmp_path, cap_mb=400) as kernel:
        assert kernel.run(KEEPS_VIEWS).ended == "kernel-died"
        here = kernel.report()
    shutil.copytree(kernel.runs / here["id"], tmp_path / "copy")
    elsewhere = {"XDG_STATE_HOME": str(tmp_path / "other home")}
    copied = nbguard("report", tmp_path / "copy", "--json", cwd=tmp_path, env=elsewhere).stdout
    there = json.loads(copied)

    assert SECRET in here["advice"][0]["edits"][0]["new"]
    assert SECRET not in copied + all_in(kernel.runs)
    assert [there[key] for key in ("cause", "why", "holders")] == [here[key] for key in ("cause", "why", "holders")]
    assert [advice["id"] for advice in there["advice"]] == [advice["id"] for advice in here["advice"]]
    assert there["advice"][0]["edits"] == []


def test_the_text_of_a_run_whose_folder_is_gone_is_removed(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    gone, there = (tmp_path / f"20260101-000000-00000{number}" for number in range(2))
    there.mkdir()
    for folder in (gone, there):
        private.keep(str(folder), {"line": SECRET})
    monkeypatch.setattr(private, "ORPHAN_AFTER_S", -1)
    private.remove_orphans(known_ids=[])
    assert [private.read(folder.name) for folder in (gone, there)] == [{}, {"line": SECRET}]


@pytest.mark.parametrize("run_id", ["", "..", "../other", "20260101-../../-000000"])
def test_a_strangers_trace_names_no_folder_in_the_home(run_id):
    assert private.folder_of(run_id) is None


@pytest.mark.parametrize(
    ("cell", "needed"),
    [
        ("{}['lr']", []),
        ("os.getcwd()", [0]),
        ("print(size)", [2]),
        ("train()", [2, 3, 4, 5, 7]),
        ("get_ipython().run_cell_magic('time', '', 'rows')", [2, 4, 5]),
    ],
)
def test_the_cells_that_make_or_change_what_a_cell_uses(cell, needed):
    earlier = [
        "import os, wandb",
        "wandb.login(key='k')\nos.environ['A'] = 'b'",
        "size = 5",
        "def train():\n    log = 1\n    return rows, log, rate",
        "rows = [0] * size",
        "rows.append(1)",
        "log = 'x'\nprint(rows)",
        "rate = 0.1",
    ]
    assert cells_needed(cell, earlier) == needed


def test_only_listed_environment_variables_are_kept():
    environment = {"PJRT_DEVICE": "TPU", "HF_TOKEN": SECRET, "HOME": "/home/ann", "PJRT_DEVICE_KEY": SECRET}
    assert allowed_environment(environment) == {"PJRT_DEVICE": "TPU"}


@pytest.mark.parametrize("code", ["\x1b[2J", "\x1b]0;title\x07", "\x1bc", "\x9b2J", "\x08", "\r", "\u202e", "\ud800"])
def test_control_codes_in_a_trace_do_not_survive_reading(code):
    fields = {"k": "settings", "values": {f"a{code}b": f"a{code}b"}}
    for text in next(iter(parse(json.dumps(fields).encode()).values.items())):
        assert text.replace("\n", "").isprintable()
        assert (text[0], text[-1]) == ("a", "b")


def test_other_languages_stay_readable():
    assert printable("模型\tданные\n🙂") == "模型\tданные\n🙂"


def test_run_folders_are_private_and_ignored_by_git(tmp_path, monkeypatch):
    monkeypatch.setenv("NBGUARD_DIR", str(tmp_path / "runs"))
    folder = Path(folders.create_run_folder())
    folders.save(folder, folders.REPORT_TEXT, "text")
    writer.append(str(folder / folders.TRACE), {"k": "end"})
    assert [stat.S_IMODE(path.stat().st_mode) for path in (folder, *folder.iterdir())] == [0o700, 0o600, 0o600]
    assert (folder.parent / ".gitignore").read_text() == "*\n"


def test_a_folder_with_the_users_files_is_not_hidden_from_git(tmp_path, monkeypatch):
    (tmp_path / "train.py").touch()
    monkeypatch.setenv("NBGUARD_DIR", str(tmp_path))
    folders.create_run_folder()
    assert not (tmp_path / ".gitignore").exists()
