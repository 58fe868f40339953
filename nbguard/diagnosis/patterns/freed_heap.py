"""The program has freed the memory, but small blocks that are still in use keep glibc from returning it."""

from __future__ import annotations

from ..facts import Finding, Pattern
from ..rise_to_peak import Climb
from . import per_rank_copy, recompilation
from .rule import Rule, located


def find(climb: Climb) -> Finding | None:
    freed = {grower: grower.account.freed_bytes for grower in climb.growers if grower.account}
    holdings = [holding for grower in freed if grower.account for holding in grower.account.holdings]
    held_bytes = sum(holding.gained_bytes for holding in holdings)
    size_bytes = sum(freed.values())
    # Any program leaves some holes, and a leak leaves them between the things that it keeps.
    if size_bytes < max(0.3 * climb.top.used_bytes, held_bytes):
        return None
    graphs = (each for g in freed if g.account for each in g.account.suspects if each.holder.graph)
    if recompilation.find(climb) or any(each.holder.kind == "variable" for each in graphs):
        return None  # those cannot be sized whole
    if any(holding.holder.graph and holding.gained_bytes > size_bytes / 2 for holding in holdings):
        return None  # each pass's temporaries leave holes between the tensors that its graph keeps
    if copies := per_rank_copy.find(climb):
        in_copies_bytes = sum(holes for grower, holes in freed.items() if grower.process.pid in copies.pids)
        if size_bytes / 2 < in_copies_bytes < copies.bytes * 2 / 3:
            return None  # what building each copy left behind, as a tokenizer does
    sites = [site for grower in freed if freed[grower] >= size_bytes / 10 for site in grower.sites]
    return located(Finding(Pattern.FREED_HEAP, size_bytes, measured=True), climb, sites)


RULE = Rule(Pattern.FREED_HEAP, find, weight=4, outranks_idle=True, has_no_holder=True)
