"""What holds for every rule, tried on the examples that each one carries."""

import re
from dataclasses import replace

import pytest
import rule_reference
from advising import applied, fix, ids
from rule_examples import EXAMPLES, RULES

from nbguard import fixes
from nbguard.blanking.code import blank_code
from nbguard.fixes.rule import Safety
from nbguard.report.model import Report

every_example = pytest.mark.parametrize("example", EXAMPLES, ids=lambda example: example.rule.id)
CODE_EXAMPLES = [example for example in EXAMPLES if not example.seen.is_log]
every_piece_of_code = pytest.mark.parametrize("example", CODE_EXAMPLES, ids=lambda example: example.rule.id)


@pytest.fixture(autouse=True)
def every_fix_is_shown_and_no_fault_is_hidden(monkeypatch, capsys):
    monkeypatch.setattr(fixes, "MAX_FIXES", 100)
    monkeypatch.setenv("NBGUARD_DEBUG", "1")
    yield
    assert capsys.readouterr().err == ""


@every_example
def test_an_example_gets_its_edit_its_recipe_or_nothing(example):
    verdict = example.verdict()
    if example.wanted is None:
        assert example.rule.id not in ids(verdict)
        return
    advice = fix(verdict, example.rule.id)
    assert bool(advice.edits) == example.has_edit
    if example.has_edit:
        assert example.wanted in applied(example.cells, advice).replace("  # here", "")
    else:
        assert example.wanted in f"{advice.text}\n{advice.code}"
        assert len(advice.code.splitlines()) <= 6
        assert ("only if" in advice.text) == bool(example.rule.condition)


def test_each_rule_has_its_own_id_and_an_example_of_all_that_it_may_do():
    assert len({rule.id for rule in RULES}) == len(RULES)
    assert {example.rule.id for example in EXAMPLES if example.wanted} == {rule.id for rule in RULES}
    assert {example.rule.id for example in EXAMPLES if example.has_edit} == {rule.id for rule in RULES if rule.safety}
    assert all(rule.cost for rule in RULES if rule.safety is Safety.TRADE or rule.changes_results)


def test_a_rule_that_declares_no_safety_gets_no_edit(monkeypatch):
    example = next(example for example in EXAMPLES if example.rule.id == "detach" and example.has_edit)
    monkeypatch.setattr(fixes, "all_rules", lambda: {"training": [replace(example.rule, safety=None)]})
    assert [advice.edits for advice in example.verdict().advice] == [[]]


@every_piece_of_code
def test_blanked_code_gets_the_same_advice_and_no_edit_to_a_blanked_line(example):
    marked = re.compile(r"  # (here|running)$", re.MULTILINE)
    blanked = example.verdict(lambda code: blank_code(code, lambda text: text.startswith("#")))
    assert marked.search(example.cells)
    assert ids(blanked) == ids(example.verdict())
    assert not any("…" in edit.new for advice in blanked.advice for edit in advice.edits)


@every_piece_of_code
def test_advice_shows_none_of_the_users_strings_or_comments(example):
    def with_secrets(code):
        code = re.sub(r"(?m)(\w\(.*[\w'\"])\)(  # \w+)?$", r"\1, token='Hunter2')\2", code)
        return re.sub(r"(?m)^(?![%!#])(.+)$", r"\1  # Hunter2", code)

    verdict = example.verdict(with_secrets)
    verdict.where = None  # a made-up diagnosis has not been through a trace
    assert "Hunter2" not in Report(verdict).to_text() + Report(verdict).fragment() + repr(verdict.advice)


def test_the_reference_is_that_of_todays_rules():
    assert rule_reference.PAGE.read_text() == rule_reference.page(), "run python tests/rule_reference.py"
