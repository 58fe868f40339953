"""The values of RLIMIT_DATA that are nbguard's. Their last bits tell them from a user's, in any process."""

from __future__ import annotations

STANDING, CLAMPED = 0x6E5, 0x6E7  # the kernel's own during a cell; the recorder's, once it has decided to rescue
_BITS = 0xFFF


def marked(size_bytes: int, mark: int) -> int:
    return size_bytes & ~_BITS | mark


def mark_of(limit: int) -> int | None:
    return limit & _BITS if limit & _BITS in (STANDING, CLAMPED) else None


def margin_bytes(limit_bytes: int) -> int:
    """A rescue begins this far below the limit."""
    return min(max(32 << 20, limit_bytes // 40), 2 << 30, limit_bytes // 8)
