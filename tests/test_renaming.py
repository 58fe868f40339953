"""No verdict depends on what the user's variables, parameters, functions or classes are called."""

import ast
import builtins
import re
from dataclasses import fields, is_dataclass

import pytest
from recorded import NAMES, Case, records, timeline_of

from nbguard.report.judge import judge
from nbguard.source.parser import parse
from nbguard.trace import records as r

# Each of these suggests something that a variable need not be.
MISLEADING = ["val_loader", "model_weights", "dataset", "logits", "save_checkpoint", "load_data", "barrier", "rank"]
STRING_OR_WORD = re.compile(r"""f?"[^"\n]*"|f?'[^'\n]*'|(?<![\w.%])[A-Za-z_]\w*""")


def users_names(texts):
    """Not those that are also a keyword, an attribute or an import: a library may ask for them by name."""
    nodes = [node for text in texts for node in ast.walk(parse(text))]
    bound = {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    bound |= {node.arg for node in nodes if isinstance(node, ast.arg)}
    bound |= {node.name for node in nodes if isinstance(node, ast.FunctionDef | ast.ClassDef)} - {
        method.name
        for node in nodes
        if isinstance(node, ast.ClassDef)
        for method in node.body
        if hasattr(method, "name")
    }
    fixed = {node.asname or node.name for node in nodes if isinstance(node, ast.alias)}
    return sorted(bound - fixed - {"self", "_"} - set(dir(builtins)))


def renamed(value, names):
    """A record, as the same run under the new names would have written it."""

    def in_code(text):
        def swap(word):
            keyword = re.match(r"=[^=]", text[word.end() : word.end() + 2])
            return word[0] if keyword else names.get(word[0], word[0])

        return STRING_OR_WORD.sub(swap, text)

    def in_path(path):
        path = re.sub(r"(?<=\(\)\.)\w+", lambda word: names.get(word[0], word[0]), path)
        return re.sub(r"^\w+", lambda word: names.get(word[0], word[0]), path)

    match value:
        case r.Source() | r.Cell():
            value.text = in_code(value.text)
        case r.Unblanked():
            is_code = ("source ", "cell ", "line ")
            value.texts = {key: in_code(text) if key.startswith(is_code) else text for key, text in value.texts.items()}
        case r.Frame(user=True):
            value.source, value.function = in_code(value.source), in_path(value.function)
        case r.Holder(kind="variable" | "local"):
            value.name, value.root, *value.aliases = map(in_path, (value.name, value.root, *value.aliases))
    for part in (getattr(value, field.name) for field in fields(value)):
        for inner in part if isinstance(part, list) else [part]:
            if is_dataclass(inner):
                renamed(inner, names)
    return value


def essence(verdict):
    where, failure = verdict.where, verdict.first_failure
    return (
        (verdict.outcome, verdict.cause, verdict.confidence, verdict.pattern, verdict.why_confidence),
        (where and (where.file, where.line), failure, verdict.shares),
        [(holder.bytes, holder.items, holder.pid) for holder in verdict.holders],
        [(advice.id, bool(advice.edits), advice.changes_results) for advice in verdict.advice],
    )


@pytest.mark.parametrize("name", NAMES)
def test_every_case_keeps_its_verdict(name):
    texts = [record.text for record in records(name) if isinstance(record, r.Source | r.Cell)]
    old = users_names(texts)
    assert old or not re.search(r"^\w+ = ", Case(name).cells[Case(name).guarded], re.MULTILINE)
    wanted = essence(judge(timeline_of(records(name))))
    for shift in (None, 0, 3, 5):
        stems = ["v"] if shift is None else MISLEADING[shift:] + MISLEADING[:shift]
        names = {each: f"{stems[place % len(stems)]}_{place}" for place, each in enumerate(old)}
        assert essence(judge(timeline_of([renamed(record, names) for record in records(name)]))) == wanted, names
