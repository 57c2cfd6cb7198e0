"""How a worker process is to run."""

from __future__ import annotations

import asyncio
import os
import secrets
import socket
from collections.abc import Sequence
from dataclasses import dataclass, field

from iii_pgqueue.config import ConfigSource

MAX_RUNNING = 1000
MAX_CONNECTIONS = 32
GRACE_SECONDS = 25.0


def new_id() -> str:
    """For a worker or a supervisor. It fits a double, so any JSON reader keeps it whole."""
    return str(secrets.randbits(53))


@dataclass(frozen=True, slots=True, repr=False)
class Settings:
    url: str
    config: ConfigSource = None
    name: str | None = None
    queues: Sequence[str] | None = None
    """None for all, those added later included."""
    burst: bool = False
    max_running: int = MAX_RUNNING
    max_connections: int = MAX_CONNECTIONS
    """How many of its jobs may hold a connection at once."""
    grace: float = GRACE_SECONDS
    supervisor: str = field(default_factory=new_id)
    solo: bool = False
    """Run only suspects, one at a time, and leave when there are none."""
    max_jobs: int | None = None
    max_memory: int | None = None
    """In bytes."""
    event_loop: asyncio.AbstractEventLoop | None = None
    """The application's, if async handlers are to run on it."""

    @property
    def worker_name(self) -> str:
        return self.name or f"{socket.gethostname()}:{os.getpid()}"
