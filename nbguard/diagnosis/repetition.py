"""Tells growth that would go on for ever from growth that builds one thing. For a while they look alike."""

from __future__ import annotations

from ..source import syntax
from ..trace.frames import CHECKPOINT, COMPILING, EVALUATION, TRAINING
from .activity import LOADING, activity, is_in_each_task, is_kept_each_pass, planned_bytes
from .blame import Site, keeper, source_of, text_of
from .grower import Grower
from .rise_to_peak import Climb

BUILDING_S = 30  # a single statement that grows for longer than this has a loop of its own inside


def leaking_sites(climb: Climb, grower: Grower) -> list[Site]:
    if model := grower.stand_in:
        leaked_bytes = sum(site.bytes for site in leaking_sites(climb, model))
        return grower.sites if leaked_bytes > model.grown_bytes / 2 else []
    peers = [peer for peer in climb.workers if peer is not grower and peer.built_bytes >= grower.built_bytes / 2]
    if peers and any(peer.has_levelled and peer.built_bytes >= 0.9 * grower.built_bytes for peer in [grower, *peers]):
        return []  # it is filling up to the size at which another worker stopped
    return [site for site in grower.sites if _leaks(climb, grower, site, has_peers=bool(peers))]


def _is_one_program(site: Site) -> bool:
    """Small functions are compiled at the start of any call, so only the later half of the line's time tells."""
    half_s = (site.first_s + site.last_s) / 2
    return site.visits < 3 and sum(half_s <= each.t <= site.last_s for each in site.process.compiles) < 2


def _leaks(climb: Climb, grower: Grower, site: Site, has_peers: bool) -> bool:
    timeline, trend, frame = climb.timeline, grower.trend, site.frame
    doing = activity(timeline, site)
    suspects = grower.account.suspects if grower.account else []
    registered = any(each.rises > 1 and each.holder.kind == "library" for each in suspects)  # as with open figures
    if doing in (*LOADING, EVALUATION) and not registered:
        return False
    if grower.keeps_growing and not has_peers:
        return True
    if doing == CHECKPOINT or (doing == COMPILING and _is_one_program(site)):
        return False
    holdings = grower.account.holdings if grower.account else []
    scratch = [h for h in holdings if h.filling or (h.holder.kind == "library-local" and h.holder.detail)]
    if sum(holding.gained_bytes for holding in scratch) > grower.built_bytes / 2:
        return False  # a few large arrays, being filled or inside one library call
    planned = planned_bytes(timeline, site)
    if has_peers and doing != TRAINING and planned and planned < climb.limit_bytes:
        return False  # each worker's loop would end, and one worker would fit
    kept = frame is not None and keeper(timeline, frame) is not None
    if grower.jump[1] >= site.bytes / 2 > grower.grown_bytes / 4 and not is_kept_each_pass(timeline, site):
        return False  # one allocation, which takes a while to fill
    if is_in_each_task(timeline, site) and not grower.has_levelled:
        return True
    in_loop = kept or (frame is not None and bool(syntax.loops_around(text_of(timeline, frame), frame.line)))
    comprehension = frame is not None and " in range(" in source_of(timeline, frame)
    if (has_peers or comprehension) and not in_loop and doing != TRAINING and (not trend or trend.seconds < BUILDING_S):
        return False
    if trend and site.last_s > trend.since_s + 0.5 and trend.bytes >= site.bytes / 3:
        return True
    # Too fast to show a trend, or too uneven.
    passes = site.visits or (site.rises_seen_after if in_loop else 0)  # before Python 3.12, no visit is counted
    repeated = is_kept_each_pass(timeline, site) or (passes >= 5 and site.last_s - site.first_s > 1)
    return (repeated or (kept and not has_peers)) and (not grower.has_levelled or doing == TRAINING)
