"""Walks from the roots, nearest objects first, and gives each object to the first path that reaches it."""

from __future__ import annotations

import resource
import sys
from collections.abc import Callable, Sequence
from heapq import heappop, heappush
from typing import Any

from ...errors import from_signal_handler
from ...trace.labels import COPIED, OPTIMIZER_STATE, SHARED, VIEWS
from ...unpatched import time
from . import pages

MAX_NODES = 2500  # from one set of roots; with their totals, about 2 MiB
MAX_COPIED_PAGES = 400  # in a fork, each object that is looked at may copy its page
SCALARS = frozenset(map(id, (int, float, complex, str, bytes, bool, type(None))))
_LARGE_BYTES = 16 << 10
_THREAD = getattr(resource, "RUSAGE_THREAD", resource.RUSAGE_SELF)


def page_faults() -> int:
    return resource.getrusage(_THREAD).ru_minflt


def reference_counts(values: Sequence[object]) -> list[int]:
    """Leaving out those of this sequence and of the counting itself."""
    return [count - 2 for count in list(map(sys.getrefcount, values))]


class Node:
    """One reference to an object. A `step` that begins with a name starts a new path."""

    count: int | None = None  # its length
    sample: int = 0  # how many of those are among its children, or in its own size
    size: float = 0.0
    scalar_bytes: float = 0.0  # of the sample's numbers and strings, which get no node
    parts: dict[str, float] | None = None
    detail = ""  # "float32, 512 x 128"
    kind = "variable"
    part: str | None = None  # what all below it counts as
    item: Node | None = None  # the innermost item of a sample that it belongs to
    place = -1  # among its parent's items
    done = False
    shared = False  # several items of a sample reach it, so it must not be scaled up with them
    sealed = False  # what lies below it is its own business, and gets no path
    opaque = False  # it may hold native memory of unknown size
    used_bytes: int | None = None  # of a buffer, how much its view shows
    whole_bytes = 0.0
    copied_share = 0.0
    aliases: set[str] | None = None

    def __init__(self, parent: Node | None, step: str, value: Any, cost: int) -> None:
        self.parent, self.step, self.value, self.cost = parent, step, value, cost
        self.root: str = parent.root if parent else step
        if parent:
            self.part, self.item, self.kind = parent.part, parent.item, parent.kind


class Buffer:
    """Stands for a block of memory that is no Python object."""

    def __init__(self, address: int, size_bytes: int, is_shared: Callable[[], bool] | None = None) -> None:
        self.address, self.bytes, self.is_shared = address, size_bytes, is_shared


Expand = Callable[["Walk", Node], None]


class Walk:
    def __init__(self, expander: Callable[[type], Expand | None], forked: bool, longest_s: float) -> None:
        """`longest_s` is by the clock, for a machine so busy that the budget of CPU time lasts too long."""
        self.forked, self.may_copy_pages = forked, MAX_COPIED_PAGES
        self.max_nodes = MAX_NODES // 2 if forked else MAX_NODES
        self.nodes: list[Node] = []
        self._earlier: list[Node] = []
        self.arrow_bytes = 0  # of Arrow's pool, how much has been given to a holder
        self.arrow_columns: set[int] = set()  # addresses
        self._expander = expander
        self._expanders: dict[int, Expand | None] = {}
        self._waiting: list[tuple[int, int, Node]] = []
        self._owners: dict[int, Node] = {}
        self._faults, self._latest_s = page_faults(), time.perf_counter() + longest_s

    def has_seen(self, value: object) -> bool:
        return id(value) in self._owners

    def _expander_of(self, kind: type) -> Expand | None:
        if id(kind) not in self._expanders:
            self._expanders[id(kind)] = self._expander(kind)
        return self._expanders[id(kind)]

    def add(self, parent: Node | None, step: str, value: object, cost: int = 1, references: int = 1) -> Node | None:
        """Queue a reference. A small number or string gets no node, and is divided among its `references`."""
        kind = type(value)
        if id(kind) in SCALARS:
            if (size := sys.getsizeof(value)) < _LARGE_BYTES:
                if parent:
                    parent.size += size / max(1, references)
                return None
        elif ((kind is dict or kind is list or kind is tuple) and not value) or not self._expander_of(kind):
            return None
        if parent and parent.part == OPTIMIZER_STATE:
            cost = 0  # it lies deep, and is known to be large
        node = Node(parent, step, value, cost + (parent.cost if parent else 0))
        self.nodes.append(node)
        heappush(self._waiting, (node.cost, len(self.nodes), node))
        return node

    def add_items(self, node: Node, items: Sequence[object], count: int, delay: int = 3) -> None:
        """`items` are all of them, or pairs of neighbours. Later ones wait, so that the first are walked whole."""
        node.count, node.sample, own = count, len(items), node.size
        for place, (value, references) in enumerate(zip(items, reference_counts(items), strict=True)):
            if child := self.add(node, "[...]", value, 1 + delay * (place >> 1).bit_length(), references):
                child.place = place
                child.item = child if len(items) < count else child.item
        node.scalar_bytes, node.size = node.size - own, own

    def charge(self, node: Node, size_bytes: float, address: int | None = None) -> None:
        """Give a node its own memory, as far as that is in RAM."""
        where = pages.of_buffer(address, int(size_bytes))
        node.size = node.whole_bytes = size_bytes * where.anonymous
        node.parts = {COPIED: size_bytes * where.private} if self.forked else {}
        if where.file and type(node.value) is Buffer and node.value.is_shared and node.value.is_shared():
            node.size = node.whole_bytes = node.parts[SHARED] = size_bytes
        if node.used_bytes is not None and node.used_bytes <= size_bytes / 2:
            node.parts[VIEWS] = node.size

    def run(self, seconds: float) -> None:
        """Until nothing is left, or the budget is spent. It can be taken up again with more roots."""
        end_s, visits = time.thread_time() + seconds, 0
        while self._waiting and len(self.nodes) < self.max_nodes:
            if visits % 8 == 0 and (time.thread_time() > end_s or self._must_stop()):
                return
            visits += 1
            node = heappop(self._waiting)[2]
            node.done = True
            key = -node.value.address if type(node.value) is Buffer else id(node.value)
            if (owner := self._owners.setdefault(key, node)) is not node:
                _meet_again(owner, node)
                continue
            try:
                if expand := self._expander_of(type(node.value)):
                    expand(self, node)
            except Exception as error:  # a lazy, sparse or half-built object, or one that has just changed
                if from_signal_handler(error):
                    raise
                node.opaque = True

    def start_again(self) -> None:
        """Leave what is still waiting, so that new roots get their turn. What has an owner keeps it."""
        self._earlier += self.nodes
        self.nodes, self._waiting = [], []

    @property
    def is_stalled(self) -> bool:
        return time.perf_counter() > self._latest_s

    def _must_stop(self) -> bool:
        if self.is_stalled:
            return True
        return self.forked and page_faults() - self._faults > self.may_copy_pages

    def close(self) -> None:
        """Let go of every object now: nodes refer to one another."""
        self.start_again()
        for node in self._earlier:
            node.value = node.item = None
        self._earlier, self._owners = [], {}


def _meet_again(owner: Node, node: Node) -> None:
    if node.root != owner.root:
        owner.aliases = {*(owner.aliases or ()), node.root}
    first, second = owner.item, node.item
    if first is None or second is None or first is second or owner.shared:
        return
    neighbours = first.parent is second.parent and first.place >> 1 == second.place >> 1
    if neighbours and node.used_bytes is not None:  # as with rows cut from one batch after another
        owner.size = min(owner.size, 2 * node.used_bytes)
        owner.parts = {}
    else:
        owner.shared, owner.size = True, max(owner.size, owner.whole_bytes)
