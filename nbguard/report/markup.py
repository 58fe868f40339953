"""Renders the packaged templates.

Jupyter strips `<style>`, `<svg>` and scripts from an untrusted notebook, so the templates use inline styles and
data-URI images only. They set no text colour, and so follow any theme.
"""

from __future__ import annotations

import base64
import re
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

from ..trace.privacy import printable
from ..units import format_duration, format_size

if TYPE_CHECKING:
    from jinja2 import Environment

TEMPLATES = Path(__file__).with_name("templates")
# Each has a contrast of at least 3.8 on white and on JupyterLab's dark background.
TONES = {"bad": "#e0453a", "warn": "#b87400", "good": "#1a9270", "plain": "#3f83cc", "muted": "#7a8088"}
_STYLES = {
    "mono": "font-family:Menlo,Consolas,'DejaVu Sans Mono',monospace;font-size:12px",
    "faint": "opacity:0.72",
    "rule": "1px solid rgba(128,128,128,0.28)",
    "wash": "background-color:rgba(128,128,128,0.12)",
}


def size(size_bytes: float | None) -> str:
    return "unknown" if size_bytes is None else format_size(size_bytes)


def _clean(value: object) -> object:
    return printable(value) if type(value) is str else value


@cache
def _environment() -> Environment:
    import jinja2  # 40 ms, which text and JSON output need not pay

    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(TEMPLATES),
        autoescape=True,
        auto_reload=False,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=jinja2.StrictUndefined,
        finalize=_clean,
    )
    environment.filters.update(size=size, duration=format_duration, ticks=re.compile(r"`([^`\n]+)`").split)
    environment.globals.update(_STYLES, tones=TONES)
    return environment


def render(template: str, /, **values: object) -> str:
    return _environment().get_template(template).render(values)


def image(template: str, /, **values: object) -> str:
    return "data:image/svg+xml;base64," + base64.b64encode(render(template, **values).encode()).decode()


class Shown:
    """Shows itself as HTML in a notebook and as text anywhere else."""

    def to_text(self) -> str:
        raise NotImplementedError

    def _repr_html_(self) -> str:
        raise NotImplementedError

    @property
    def title(self) -> str:
        return self.to_text().partition("\n")[0]

    def to_html(self) -> str:
        """A self-contained page."""
        return render("page.html", title=self.title, body=self._repr_html_())

    def __repr__(self) -> str:
        return self.to_text()


class Page(Shown):
    def __init__(self, text: str, html: Callable[[], str]) -> None:
        self._text, self._html = printable(text), html

    def to_text(self) -> str:
        return self._text

    def _repr_html_(self) -> str:
        return self._html()
