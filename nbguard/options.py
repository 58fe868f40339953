"""The options of a guarded run, shared by the magic, the context manager and the command."""

from __future__ import annotations

import argparse
from typing import NamedTuple, NoReturn

from .errors import NbguardError
from .units import parse_size

VIEWS = ("widget", "html", "text")


class Options(NamedTuple):
    limit_bytes: int | None = None
    name: str | None = None
    view: str | None = None
    rescue: bool = False
    stop_trainer: bool = False


class Parser(argparse.ArgumentParser):
    """Raises where argparse would exit, which a kernel must not."""

    def error(self, message: str) -> NoReturn:
        raise NbguardError(message)


def _size(text: str) -> int:
    try:
        return parse_size(text)
    except NbguardError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def add_run_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--limit",
        type=_size,
        metavar="SIZE",
        help="measure against this much RAM (16G, 16 gb, 1.5GiB) if it is tighter than the real limit",
    )
    parser.add_argument("--name", metavar="TEXT", help="a name to find the run by")
    parser.add_argument("--rescue", action="store_true", help="stop the work just before the limit is reached")


def join_sizes(words: list[str]) -> list[str]:
    """Make one word of the size in `--limit 16 gb`."""
    joined: list[str] = []
    for index, word in enumerate(words):
        if word == "--":
            return joined + words[index:]
        follows_size = joined[-2:-1] == ["--limit"] or (bool(joined) and joined[-1].startswith("--limit="))
        if follows_size and word.lower().removesuffix("b").removesuffix("i") in ("k", "m", "g", "t"):
            joined[-1] += word
        else:
            joined.append(word)
    return joined
