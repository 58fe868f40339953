"""Keeping fewer of the programs that torch_xla compiles for each new shape."""

from __future__ import annotations

from ...diagnosis.facts import Pattern
from ...diagnosis.patterns.recompilation import Recompilation
from ...units import GIB
from ..examples import Examples
from ..rule import Fix, Rank, Rule, Safety, only
from ..run_facts import RunFacts

VARIABLE = "XLA_COMPILATION_CACHE_SIZE"


@Rule(
    "compilation-cache",
    evidence="torch_xla compiles and keeps a program for each new shape",
    patterns=only(Pattern.RECOMPILATION),
    rank=Rank.FIRST,
    safety=Safety.SETTING,
    text="Keep {programs:#compiled program} instead of up to {default:,}.",
    cost="It must be set before the device is first used. Compiling stays slow until the shapes are fixed.",
    example=f'import os\nos.environ["{VARIABLE}"] = "{{programs}}"',
    examples=[
        Examples(
            pattern=Pattern.RECOMPILATION,
            finding=Recompilation(Pattern.RECOMPILATION, 3 * GIB, graphs=160, compiler="XLA"),
            edits={"train()": f'["{VARIABLE}"] = "20"'},
            silent=[f"%env {VARIABLE}=9\ntrain()"],
        )
    ],
)
def compilation_cache(run: RunFacts) -> Fix | None:
    finding = run.finding
    if not isinstance(finding, Recompilation) or finding.compiler != "XLA":
        return None
    if run.enabled(f"env.{VARIABLE}") or run.program.has(VARIABLE):
        return None
    programs, default = max(2, min(64, finding.graphs // 8)), 1024 if run.older("torch_xla", 2, 4) else 2048
    saves_bytes = finding.bytes * max(0, finding.graphs - programs) // max(1, finding.graphs)
    return Fix({"programs": programs, "default": default}, run_first=True, saves_bytes=saves_bytes)
