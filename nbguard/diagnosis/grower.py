"""One process at the peak, and how it got there."""

from __future__ import annotations

from bisect import bisect_right
from dataclasses import dataclass
from functools import cached_property

from ..timeline.process import Process, Usage
from ..timeline.trend import Trend, steady_rise
from ..trace.frames import IMPORTING
from ..units import MIB
from .blame import Site
from .holdings import Account
from .pinned import Pinned

LEAK_S = 2.5


@dataclass(eq=False)
class Grower:
    """One process at the peak."""

    process: Process
    now: Usage
    before_bytes: int  # held when the cell began
    grown_bytes: int  # allocated since
    copied_bytes: int  # inherited pages that became private
    times: list[float]
    usages: list[Usage]
    sites: list[Site]
    stalled_s: float  # from here on Linux was reclaiming at the limit, and every process looks level
    account: Account | None
    pinned: Pinned  # libtpu's buffer, which the sizes and sites above leave out
    stand_in: Grower | None = None  # a like worker that was seen growing, where this one was not

    @property
    def own_bytes(self) -> int:
        return self.grown_bytes + self.copied_bytes

    @cached_property
    def built_bytes(self) -> int:
        """Growth apart from imports, which every fresh interpreter pays for."""
        return self.grown_bytes - sum(site.bytes for site in self.sites if site.phase == IMPORTING)

    @cached_property
    def trend(self) -> Trend | None:
        sizes = [usage.anon_bytes for usage in self.usages]
        return rise_until(self.times, sizes, self.stalled_s)

    @cached_property
    def keeps_growing(self) -> bool:
        return self.account is not None and self.account.keeps_growing(self.built_bytes)

    @cached_property
    def level_s(self) -> float:
        """How long it has been at its present size."""
        floor_bytes = self.now.anon_bytes - max(2 * MIB, self.grown_bytes // 50)
        lower = [t for t, usage in zip(self.times, self.usages, strict=True) if usage.anon_bytes < floor_bytes]
        return max(0, self.stalled_s - (lower[-1] if lower else self.times[0])) if self.times else 0

    @property
    def has_levelled(self) -> bool:
        """A slow leak also stays within a few percent for a while, so that has to be a real part of its life."""
        return bool(self.times) and self.level_s > max(1, (self.times[-1] - self.times[0]) / 10)

    @cached_property
    def jump(self) -> tuple[int, int]:
        """The largest request made at once, and how much of it has been touched."""
        best = (0, 0)
        for before, after in zip(self.usages, self.usages[1:], strict=False):
            asked_bytes = after.reserved_bytes - before.reserved_bytes
            if self.now.reserved_bytes - before.reserved_bytes >= 0.9 * asked_bytes > 0:
                # New threads reserve much and touch little: later growth that was reserved later is not theirs.
                later_bytes = max(0, self.now.reserved_bytes - after.reserved_bytes)
                touched_bytes = min(asked_bytes, self.now.anon_bytes - before.anon_bytes - later_bytes)
                best = max(best, (asked_bytes, touched_bytes), key=lambda pair: pair[1])
        return best


def rise_until(times: list[float], sizes: list[int], stalled_s: float) -> Trend | None:
    count = bisect_right(times, stalled_s)
    return steady_rise(times[:count], sizes[:count], LEAK_S) or steady_rise(times, sizes, LEAK_S)
