"""What may be saved, and what may be shown: secrets are masked on writing, control codes removed on reading."""

from __future__ import annotations

import re
from collections.abc import Mapping
from functools import cache
from typing import Any

MASK = "***"
_ENVIRONMENT = re.compile(
    r"PJRT_DEVICE|XLA_(USE_BF16|DOWNCAST_BF16|COMPILATION_CACHE_SIZE)|TPU_(PROCESS_BOUNDS|VISIBLE_CHIPS|NUM_DEVICES)"
    r"|CUDA_VISIBLE_DEVICES|DS_ACCELERATOR|KAGGLE_KERNEL_RUN_TYPE|ACCELERATE_(USE_FSDP|USE_DEEPSPEED|MIXED_PRECISION)"
    r"|FSDP_(VERSION|STATE_DICT_TYPE|OFFLOAD_PARAMS|CPU_RAM_EFFICIENT_LOADING|SYNC_MODULE_STATES)"
    r"|SLURM_(JOB_ID|STEP_ID|JOB_END_TIME|MEM_PER_NODE|MEM_PER_CPU|CPUS_ON_NODE)"
)
_NAME = r"(?:token|secret|passw(?:or)?d|passphrase|pwd|credentials?|auth|(?:api|access|secret|private|account)[_-]?key)"
# Each pattern's last group is the secret. Every repeat is bounded, so hostile text cannot make one slow.
_SECRETS = (
    r"\b(hf_[A-Za-z0-9]{16,200}|(?:sk|pk|rk)[-_][\w-]{20,300}|(?:gh[pousr]|github_pat|KGAT|wandb_v1)_\w{16,300}"
    r"|glpat-[\w-]{16,100}|(?:AKIA|ASIA)[A-Z0-9]{16}|AIza[\w-]{30,60}|ya29\.[\w.-]{20,2000}|xox[a-z]-[\w-]{10,200}"
    r"|eyJ[\w-]{8,2000}\.[\w-]{8,4000}\.[\w-]{8,2000})",
    r"-----BEGIN [A-Z ]{0,30}PRIVATE KEY-----((?:[A-Za-z0-9+/=\s]|\\n){1,8000})",
    r"(?i)\b(?:bearer|authorization[\"']?: [\"']?(?:basic|token)) {1,4}([\w.~+/=-]{8,4000})",
    r"://[^\s/:@]{0,200}:([^\s/@]{1,400})@",
    r"://([\w-]{20,400})@",
    rf"(?i)(?<![\w-])--?(?:[\w-]{{0,40}}[_-])?(?:{_NAME}|key)(?:=| {{1,4}})[\"']?(?![-<\[])([^\s\"']{{1,4000}})",
    # A quoted value, unless it is a tokenizer's special token such as "[PAD]" or "</s>".
    rf"(?i){_NAME}[\"']?\]?(?:: ?str)? {{0,4}}[=:] {{0,4}}[rbf]?[\"'](?![<\[])([^\"'\n]{{4,4000}})[\"']",
    # The same as an argument, unless it is the next word of a list such as ["token", "label"].
    rf"(?i){_NAME}[\"'], {{0,4}}[\"'](?![<\[]|(?-i:[a-z_]{{1,15}})[\"'])([^\"'\n]{{4,4000}})[\"']",
    r"(?:%(?:set_)?env \w{0,60}(?:TOKEN|SECRET|PASSWORD|KEY)|authtoken) {1,4}(?![$<])([^\s=]{4,4000})",
    r"\bcurl [^\n]{0,300}?(?:-u|--user) {1,4}[\"']?[^\s:]{1,200}:([^\s\"']{1,400})",
    r"(?i)key[\"']?\]? {0,4}[=:,] {0,4}[\"']((?=[a-z_-]{0,200}\d)[\w+/=-]{16,4000})[\"']",
    r"(?:TOKEN|SECRET|PASSWORD|PASSWD|KEY|CREDENTIALS)(?:=|: )(?![\"'])([^\s\"'(\[]{4,4000})(?![^\s\"'])",
    rf"(?i)[?&](?:[\w-]{{0,40}}(?:{_NAME}|key|signature)|sig)=([^\s&\"']{{1,4000}})",
    rf"(?i){_NAME}(?:=|: )((?=[a-z_-]{{0,200}}\d)[\w+/=!@#$%^&*-]{{6,4000}})(?![^\s\"',;])",
    r"(?i)\blogin(?:\([\"']| {1,4})([0-9a-f]{32,64})\b",
)
_HINTS: tuple[str, ...] = (
    "token",
    "secret",
    "pass",
    "pwd",
    "cred",
    "auth",
    "key",
    "bearer",
    "sig",
    "login",
    "://",
    "hf_",
    "k-",
    "k_",
)
_HINTS += ("gh", "github", "kgat", "wandb", "glpat", "akia", "asia", "aiza", "ya29", "xox", "eyj", "curl")
_ESCAPE = re.compile(r"\x1b(?:\[[0-?]{0,64}[ -/]{0,8}[@-~]|\][^\x07\x1b\n]{0,2000}(?:\x07|\x1b\\))")
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")


def allowed_environment(environment: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in list(environment.items()) if _ENVIRONMENT.fullmatch(name)}


@cache
def _patterns() -> list[re.Pattern[str]]:
    return [re.compile(pattern) for pattern in _SECRETS]


def _hide(match: re.Match[str]) -> str:
    start, end = (position - match.start() for position in match.span(1))
    return match[0][:start] + MASK + "\n" * match[1].count("\n") + match[0][end:]  # line numbers must hold


def mask(text: str) -> str:
    lowered = text.lower()
    if any(hint in lowered for hint in _HINTS):
        for pattern in _patterns():
            text = pattern.sub(_hide, text)
    return text


def masked(value: Any) -> Any:
    """Mask every string in a JSON value."""
    if isinstance(value, str):
        return mask(value)
    if isinstance(value, dict):
        return {key: masked(item) for key, item in value.items()}
    if isinstance(value, list):
        return [masked(item) for item in value]
    return value


def printable(text: str) -> str:
    """Remove what a terminal would act on, and what XML or UTF-8 cannot carry."""
    if text.isprintable():
        return text
    return _UNPRINTABLE.sub("\ufffd", _ESCAPE.sub("", text).replace("\r\n", "\n").replace("\r", "\n"))
