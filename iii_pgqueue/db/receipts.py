"""Job ids: version 7 UUIDs, made by the client so that a buffered job already has its receipt."""

from __future__ import annotations

import os
import time
from datetime import UTC, datetime
from uuid import UUID

from iii_pgqueue.errors import InvalidInput

_VARIANT = dict(zip("0123456789abcdef", "89ab" * 4, strict=True))

# Random halves are made in bulk: each system call would hand the GIL to another thread.
_tails: list[str] = []
os.register_at_fork(after_in_child=_tails.clear)


def new() -> str:
    while True:
        try:
            tail = _tails.pop()
        except IndexError:
            _refill()
        else:
            # With a fraction of the millisecond (RFC 9562, method 3), so that indexes only append.
            moment = f"{(time.time_ns() << 12) // 1_000_000:015x}"
            return f"{moment[:8]}-{moment[8:12]}-7{moment[12:]}{tail}"


def parse(receipt: object) -> str:
    try:
        return str(UUID(str(receipt).strip()))
    except ValueError:
        raise InvalidInput(f"{receipt!r:.80} is not a receipt, which is a UUID") from None


def made_at(receipt: str) -> datetime:
    return datetime.fromtimestamp((UUID(receipt).int >> 80) / 1000, UTC)


def _refill() -> None:
    chunks = os.urandom(8 * 256).hex(" ", 8).split()
    _tails.extend([f"-{_VARIANT[h[0]]}{h[1:4]}-{h[4:]}" for h in chunks])
