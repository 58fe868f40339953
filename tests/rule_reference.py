"""Writes docs/fixes.md from the rules: `python tests/rule_reference.py`. A test checks that the page is current."""

import re
from pathlib import Path
from unittest import mock

from advising import fix
from rule_examples import EXAMPLES

from nbguard import fixes

PAGE = Path(__file__).parent.parent / "docs" / "fixes.md"
HEAD = """\
# Every fix

`python tests/rule_reference.py` writes this page from the rules. The id is `advice[].id` in `--json`, and the words are
those for the rule's first example. [Advice](advice.md) explains the kinds of edit. A rule that can edit gives a recipe
wherever its edit might not be safe.
"""
SUBJECTS = {
    "ranks": "Ranks and workers",
    "training": "Training",
    "data": "Data",
    "failures": "Other failures",
}


def words(rule):
    example = next(example for example in EXAMPLES if example.rule is rule and example.wanted)
    with mock.patch.object(fixes, "MAX_FIXES", 100):
        text = fix(example.verdict(), rule.id).text
    return re.sub(r" (?:That saves about|Do so only if) .*", "", text)


def row(rule):
    kind = rule.safety.name.capitalize() if rule.safety else ""
    cells = [f"`{rule.id}`", rule.evidence, words(rule), kind]
    return "| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |"


def page():
    lines = [HEAD]
    for subject, rules in fixes.all_rules().items():
        lines += [f"## {SUBJECTS[subject]}", "", "| Id | Evidence | Advice | Edit |", "|---|---|---|---|"]
        lines += [*map(row, rules), ""]
    return "\n".join(lines)


if __name__ == "__main__":
    PAGE.write_text(page())
