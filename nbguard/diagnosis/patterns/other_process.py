"""Other programs, workers that outlived earlier cells, or files left in /dev/shm hold the memory."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from ...timeline.process import Process
from ...trace.records import Neighbour
from ..facts import Finding, Pattern
from ..rise_to_peak import Climb
from .rule import Rule


class Unowned(Enum):
    SHM_FILES = auto()
    UNSEEN = auto()  # processes outside nbguard's view


class Other(NamedTuple):
    bytes: int
    owner: Process | Neighbour | Unowned  # a Process is the run's own, from before the cell


@dataclass(kw_only=True)
class OtherProcess(Finding):
    others: list[Other]  # the largest
    added_bytes: int  # by the guarded code itself


def find(climb: Climb) -> OtherProcess | None:
    timeline, outside_bytes = climb.timeline, climb.outside_bytes
    elsewhere = (size_bytes for folder, size_bytes in climb.ram_files.written_bytes.items() if folder != "/dev/shm")
    # What the run has itself put on tmpfs is in no process either.
    outside_bytes = max(0, outside_bytes - max(0, climb.top.shm_bytes - climb.first.shm_bytes) - sum(elsewhere))
    parts = [Other(g.before_bytes, g.process) for g in climb.growers if not g.process.is_root]
    outside = [Other(neighbour.bytes, neighbour) for neighbour in timeline.neighbours]
    outside.append(Other(climb.first.shm_bytes, Unowned.SHM_FILES))
    # Only what counts against this limit: /dev/shm may be another container's, and neighbours share pages.
    for size_bytes, owner in sorted(outside, key=lambda part: -part.bytes):
        parts.append(Other(min(size_bytes, outside_bytes), owner))
        outside_bytes -= parts[-1].bytes
    if min(outside_bytes, _outside_just_before(climb)) > 0.3 * climb.limit_bytes:
        parts.append(Other(outside_bytes, Unowned.UNSEEN))
    parts.sort(key=lambda part: -part.bytes)
    size_bytes = sum(part.bytes for part in parts)
    if size_bytes < 0.2 * climb.limit_bytes:
        return None
    named = [part for part in parts[:4] if part.bytes >= size_bytes / 20] or parts[:1]
    pids = [part.owner.pid for part in named if not isinstance(part.owner, Unowned)]
    seen = named[0].owner is not Unowned.UNSEEN
    return OtherProcess(
        Pattern.OTHER_PROCESS, size_bytes, pids, measured=seen, others=named, added_bytes=climb.own_growth_bytes
    )


def _outside_just_before(climb: Climb) -> int:
    """The top may be read while Linux ends a process, whose pages still count when its size can no longer be read."""
    point = climb.points[-2:][0]
    return point.used_bytes - sum(usage.held_bytes for usage in point.usage().values())


RULE = Rule(Pattern.OTHER_PROCESS, find, idle=True)
