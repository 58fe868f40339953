"""Which processes are the ranks, and what each of them added to the whole from moment to moment."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from statistics import median
from typing import NamedTuple

from ..timeline.history import Timeline
from ..timeline.process import Process, Usage


class Level(NamedTuple):
    t: float
    bytes: float  # with its loader's workers, and without what it shares with its parent
    anon_bytes: int  # the process's alone, shared pages counted in full


def ancestors(process: Process) -> Iterator[Process]:
    seen = {process}
    while process.parent and process.parent not in seen:
        seen.add(process := process.parent)
        yield process


def batches(process: Process) -> int:
    return sum(loader.batches for loader in process.progress.loaders)


def _is_peer(earlier: Process, process: Process) -> bool:
    """A launcher does not wait between its ranks, but a brief one may end before the next has begun."""
    if earlier.rank is None or process.rank is None or earlier.parent is not process.parent:
        return False
    return bool(earlier.identity.managed and process.identity.managed) and earlier.rank < process.rank


def side_by_side(processes: Iterable[Process]) -> list[list[Process]]:
    """Groups in which each began before any had ended, or that one launch started."""
    groups: list[list[Process]] = []
    for process in sorted(processes, key=lambda process: process.born_s):
        if groups and all(other.alive_at(process.born_s) or _is_peer(other, process) for other in groups[-1]):
            groups[-1].append(process)
        else:
            groups.append([process])
    return groups


class Cast:
    def __init__(self, timeline: Timeline) -> None:
        self._processes = [p for p in timeline.processes if p.ended_s is None or p.ended_s > timeline.start_s]
        self.ranks = self._ranks()
        self.rounds = side_by_side(self.ranks)
        self.count = max(map(len, self.rounds), default=1)
        self.threads = max((len(rank.identity.indexes or ()) for rank in self.ranks), default=1) or 1
        self.main = self._main()
        self.levels: dict[Process | None, list[Level]] = {process: [] for process in (self.main, *self.ranks)}
        self._families = {rank: [rank.pid] for rank in self.ranks}
        for process in self._processes:
            if owner := next((each for each in ancestors(process) if each in self._families), None):
                self._families[owner].append(process.pid)
        points = [point for point in timeline.points if point.t >= timeline.start_s and point.row]
        outside = [point.used_bytes - self._divide(point.t, point.usage()) for point in points]
        late: Counter[float] = Counter()
        for rank in self.ranks:
            late.update(self._add_late_copies(rank))
        self.outside_bytes = self.file_bytes = 0.0
        if points:
            usual_bytes = max(0, min(outside[0], median(outside)))
            # At any one moment a process's size may be out of date, so take several near the peak.
            highest = sorted(range(len(points)), key=lambda place: points[place].used_bytes)[-5:]
            rise_bytes = max(0, min(outside[place] - late[points[place].t] for place in highest) - usual_bytes)
            self.file_bytes = max(0, min(rise_bytes, points[highest[-1]].shm_bytes - points[0].shm_bytes))
            self.outside_bytes = usual_bytes + rise_bytes - self.file_bytes

    def _add_late_copies(self, rank: Process) -> dict[float, int]:
        """The recorder measures copied pages seconds apart. From halfway on, count all that the rank came to have."""
        levels, inherited_bytes = self.levels[rank], rank.birth.inherited_bytes if rank.birth else 0
        if not (levels and inherited_bytes):
            return {}
        seen = {level.t: level.bytes - level.anon_bytes + inherited_bytes for level in levels}
        copied_bytes = max(
            [rank.progress.copied_bytes or 0, *(seen.values() if len(self._families[rank]) == 1 else ())]
        )
        half_s, copied_bytes = (levels[0].t + levels[-1].t) / 2, min(copied_bytes, inherited_bytes)
        late = {t: int(max(0, copied_bytes - seen_bytes)) for t, seen_bytes in seen.items() if t >= half_s}
        self.levels[rank] = [level._replace(bytes=level.bytes + late.get(level.t, 0)) for level in levels]
        return late

    def _ranks(self) -> list[Process]:
        """A pool's workers are ranks too, unless they only prepared what another process went on to train with."""
        workers = [p for p in self._processes if p.role == "worker" and not p.is_root and not _idled(p)]
        found = [worker for worker in workers if worker.rank is not None]
        if not found:
            found = [worker for worker in workers if worker.identity.role == "worker"]
            if any(map(batches, self._processes)):
                found = [worker for worker in found if batches(worker)]
        chosen = set(found)
        return [worker for worker in found if chosen.isdisjoint(ancestors(worker))]

    def _main(self) -> Process | None:
        if self.ranks:
            return next((each for each in ancestors(self.ranks[0]) if each.inventories and each.role != "other"), None)
        listed = [process for process in self._processes if process.inventories]
        return max(listed, key=lambda process: (batches(process), process.peak_bytes), default=None)

    @property
    def listed(self) -> list[Process]:
        return [process for process in (self.main, *self.ranks) if process and process.inventories]

    def stand_in(self, rank: Process) -> Process | None:
        """The rank itself. For one that had no probe, the smallest listed rank that came near its peak, if any did."""
        if rank.inventories or not rank.identity.unwatched:
            return rank
        listed = (other for other in self.ranks if other.inventories and other.parent is rank.parent)
        large = (other for other in listed if 1.25 * other.peak_bytes >= rank.peak_bytes)
        return min(large, key=lambda other: other.peak_bytes, default=None)

    def loaders_of(self, owner: Process) -> list[Process]:
        return [process for process in self._processes if process.parent is owner and process.role == "loader"]

    def _divide(self, t: float, usage: Mapping[int, Usage]) -> float:
        """Returns what all the run's processes hold."""
        alive = {rank: [usage[pid] for pid in pids if pid in usage] for rank, pids in self._families.items()}
        alive = {rank: family for rank, family in alive.items() if rank.pid in usage and rank.alive_at(t + 1e-3)}
        parents = {rank.parent.pid for rank in alive if rank.parent and rank.birth and rank.birth.inherited_bytes}
        lent_bytes = sum(max(0, usage[pid].anon_bytes - usage[pid].held_bytes) for pid in parents if pid in usage)
        borrowed_bytes = sum(map(_shared_bytes, alive.values())) or 1
        whole_bytes = rest_bytes = float(sum(each.held_bytes for each in usage.values()))
        for rank, family in alive.items():
            own_bytes = float(sum(each.private_bytes for each in family))
            if len(family) > 1:  # what it shares with its own forks is its own too
                own_bytes += _shared_bytes(family) * max(0, 1 - lent_bytes / borrowed_bytes)
            self.levels[rank].append(Level(t, own_bytes, usage[rank.pid].anon_bytes))
            rest_bytes -= own_bytes
        main = usage.get(self.main.pid) if self.main else None
        self.levels[self.main].append(Level(t, rest_bytes, main.anon_bytes if main else 0))
        return whole_bytes


def _shared_bytes(family: Sequence[Usage]) -> int:
    return sum(max(0, each.held_bytes - each.private_bytes) for each in family)


def _idled(process: Process) -> bool:
    """An earlier cell started it, and it did nothing in this one."""
    return bool(process.birth and process.birth.before and not process.growth)
