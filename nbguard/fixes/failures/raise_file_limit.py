"""Raising the limit on open files as far as it may go."""

from __future__ import annotations

from ...diagnosis.facts import Cause
from ..examples import Examples
from ..rule import Fix, Rule, Safety
from ..run_facts import RunFacts


@Rule(
    "raise-file-limit",
    evidence="Descriptors ran out",
    causes=[Cause.TOO_MANY_FILES],
    safety=Safety.SETTING,
    text="Raise the limit on open files.",
    cost="It only delays a leak.",
    example="import resource\n"
    "resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)",
    examples=[Examples(cause=Cause.TOO_MANY_FILES, pattern=None, edits={"read()": "resource.setrlimit("})],
)
def raise_file_limit(run: RunFacts) -> Fix | None:
    return None if run.program.has("RLIMIT_NOFILE") else Fix(run_first=True)
