"""Whatever `%guard list` shows finds its run, and `compare` picks the two that were meant."""

import itertools
import json
import re
import shlex

import pytest
from harness import nbguard as nbguard_command
from test_report import job
from test_report import save as save

import nbguard
from nbguard.cli import main
from nbguard.errors import NbguardError
from nbguard.notebook.magics import _fix_arguments
from nbguard.report.compare import compare_named
from nbguard.report.saved import list_runs
from nbguard.trace.run_names import name_in, pair_in, without_comment

LONG = "python train.py --model roberta-large --data whole --learning-rate"


@pytest.fixture
def run(save):
    clock = itertools.count(1_700_000_000, 1000)

    def run(*labels, **fields):
        now = next(clock)
        header, *rest = job(**{"ending": "ok", "each_mib": 100, "since": now, "started": now, **fields})
        return save([header, *({"k": "cell", "label": label} for label in labels), *rest]).name

    return run


def compared(typed):
    return [saved.folder.name for saved in pair_in(typed)]


def test_every_listed_name_finds_its_run(run, capsys, tmp_path_factory, monkeypatch):
    monkeypatch.chdir(folder := tmp_path_factory.mktemp("work"))
    (folder / "train.sh").write_text("true")
    run("cell 3"), run("cell 31"), run("block"), run("cell 7", "cell 8", mode="session")
    for name in ("try #2", "run#3", "Ada's  best", '"quoted"', "a name that is far too long for the list's column"):
        run("cell 3", name=name)
    for command in ("./train.sh", "python -c 'print(1)'", f"{LONG} -a", f"{LONG} -b", f"sh {LONG}"):
        run("command", mode="command", command=command)

    rows = [re.split(r"  +", line)[:2] for line in str(list_runs()).splitlines()[1:]]
    assert sum(name.endswith("...") for _, name in rows) == 2
    for run_id, name in rows:
        assert nbguard.load(name).id == run_id
        for typed in (name, shlex.quote(name), f'"{name}"', f"{shlex.quote(name)}  # this one"):
            assert nbguard.load(name_in(typed)).id == run_id, typed
            assert nbguard.load(_fix_arguments(f"2 --run {typed}")[0]).id == run_id, typed
        for words in ([name], name.split() if "'" not in name else [name]):
            assert main(["report", *words]) == 0
            assert run_id in capsys.readouterr().out


def test_a_session_is_found_by_a_cell_that_it_has_gone_on_from(run):
    guarded, session = run("cell 2"), run("cell 2", "cell 3", "cell 4", mode="session")
    assert (nbguard.load("cell 2").id, nbguard.load("cell 3").id) == (guarded, session)


@pytest.mark.parametrize(
    ("typed", "asked"),
    [
        ("", (None, 1)),
        ("2  # not --run cell 3", (None, 2)),
        ("--run cell 3", ("cell 3", 1)),
        ("--run cell 3 2", ("cell 3", 2)),
        ("--run='cell 3' 2", ("cell 3", 2)),
        ("--run cell 4", ("cell 4", 1)),
    ],
)
def test_a_fix_has_a_number_and_a_name_of_several_words(run, typed, asked):
    run("cell 3")
    assert _fix_arguments(typed) == asked


def test_a_comment_begins_only_at_the_start_of_a_word():
    assert without_comment("--name run#1 --name 'a # b'  # it's a note") == "--name run#1 --name 'a # b'"


def test_compare_takes_the_last_two_that_were_meant(run):
    _, x1, only, x2 = run(name="x"), run(name="x"), run("cell 3"), run(name="x")
    latest = run("cell 5")
    run("cell 6", mode="session")
    assert compared("x x") == compared("x") == compared("'x' x  # again") == [x1, x2]
    assert compared("") == compared("# a note") == compared("cell 5") == [x2, latest]
    assert compared("cell 3") == compared("cell 3 cell 5") == [only, latest]
    assert compared("'cell 5' x") == [latest, x2]
    assert f"x ({x1})" in str(compare_named("x x"))
    assert str(compare_named("cell 3 cell 3")).startswith("A and B are the same run")


def test_the_hosts_of_a_job_are_one_run(run):
    hosts = [run(job="j", nodes=2, node=node, host=f"host{node}", started=at) for at in (1e9, 2e9) for node in (0, 1)]
    assert compared("") == compared("j j") == hosts[1::2]


def test_compare_says_what_is_missing(run, capsys):
    with pytest.raises(NbguardError, match="there are none"):
        pair_in("")
    run(name="x")
    for typed, problem in {"": "only one", "x": "only one", "x y": "no run matches 'y'", "x x x": "neither"}.items():
        assert main(["compare", *typed.split()]) == 2
        assert problem in capsys.readouterr().err


def test_a_run_past_its_limit_is_not_close_to_it(run):
    run(), run(each_mib=950)
    assert "(182%)" in (text := str(compare_named("")))
    assert text.startswith("Both runs completed, though over the limit")
    assert nbguard.load().headline == "Completed, but over the limit of host RAM"


def test_a_command_is_found_with_the_arguments_that_are_not_listed(tmp_path):
    for rate in "23":
        nbguard_command("run", "--", "true", "--rate", rate, cwd=tmp_path)
    ids = [json.loads(nbguard_command("report", f"true --rate {n}", "--json", cwd=tmp_path).stdout)["id"] for n in "23"]
    assert ids[0] != ids[1]
    assert nbguard_command("list", cwd=tmp_path).stdout.count("true --rate …") == 2
