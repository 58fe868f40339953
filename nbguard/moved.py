"""Keeps released modules importable after they have moved. Each stands in for its old self, and loads nothing itself.

Names are listed one by one because pickle, inspect and others ask every loaded module for attributes, and a guarded
program must not import half of nbguard that way.
"""

import sys

# Old module: {new home: names}
MOVED: dict[str, dict[str, str]] = {
    "command": {"cli.run": "run_command exit_like"},
    "demo": {"cli.demo": "LIMIT_BYTES demo"},
    "diagnosis.advice": {"fixes": "MAX_FIXES BY_PATTERN BY_CAUSE"},
    "diagnosis.advice.case": {"fixes.run_facts": "MARGIN MAX_LINE_CHARACTERS", "source.saved_code": "MAX_SCRIPTS"},
    "diagnosis.advice.copies": {},
    "diagnosis.advice.data": {
        "fixes.data_on_disk": "dataset single_allocation rewrites",
        "fixes.main_process_first": "mapped_function",
    },
    "diagnosis.advice.failures": {},
    "diagnosis.advice.footprint": {},
    "diagnosis.advice.held": {},
    "diagnosis.advice.leaks": {"fixes.leak": "Keeper"},
    "diagnosis.advice.loaders": {"fixes.no_workers": "no_workers"},
    "diagnosis.advice.myths": {"report.sentences.fixes.no_help": "will_not_help"},
    "diagnosis.advice.script": {
        "source.parser": "MAX_CHARACTERS",
        "source.script": "Node Edit Script",
        "source.names": "Function reads binds assigned",
        "source.calls": "called calls keyword",
    },
    "diagnosis.advice.sharding": {
        "fixes.fewer_workers": "fewer_workers",
        "fixes.offload": "deepspeed_estimate_bytes",
        "fixes.fsdp": "load_on_rank_zero sharded_state_dict",
    },
    "diagnosis.advice.spikes": {
        "fixes.bfloat16": "is_half_precision load_in_bfloat16",
        "fixes.map_weights": "map_weights",
    },
    "diagnosis.aging": {"timeline.compaction": "RECENT is_due halved merged_growth longest_phases"},
    "diagnosis.climb": {
        "diagnosis.rise_to_peak": "MAX_PROCESSES Climb top_before",
        "diagnosis.grower": "LEAK_S Grower",
    },
    "diagnosis.failures": {
        "diagnosis.endings": "SIGNALS CRASHES AFTERMATH_S Ending signal_name error_text fatal_stack signal_from_run "
        "was_stopped_by_run ran_python under_pressure",
        "diagnosis.clues": "clues_in failure_clues",
        "diagnosis.process_failures": "follows_another endings failed_processes",
    },
    "diagnosis.forecast": {"diagnosis.outlook": "STEADY_S WARN_SHARE HORIZON_S", "report.judge": "forecast"},
    "diagnosis.hangs": {"diagnosis.causes.hang": "HANG_S", "diagnosis.facts": "Wait"},
    "diagnosis.judge": {"diagnosis.run": "NEAR_LIMIT", "report.judge": "judge"},
    "diagnosis.leftovers": {"diagnosis.patterns.held_before_cell": "idle_holders"},
    "diagnosis.log_verdict": {"diagnosis.log": "SHOWN_CLUES", "report.judge": "judge_log"},
    "diagnosis.messages": {
        "logs.messages": "MAX_LINE_CHARS MAX_CLUES TRACEBACK_LINES QUIET_LINES Clue",
        "diagnosis.clues": "read_messages MessageReader",
    },
    "diagnosis.offloading": {"diagnosis.patterns.offload": "offloading_ranks"},
    "diagnosis.phrases": {
        "logs.phrases": "Weight Phrase ENDINGS",
        "diagnosis.causes": "PHRASES",
        "diagnosis.clues": "HINTS",
    },
    "diagnosis.syntax": {
        "source.parser": "parse",
        "source.syntax": "enclosing loops_around lines_of stored_names keeper_line function_around "
        "keepers_of_result keeper_inside names_read passes",
    },
    "diagnosis.timeline": {
        "timeline.history": "MAX_POINTS RECENT_POINTS MAX_PROCESSES Timeline",
        "timeline.process": "Usage Point Process",
    },
    "diagnosis.trend": {"timeline.trend": "BUCKETS Trend steady_rise"},
    "diagnosis.verdict": {
        "diagnosis.facts": "Failure Where Finding",
        "report.verdict": "Share ShownStack Advice Forecast Verdict",
    },
    "diagnosis.wording": {"report.sentences.headlines": "headline summary"},
    "explain": {"logs.log_file": "CHUNK_BYTES MAX_SHAPES", "cli.explain": "explain"},
    "notebook.guarding": {"guard.inside": "OnDanger current"},
    "notebook.monitor": {
        "guard.monitor": "POLL_S Monitor",
        "guard.watch": "DANGER_SHARE CALM_CPU_SHARE LONGEST_GAP_S JUMP_SHARE",
    },
    "probes.family": {
        "probes.child_processes": "watch_signals watch_exit_codes watch_uncaught watch_returned "
        "watch_feeder watch_workers"
    },
    "probes.faults": {},
    "recorder.protection": {"recorder.rescuer": "REACTION_S REARM_S Rescuer", "recorder.victims": "Victims"},
    "recorder.surroundings": {"recorder.system_readings": "shm_bytes"},
    "recorder.witness": {},
    "probes.holders": {"probes.census.take": "largest"},
    "report.holders": {"report.top": "top"},
    "rescue": {"guard.rescue": "MESSAGE Rescue", "guard.heap": "give_back"},
    "run": {"guard.recording": "START_TIMEOUT_S STOP_TIMEOUT_S RESCUE_SIGNAL"},
}


def register(package: str) -> None:
    """A package calls this from its `__init__`: Python looks in sys.modules again once a module's parent has loaded."""
    if not package.startswith("nbguard"):
        return  # a probed interpreter's private copy
    for old, homes in MOVED.items():
        name = f"nbguard.{old}"
        parent, _, child = name.rpartition(".")
        if parent == package:
            sys.modules[name] = _Alias(name, homes)
            setattr(sys.modules[package], child, sys.modules[name])
            register(name)


class _Alias(type(sys)):  # type: ignore[misc]
    def __init__(self, name: str, homes: dict[str, str]) -> None:
        super().__init__(name)
        self._homes = {moved: home for home, names in homes.items() for moved in names.split()}
        self.__all__ = list(self._homes)
        self.__spec__ = type(__spec__)(name, None)  # importlib.util.find_spec wants one

    def __getattr__(self, name: str) -> object:
        if name not in vars(self).get("_homes", ()):
            raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")
        return getattr(__import__(f"nbguard.{self._homes[name]}", fromlist=[name]), name)
