"""Blanks the arguments of a command line."""

from __future__ import annotations

import re

from . import BLANK
from .known_words import KNOWN_STRINGS

MAX_WORDS = 60
_PROGRAM = re.compile(r"[\w./+-]{1,200}|\{[\w.]{1,80}\}")
_FLAG = re.compile(r"-[A-Za-z]|--[A-Za-z][\w-]{0,40}")
_SCRIPT = re.compile(r"[\w./+-]{1,200}\.(?:py|sh)")
_MODULE = re.compile(r"[A-Za-z_][\w.]{0,100}")
_COUNT_FLAG = re.compile(r"--(?:nproc[-_]per[-_]node|nnodes|num_(?:processes|machines|gpus|nodes|accelerators))")
_HELPERS = re.compile(r"multiprocessing\.\w+|resource_tracker|compile_worker")
_IS_PYTHON = re.compile(r"python|executable|torchrun|accelerate|deepspeed")


def blank_command(command: str) -> str:
    """What is left says which program it is: its name, its script or module, its flags' names and its ranks."""
    words = command.split()[:MAX_WORDS]
    kept: list[str] = []
    for place, word in enumerate(words):
        if "'" in word or '"' in word:  # inside quotes anything may look like a flag
            kept.append(BLANK)
            break
        kept.append(_blank_word(word, words[:place]))
        if word == "-c":
            kept += _HELPERS.findall(command)[:1] or [BLANK]
            break
    return re.sub(f"{BLANK}(?: {BLANK})+", BLANK, " ".join(kept))


def _blank_word(word: str, earlier: list[str]) -> str:
    name, equals, value = word.partition("=")
    if name in KNOWN_STRINGS or _FLAG.fullmatch(name):
        is_a_count = _COUNT_FLAG.fullmatch(name) and value.isdigit()
        return word if is_a_count or not equals else f"{name}={BLANK}"
    if not earlier:
        return word if _PROGRAM.fullmatch(word) else BLANK
    is_module = earlier[-1] == "-m" and _MODULE.fullmatch(word) and _IS_PYTHON.search(earlier[0])
    is_a_count = _COUNT_FLAG.fullmatch(earlier[-1]) and word.isdigit()
    is_script = _SCRIPT.fullmatch(word) or (len(earlier) == 1 and "python" in earlier[0] and _PROGRAM.fullmatch(word))
    return word if is_module or is_a_count or is_script else BLANK
