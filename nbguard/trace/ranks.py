"""Which rank a process is: by its launcher's variables, or by how the user's code has numbered it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

_RANK_VARIABLES = ("RANK", "PJRT_LOCAL_PROCESS_RANK", "XRT_SHARD_ORDINAL", "OMPI_COMM_WORLD_RANK", "LOCAL_RANK")
_COUNT_VARIABLES = ("LOCAL_WORLD_SIZE", "LOCAL_SIZE", "PJRT_LOCAL_PROCESS_COUNT", "OMPI_COMM_WORLD_LOCAL_SIZE")


def rank_in(environment: Mapping[str, str]) -> tuple[int | None, int | None]:
    """With the number of ranks on its host."""

    def first(names: tuple[str, ...]) -> int | None:
        return next((int(value) for name in names if (value := environment.get(name, "")).isdecimal()), None)

    return first(_RANK_VARIABLES), first(_COUNT_VARIABLES)


class Numbering:
    """Workers of one function whose first arguments are 0, 1, 2 and so on are ranks."""

    def __init__(self) -> None:
        self._function, self._pids, self._noted = 0, dict[int, int](), 0

    def has_ranks(self, function: int) -> bool:
        """For a worker that speaks late. Only some of the first have spoken, so their numbers may have gaps."""
        return function == self._function and len(self._pids) > 1 and max(self._pids) < 2 * len(self._pids)

    def add(self, pid: int, function: int, number: int) -> Iterator[tuple[int, int]]:
        """Gives each process that is now known to be a rank, with that rank."""
        if function != self._function or number in self._pids or len(self._pids) > 4096:
            self._function, self._pids, self._noted = function, {}, 0
        self._pids[number] = pid
        while self._noted in self._pids and 1 in self._pids:
            yield self._pids[self._noted], self._noted
            self._noted += 1
