"""What a growing line was doing. The probes' phase comes first; file reads and the user's wording support it."""

from __future__ import annotations

import ast
import re

from ..trace.frames import CHECKPOINT, DATA, EVALUATION, IMPORTING, MODEL, OPTIMIZER, TRAINING
from . import syntax
from .blame import Site, keeper, source_of, text_of
from .timeline import Timeline

LOADING = (IMPORTING, DATA, MODEL, OPTIMIZER)
_SAVES = re.compile(r"(?<![a-z])(save\w*|dumps?|to_pickle|serialize\w*)\(|(?<!load_)state_dict\(")
_WEIGHTS = re.compile(r"model|weight|state|param|checkpoint|ckpt|\.pt\b|\.pth\b|safetensors|pretrained")
_READS = re.compile(r"(?<![a-z])(i?m?read\w*|open|load\w*|from_?file|from_pretrained|fetch\w*|decode)\(")
_DATA = re.compile(
    r"(?<![a-z])(data(set)?|rows|records|corpus|texts|images|samples|examples|docs|documents|df)(?![a-z])"
)
_EVALUATES = re.compile(r"(?<![a-z])(eval(uat\w+)?|val(id(ation)?)?|test|dev)_?(load|dl|set|data|ds|batch|step|row)")
_PREDICTIONS = re.compile(r"logit|pred(s|ict|_)|probs|probabilit")
_LEARNS = re.compile(r"\.backward\(|\.step\(|\.(partial_)?fit\(")
_STEPS = re.compile(r"(?<![a-z])(step|epoch|batch|iteration|loader)|^while true")


def activity(timeline: Timeline, site: Site) -> str | None:
    if site.phase in (IMPORTING, CHECKPOINT, EVALUATION, OPTIMIZER) or site.frame is None:
        return site.phase
    text, source = text_of(timeline, site.frame), source_of(timeline, site.frame).lower()
    stores = keeper(timeline, site.frame)
    kept_as = source_of(timeline, stores).lower() if stores else source
    loops = [syntax.lines_of(text, loop).lower() for loop in syntax.loops_around(text, site.frame.line)]
    header = loops[-1].partition("\n")[0].strip() if loops else source.partition(" for ")[2]
    learning = bool(loops and _LEARNS.search(loops[-1])) or site.phase == TRAINING
    stepping = learning or (bool(loops) and bool(_STEPS.search(header)))
    reads_files = site.read_bytes >= site.bytes / 20

    if re.match(r"(import|from) ", source):
        return IMPORTING
    if _SAVES.search(source) and not (loops and stores and "state_dict()." not in header and site.visits > 2):
        return CHECKPOINT
    if not learning and (_EVALUATES.search(header) or _predicts(text, site.frame.line, kept_as)):
        return EVALUATION
    if (stepping and stores) or site.phase == TRAINING:
        return TRAINING
    if _READS.search(source) or (_READS.search(header) and not stepping):
        return MODEL if _WEIGHTS.search(source) or site.phase == MODEL else DATA
    if site.phase:
        return site.phase
    if reads_files and not stepping:
        return MODEL if _WEIGHTS.search(source) else DATA
    target = re.split(r" = |\.append|\.extend", kept_as)[0]
    itemised = " for " in source or (loops and stores and not header.startswith("while"))
    return DATA if itemised and not stepping and _DATA.search(target) else None


def _predicts(text: str, line: int, source: str) -> bool:
    around = syntax.enclosing(text, line)
    no_gradients = any(
        isinstance(node, ast.With) and re.search("no_grad|inference_mode", ast.unparse(node.items[0]))
        for node in around
    )
    repeated = bool(syntax.loops_around(text, line)) or " for " in source
    named = _PREDICTIONS.search(source) is not None
    return repeated and (named or (no_gradients and ".eval()" in text)) and not _LEARNS.search(text)


def is_kept_each_pass(timeline: Timeline, site: Site) -> bool:
    """Whether the line, or the one that stores its value, adds to memory on pass after pass."""
    return site.frame is not None and site.visits >= 3 and keeper(timeline, site.frame) is not None


def planned_bytes(timeline: Timeline, site: Site) -> int | None:
    """What a line will have added when its loop ends, where the loop's length is written in the source."""
    frame = site.frame
    traced = [g for g in site.process.growth if g.visits and g.bytes > 0 and frame and g.frame == frame]
    count = syntax.passes(text_of(timeline, frame), frame.line) if frame and traced else None
    return count * sum(g.bytes for g in traced) // sum(g.visits for g in traced) if count else None
