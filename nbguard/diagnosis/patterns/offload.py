"""DeepSpeed or FSDP keeps optimizer state or parameters in host RAM, beside each rank's model and data."""

from __future__ import annotations

from ...trace.frames import OPTIMIZER, TRAINING
from ..activity import activity
from ..facts import Finding, Pattern
from ..grower import Grower
from ..rise_to_peak import Climb
from .rule import Rule, located


def offloading_ranks(climb: Climb) -> list[Grower]:
    names = ("deepspeed.offload_optimizer", "deepspeed.offload_param", "fsdp.offload")
    settings = (grower.process.settings.get(name) for grower in climb.growers for name in names)
    if all(value in (None, False, "", "none", "None") for value in settings):
        return []
    return [g for g in climb.growers if g.process.role == "worker" or any(n in g.process.settings for n in names)]


def find(climb: Climb) -> Finding | None:
    ranks = offloading_ranks(climb)
    size_bytes = sum(grower.built_bytes for grower in ranks)
    if not climb.matters(size_bytes):
        return None
    sites = [site for grower in ranks for site in grower.sites]
    offloaded = [site for site in sites if activity(climb.timeline, site) in (OPTIMIZER, TRAINING)]
    finding = Finding(Pattern.OFFLOAD, size_bytes, [g.process.pid for g in ranks], each_bytes=size_bytes // len(ranks))
    located(finding, climb, offloaded or sites)
    finding.processes = list(dict.fromkeys(site.process for site in sites))
    return finding


RULE = Rule(Pattern.OFFLOAD, find, weight=1.5, outranks_idle=True)
