"""Heartbeats for a set of processes, and the recovery of jobs from workers that have none.

Threads: the supervisor's only one or, in an embedded worker, the "heartbeat" thread.
"""

from __future__ import annotations

import logging
import math
import os
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from iii_pgqueue.attempt.death import Death
from iii_pgqueue.db import workers
from iii_pgqueue.db.call import LOCK_FAILURES
from iii_pgqueue.db.connection import Connection
from iii_pgqueue.errors import ConfigError, DatabaseError, DatabaseUnavailable, IIIError
from iii_pgqueue.sync_async import run
from iii_pgqueue.worker.service import ThrottledLog
from iii_pgqueue.worker.status import SharedStatus

SIGN_OFF_SECONDS = 2.5
"""How long a worker that is leaving waits for the database to take back its jobs."""
NOT_SIGNED_OFF = "could not sign off, so other workers will take back any unfinished jobs"
_TIMEOUT = 3

log = logging.getLogger("iii_pgqueue.worker")


class Exit(NamedTuple):
    cause: str | None = None
    """Why the process died, if it did not leave on purpose."""
    overdue: bool = False
    """Whether it was killed over the timeout of its only job."""


def liveness_seconds() -> float:
    """How long a worker may be silent before it is presumed dead."""
    text = os.environ.get("III_LIVENESS_SECONDS") or "10"
    if not text.replace(".", "", 1).isdecimal() or not 1 <= float(text) <= 86_400:
        raise ConfigError(f"III_LIVENESS_SECONDS must be from 1 to 86400, not {text!r}")
    return float(text)


class Heartbeat:
    def __init__(self, url: str, supervisor: str, on_death: Callable[[Death], object]) -> None:
        """`on_death` gets each job that dies as it is taken back, which no worker sees."""
        self._on_death = on_death
        self._url = url
        self._id = supervisor
        self._connection: Connection | None = None
        self._silence = liveness_seconds()
        self.interval = min(self._silence / 10, 1.0)
        self._steady_since = self._beat_at = -math.inf
        self._error_log = ThrottledLog("can't take back a dead worker's jobs")
        self._locked_log = ThrottledLog("can't yet take back all the jobs of a worker that is gone")
        self._sent: dict[str, dict[str, Any]] = {}  # worker: the status that the database has

    def beat(
        self, alive: Mapping[int, SharedStatus], exits: Mapping[int, Exit], reap: bool = True
    ) -> int:
        """Vouch for some processes, and retire the workers of those that have exited.

        Returns how many suspects wait for a process of their own.
        """
        report = run(workers.heartbeat(self._connected(), self._id, alive, self._silence))
        now = time.monotonic()
        # After an outage everyone looks dead, so they get time to report.
        if now > self._beat_at + 0.4 * self._silence:
            self._steady_since = now
        self._beat_at = now

        for worker, pid in report.pids.items():
            if pid in exits:
                self._retire(worker, exits[pid])
        self._send_statuses({w: alive[pid] for w, pid in report.pids.items() if pid in alive})
        if reap and now > self._steady_since + 0.8 * self._silence:
            for worker, name in report.silent.items():
                if (jobs := self._reap(worker)) is not None:
                    log.warning("worker %s is presumed dead; took back its %s jobs", name, jobs)
        for worker, name in report.half_removed.items() if reap else ():
            if self._reap(worker) == 0:
                self._locked_log.add(IIIError(f"{name}: a job's row or its queue is locked"))
        return report.suspects

    def close(self) -> None:
        self._connection = None

    def _send_statuses(self, statuses: Mapping[str, SharedStatus]) -> None:
        self._sent = {worker: sent for worker, sent in self._sent.items() if worker in statuses}
        for worker, shared in statuses.items():
            if (status := shared.read()) is None or status == self._sent.get(worker):
                continue
            for trouble in status["troubles"]:
                if trouble["kind"] == "unresponsive":  # so it can't log that itself
                    log.warning("a worker claims nothing: %s", trouble["reason"])
            run(workers.set_status(self._connected(), worker, status))
            self._sent[worker] = status

    def _reap(self, worker: str) -> int | None:
        """How many jobs it took back, unless it must try again. Other workers must not wait."""
        try:
            return self._retire(worker, Exit("its worker stopped sending heartbeats"))
        except DatabaseUnavailable:
            raise
        except DatabaseError as error:
            if error.sqlstate not in LOCK_FAILURES:  # another supervisor is at it
                self._error_log.add(error)
            return None

    def _retire(self, worker: str, end: Exit) -> int:
        taken = run(workers.remove(self._connected(), worker, end.cause, end.overdue))
        for fields in taken.dead:
            death = Death(**fields)
            death.log()
            self._on_death(death)
        return taken.jobs

    def _connected(self) -> Connection:
        if self._connection is None or self._connection.broken or self._connection.hung_up():
            self._connection = Connection(self._url, connect_timeout=_TIMEOUT, timeout=_TIMEOUT)
        return self._connection
