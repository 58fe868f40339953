"""Tells which runs are the nodes of one job. `nbguard run` imports this, so it loads nothing heavy."""

from __future__ import annotations

import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping

    from .catalog import SavedRun

# torchrun waits ten minutes for the other nodes; the rest is for clocks that disagree.
START_WINDOW_S = 900
SLURM_PREFIX = "slurm-"


def job_of(command: list[str], environ: Mapping[str, str]) -> tuple[str | None, int | None, int | None]:
    """The job's name, this node's number and the number of nodes, as far as launcher and scheduler tell."""
    options = _options(command)

    def option(*names: str) -> str | None:
        return next((options[name] for name in names if name in options), None)

    node = _count(option("node_rank", "machine_rank"))
    nodes = _count(option("nnodes", "num_machines", "num_nodes"))
    job = environ.get("NBGUARD_JOB") or None
    slurm_job, step = environ.get("SLURM_JOB_ID"), environ.get("SLURM_STEP_ID")
    if slurm_job and step:
        # Each task of the step runs its own `nbguard run`, usually one to a node.
        job = job or f"{SLURM_PREFIX}{slurm_job}.{step}"
        tasks = _count(environ.get("SLURM_STEP_NUM_TASKS"))
        if tasks and (tasks > 1 or nodes is None):
            node, nodes = _count(environ.get("SLURM_PROCID")), tasks
    elif not job and (nodes or 1) > 1 and not (node is None and "num_nodes" in options):  # deepspeed's ssh is unseen
        address = option("master_addr", "main_process_ip") or environ.get("MASTER_ADDR", "localhost")
        port = option("master_port", "main_process_port") or environ.get("MASTER_PORT", "29500")
        job = option("rdzv_id") or option("rdzv_endpoint") or f"{address}:{port}"
    elif not job and slurm_job:
        job = SLURM_PREFIX + slurm_job
        node, nodes = 0, 1
    if job and node is None:
        node = _count(environ.get("NODE_RANK"))
    return (job, node, nodes) if job else (None, None, None)


def _options(command: list[str]) -> dict[str, str]:
    """Long options by name, with `-` read as `_`. The first wins: later ones belong to the user's script."""
    words = [word for argument in command for word in argument.split()]  # also inside `bash -c "..."`
    options: dict[str, str] = {}
    for word, following in zip(words, [*words[1:], ""], strict=False):
        if word.startswith("--"):
            name, equals, value = word[2:].partition("=")
            options.setdefault(name.replace("-", "_"), os.path.expandvars(value if equals else following))
    return options


def _count(text: str | None) -> int | None:
    """Of an elastic range such as `2:4`, the nodes that must be there."""
    least = (text or "").partition(":")[0]
    return int(least) if least.isdecimal() and len(least) < 7 else None


def same_job(run: SavedRun) -> list[SavedRun]:
    """This run and the others of the same launch, by node. A rerun under the same name is another launch."""
    from .catalog import saved_runs

    if not run.header.job or run.header.nodes == 1:
        return [run]
    named = [other for other in saved_runs(run.folder.parent) if other.header.job == run.header.job]
    named.sort(key=lambda other: other.header.started)
    # Runs that began closest together are joined first, so a launch that lacked a node cannot take the next one's.
    launches = [[other] for other in named]
    starts = [other.header.started for other in named]
    for index in sorted(range(1, len(named)), key=lambda index: starts[index] - starts[index - 1]):
        before, after = launches[index - 1], launches[index]
        if _one_launch(before, after):
            first = index - len(before)
            merged = before + after
            launches[first : first + len(merged)] = [merged] * len(merged)
    launch = next((runs for runs, r in zip(launches, named, strict=True) if r.folder.name == run.folder.name), [run])
    return sorted(launch, key=lambda other: (other.header.node is None, other.header.node or 0, other.header.host))


def _one_launch(before: list[SavedRun], after: list[SavedRun]) -> bool:
    first, last = before[0].header, after[-1].header
    numbers = [run.header.node for run in before + after if run.header.node is not None]
    if first.nodes != last.nodes or len(set(numbers)) < len(numbers):
        return False
    if numbers and (first.job or "").startswith(SLURM_PREFIX):
        return True  # Slurm gives each step a name of its own, so the clocks need not agree
    # One host has one clock, and the nodes of a launch overlap.
    ends = {run.header.host: run.header.started + run.end.t for run in before if run.end}
    if any(ends.get(run.header.host, float("inf")) < run.header.started for run in after):
        return False
    return last.started - first.started < START_WINDOW_S
