"""Where frames go: a notebook's output area, or a terminal."""

from __future__ import annotations

import sys
import time
from typing import Any

from ..diagnosis.timeline import Timeline
from ..diagnosis.verdict import Forecast
from ..report import live
from ..report.model import Report
from . import host

WIDGET_TYPE = "application/vnd.jupyter.widget-view+json"
IF_IT_DIES = "If the kernel dies, run %load_ext nbguard to see why."


class View:
    """The text view. On a terminal it adds a line now and then, since it cannot redraw among the user's output."""

    def __init__(self) -> None:
        self._stream = sys.stderr
        self._shown_s = time.monotonic()
        self._shown_share = 0.0
        self._warned = False

    def open(self, timeline: Timeline) -> None:
        """Show the first frame, before the guarded code runs."""

    def calm(self, timeline: Timeline, forecast: Forecast | None) -> None:
        share = timeline.points[-1].used_bytes / (timeline.limit_bytes or 1)
        waited_s = time.monotonic() - self._shown_s
        if waited_s > 60 or (waited_s > 1 and abs(share - self._shown_share) > 0.1):
            self._shown_s, self._shown_share = time.monotonic(), share
            print(live.line(timeline, forecast), file=self._stream, flush=True)

    def danger(self, report: Report) -> None:
        if not self._warned:
            self._warned = True
            print(live.brief(report.verdict), file=self._stream, flush=True)
        self.calm(report.timelines[0], report.verdict.forecast)

    def close(self, report: Report | None) -> None:
        if report:
            text = report.to_text() if report.verdict.needs_attention else live.brief(report.verdict)
            print(text, file=self._stream, flush=True)


class _Output:
    """One updatable output of the running cell.

    It sends on the kernel's session directly: IPython's display() would flush the user's streams, follow whichever cell
    ran last, and be caught by their Output widgets and %%capture.
    """

    def __init__(self, shell: Any, display_id: str) -> None:
        self._kernel, self._id = host.kernel_of(shell), display_id
        self._parent = dict(shell.parent_header)
        self.shown = False

    def show(self, data: dict[str, object]) -> None:
        kind, self.shown = "update_display_data" if self.shown else "display_data", True
        content = {"data": data, "metadata": {}, "transient": {"display_id": self._id}}
        self._kernel.session.send(self._kernel.iopub_socket, kind, content, parent=self._parent)


class NotebookView(View):
    """A lasting output that survives a kill, a reload and papermill, with a live widget beside it if asked for."""

    def __init__(self, shell: Any, name: str, widget: bool, verdict_url: str | None) -> None:
        super().__init__()
        self.lasting = _Output(shell, f"nbguard-{name}")
        self._panel = _Output(shell, f"nbguard-{name}-panel")
        self._wants_widget = widget
        self._widget: Any = None
        self._poller = live.poller(verdict_url) if verdict_url else ""

    def open(self, timeline: Timeline) -> None:
        self._strip(timeline, None)
        if self._wants_widget:
            import ipywidgets

            self._widget = ipywidgets.HTML(live.panel(timeline, None), layout={"width": "100%"})
            self._show_widget()

    def _show_widget(self) -> None:
        view = {"version_major": 2, "version_minor": 0, "model_id": self._widget.model_id}
        self._panel.show({WIDGET_TYPE: view, "text/plain": ""})

    def _strip(self, timeline: Timeline, forecast: Forecast | None) -> None:
        self._show(live.strip(timeline, forecast, IF_IT_DIES) + self._poller, live.line(timeline, forecast))

    def _show(self, html: str, text: str) -> None:
        self.lasting.show({"text/html": html, "text/plain": text})

    def calm(self, timeline: Timeline, forecast: Forecast | None) -> None:
        if self._widget is None:
            self._show(live.panel(timeline, forecast) + self._poller, f"{live.line(timeline, forecast)}\n{IF_IT_DIES}")
        else:
            self._strip(timeline, forecast)
            self._widget.value = live.panel(timeline, forecast)

    def danger(self, report: Report) -> None:
        self._show(live.lasting(report, IF_IT_DIES) + self._poller, live.brief(report.verdict))
        self._drop_widget()

    def _drop_widget(self) -> None:
        """A saved notebook would show "model not found" in its place."""
        widget, self._widget = self._widget, None
        if widget is not None:
            self._panel.show({"text/plain": ""})
            for part in (widget.layout, widget.style, widget):
                part.close()

    def close(self, report: Report | None) -> None:
        self._drop_widget()
        if report:
            self._show(live.lasting(report, ""), report.to_text())
        elif self.lasting.shown:
            self.lasting.show({"text/plain": ""})
