"""The frames of a run in progress. Any of them may be the last thing that the user sees."""

from __future__ import annotations

from ..timeline.history import Timeline
from ..trace.privacy import printable
from ..units import MIB, format_duration, format_size
from ..unpatched import os
from . import bands, chart, parts
from .elements import Content, tag
from .hosts import Host, against_limit, share_of_limit
from .model import Report
from .parts import div, span
from .poller import script
from .styles import FAINT, SANS, TONES, stressed
from .text import labelled_why, one_line
from .verdict import Forecast, Verdict

SPARK_COLUMNS = 30


def _used_bytes(timeline: Timeline) -> int | None:
    return timeline.points[-1].used_bytes if timeline.points else None


def _tone(timeline: Timeline, forecast: Forecast | None) -> str:
    share = share_of_limit(timeline, _used_bytes(timeline))
    return "bad" if share > 0.95 else "warn" if share > 0.85 or (forecast and forecast.warn) else "plain"


def _biggest_grower(timeline: Timeline) -> str:
    if not timeline.points or timeline.first is None:
        return ""
    before, now = timeline.first.row, timeline.points[-1].row
    before_kib = dict(zip(before[::5], before[2::5], strict=False))
    # Private memory, because a process's part of shared pages rises when a sibling exits.
    growth = ((kib - before_kib.get(pid, 0), pid) for pid, kib in zip(now[::5], now[2::5], strict=False))
    grown_kib, pid = max(growth, default=(0, 0))
    process = timeline.by_pid.get(pid)
    return f"{process.label} grew most (+{format_size(grown_kib << 10)})" if process and grown_kib << 10 > MIB else ""


def _elapsed(timeline: Timeline) -> str:
    return format_duration(max(0, timeline.now_s - timeline.start_s))


def _heading(host: Host, tone: str) -> Content:
    timeline, used_bytes = host.timeline, _used_bytes(host.timeline)
    if used_bytes is None:
        return div("Waiting for the first sample", style=FAINT)
    words: list[Content] = [span(format_size(used_bytes), style="font-size:22px;font-weight:600"), " "]
    if limit_bytes := timeline.limit_bytes:
        use = f"{used_bytes / limit_bytes:.0%} used · {format_size(max(0, limit_bytes - used_bytes))} free"
        words += span(f"of {format_size(limit_bytes)} host RAM ", style="margin-right:6px"), parts.pill(use, tone)
    activities = (bands.activity(band.members[0]) for band in host.bands if band.members[0].ended_s is None)
    activity = max(activities, key=lambda activity: "step" in activity, default="")
    progress = " · ".join(filter(None, [timeline.header.name, activity, _elapsed(timeline)]))
    return div(words, " ", span(progress, style=f"float:right;padding-top:10px;{FAINT}"))


def panel(timeline: Timeline, forecast: Forecast | None, note: str = "") -> str:
    host, tone = Host(timeline, running=True), _tone(timeline, forecast)
    return parts.card(
        tone,
        _heading(host, tone),
        forecast is not None
        and div(forecast.text[:1].upper() + forecast.text[1:], style=stressed("warn") if forecast.warn else FAINT),
        div(parts.figure(host.picture), style="clear:both"),
        parts.lanes(host),
        bool(host.rows) and parts.processes(host),
        note and div(parts.prose(note), style=f"font-size:12px;{FAINT}"),
    )


def strip(timeline: Timeline, forecast: Forecast | None, note: str = "") -> str:
    tone, grower = _tone(timeline, forecast), _biggest_grower(timeline)
    picture = chart.sparkline(timeline, bands.visible_points(timeline, SPARK_COLUMNS), TONES[tone])
    place = f"float:left;width:110px;height:{picture.height_px}px;margin:2px 0 0 -122px;background-color:transparent"
    return tag(
        "div",
        tag("img", src=picture.source, alt=picture.description, style=place),
        tag("b", against_limit(timeline, _used_bytes(timeline)), style=f"color:{TONES[tone]}"),
        f" at {_elapsed(timeline)}",
        grower and f" · {grower}",
        forecast is not None and forecast.warn and (" · ", tag("b", forecast.text, style=f"color:{TONES['warn']}")),
        div(parts.prose(note), style=FAINT),
        class_=parts.CLASSES,
        style=f"max-width:790px;min-height:34px;padding-left:122px;{SANS};font-size:12px;line-height:17px",
    )


def lasting(report: Report, note: str = "") -> str:
    return report.fragment(note)


def line(timeline: Timeline, forecast: Forecast | None) -> str:
    use = f"{against_limit(timeline, _used_bytes(timeline))} at {_elapsed(timeline)}"
    facts = filter(None, [use, _biggest_grower(timeline), forecast and forecast.text])
    return printable(one_line("nbguard: " + "; ".join(map(str, facts))))


def brief(verdict: Verdict) -> str:
    """What happened, why, and the first fix: at most three lines for a log."""
    where = verdict.where
    place = f"At {where.label}, line {where.line}: {where.source}" if where else ""
    lines = [f"{Report(verdict).title.rstrip('.')}. {verdict.summary}", f"{labelled_why(verdict)} {place}".strip()]
    lines += [f"Fix{' (changes results)' * advice.changes_results}: {advice.text}" for advice in verdict.advice[:1]]
    return _log_lines(lines)


def told(report: Report) -> str:
    """`brief`, then the command that hands over the first fix, and how a rerun compares."""
    command = report.fix_command(1) if report.advice else ""
    step = command and f"`{command}` shows that fix as a diff."
    return "\n".join(filter(None, [brief(report.verdict), _log_lines([step, report.rerun])]))


def _log_lines(lines: list[str]) -> str:
    return printable("\n".join(f"nbguard: {one_line(line, 600)}" for line in lines if line))


def poller(url: str) -> str:
    """To follow any element: swaps it for the verdict at `url`."""
    return script(os.urandom(6).hex(), url)
