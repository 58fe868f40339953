"""A record as a line of the trace."""

from __future__ import annotations

import json
from typing import Any


def encode(record: dict[str, Any]) -> bytes:
    return json.dumps(record, separators=(",", ":")).encode() + b"\n"
