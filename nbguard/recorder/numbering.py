"""One parent's workers of one function, whose first arguments are 0, 1, 2 and so on, are ranks."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

MOST_GROUPS, MOST_WORKERS = 64, 4096


@dataclass
class _Group:
    pids: dict[int, int] = field(default_factory=dict)  # by number
    ranks: int = 0  # how many are known to be ranks


class Numbering:
    """Forks speak for themselves, so they come in any order, and one group's among another's."""

    def __init__(self) -> None:
        self._groups: dict[tuple[int, int], _Group] = {}  # the latest to be used comes last

    def add(self, worker: dict[str, Any]) -> Iterator[tuple[int, int]]:
        """Takes a `worker` record. Gives each process that is now known to be a rank, with that rank."""
        if "number" not in worker:
            return
        pid, number = worker["pid"], worker["number"]
        key = worker["parent"], worker["function"]
        if worker.get("late"):  # only some of the first have spoken, so their numbers may have gaps
            numbers = self._groups.get(key, _Group()).pids
            if len(numbers) > 1 and max(numbers) < 2 * len(numbers):
                yield pid, number
            return
        group = self._groups.pop(key, None)
        if group is None or number in group.pids or len(group.pids) > MOST_WORKERS:
            group = _Group()
        self._groups[key] = group
        if len(self._groups) > MOST_GROUPS:
            del self._groups[next(iter(self._groups))]
        group.pids[number] = pid
        while group.ranks in group.pids and 1 in group.pids:
            yield group.pids[group.ranks], group.ranks
            group.ranks += 1
