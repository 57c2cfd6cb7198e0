"""What a worker process says about itself, on its way to the database.

It travels with the heartbeats, through memory that the supervisor shares. So it gets there even
from a process that has no connection, or whose handler holds the GIL.

Threads: the "monitor" thread writes it, and whoever sends the heartbeats reads it.
"""

from __future__ import annotations

import json
import struct
import time
import zlib
from typing import Any, Literal, NamedTuple

from iii_pgqueue.db.stalls import LockWait

UNRESPONSIVE_SECONDS = 10.0
UNRESPONSIVE = "its process runs no Python code, as when a handler holds the GIL"

_HEADER = struct.Struct("ddII")  # written at (monotonic, wall), then the text's length and CRC


class Stall(NamedTuple):
    """Why a running job can't get on."""

    kind: Literal["lock", "pool", "database", "recording"]
    reason: str
    since: float
    """By the monotonic clock."""


def lock_stall(wait: LockWait, since: float, purpose: str = "") -> Stall:
    where = f" on {wait.relation}" if wait.relation else ""
    return Stall("lock", f"waiting{purpose} for a lock{where} that {wait.holder} holds", since)


class SharedStatus:
    """A JSON object, as `iii._worker_status` describes it."""

    SIZE = 2**19

    def __init__(self, memory: memoryview) -> None:
        self._memory = memory

    def write(self, status: dict[str, Any]) -> None:
        text = json.dumps(status).encode()
        self._memory[_HEADER.size : _HEADER.size + len(text)] = text
        header = _HEADER.pack(time.monotonic(), time.time(), len(text), zlib.crc32(text))
        self._memory[: _HEADER.size] = header

    def read(self) -> dict[str, Any] | None:
        """None before the first write, and in the middle of one."""
        written, since, length, crc = _HEADER.unpack_from(self._memory)
        text = bytes(self._memory[_HEADER.size : _HEADER.size + length])
        if not text or zlib.crc32(text) != crc:
            return None
        status: dict[str, Any] = json.loads(text)
        if time.monotonic() > written + UNRESPONSIVE_SECONDS and not status["draining"]:
            status["troubles"].append(
                {"kind": "unresponsive", "queue": None, "reason": UNRESPONSIVE, "since": since}
            )
        return status
