"""Finds what keeps this process and its jobs from getting on, logs it, and publishes it.

Threads: the "monitor" thread logs and publishes, and never waits for the database. The "lookups"
thread asks the database who holds locks, and which jobs no worker can run.
"""

from __future__ import annotations

import logging
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

from iii_pgqueue.attempt import Attempt
from iii_pgqueue.attempt.log import job_fields
from iii_pgqueue.codec import dumps
from iii_pgqueue.db import stalls
from iii_pgqueue.db.stalls import ClaimLock, LockWait
from iii_pgqueue.errors import IIIError
from iii_pgqueue.sync_async import run
from iii_pgqueue.worker.context import WorkerContext
from iii_pgqueue.worker.fallback import FallbackCompleter
from iii_pgqueue.worker.membership import Membership
from iii_pgqueue.worker.service import Service
from iii_pgqueue.worker.settings import Settings
from iii_pgqueue.worker.status import Stall, lock_stall
from iii_pgqueue.worker.troubles import Troubles
from iii_pgqueue.worker.watchdog import Watchdog

STALL_SECONDS = 2.0
"""A shorter wait is ordinary."""
_TICK_SECONDS = 0.5
_LOOKUP_SECONDS = 1.0
_LEFT_WAITING_SECONDS = 10.0
_REPEAT_SECONDS = 60.0
# These keep the status within its shared memory.
_ENTRIES, _JOBS, _REASON_LENGTH = 100, 5000, 400

log = logging.getLogger("iii_pgqueue.worker")


class _Blocked(NamedTuple):
    wait: LockWait
    since: float


class Monitor:
    def __init__(
        self,
        settings: Settings,
        context: WorkerContext,
        watchdog: Watchdog,
        member: Membership,
        troubles: Troubles,
        fallback: FallbackCompleter,
    ) -> None:
        self._settings = settings
        self._context = context
        self._watchdog = watchdog
        self._member = member
        self._troubles = troubles
        self._fallback = fallback
        self._blocked: dict[Attempt, _Blocked] = {}
        self._claim_locks: list[ClaimLock] = []
        self._holders: dict[tuple[str, str], tuple[float, float]] = {}  # first and last seen
        self._logged: dict[object, float] = {}
        self._left_waiting_at = 0.0
        self._wall_offset = time.time() - time.monotonic()
        self.services = [Service("monitor", self.publish), Service("lookups", self._look_up)]

    def publish(self) -> float:
        self._context.connections.review()
        self._context.pool_turns.review()
        if abs((offset := time.time() - time.monotonic()) - self._wall_offset) > 1:
            self._wall_offset = offset  # not at each tick, or every status would be a new one
        limit = self._settings.max_running
        status = {
            "draining": self._context.stopping,
            "full": limit if len(self._watchdog.held) >= limit else None,
            "troubles": list(self._lasting_troubles())[:_ENTRIES],
            "stalls": list(self._lasting_stalls())[:_ENTRIES],
        }
        self._watchdog.status.write(status)
        return _TICK_SECONDS

    def _lasting_troubles(self) -> Iterator[dict[str, Any]]:
        now = time.monotonic()
        for queue, (kind, reason, since) in list(self._troubles.current.items()):
            if now - since < STALL_SECONDS:
                continue
            locks = [lock for lock in self._claim_locks if lock.queue in (None, queue)]
            if locks and kind != "paused":
                reason += f"; {locks[0].holder} has locked {locks[0].what}"
            where = "any queue" if queue is None else f"queue {dumps(queue)}"
            level = logging.INFO if kind == "paused" else logging.WARNING
            # The exchange thread has logged an error that stops every queue, but for the lock.
            if (queue is not None or locks) and self._due((queue, reason), kind != "paused"):
                log.log(level, "no job is claimed from %s: %s", where, reason)
            if kind != "paused":  # which the database knows
                yield self._entry(kind, queue, reason, since)
        for (queue, holder), (first, last) in self._holders.items():
            if last - first >= STALL_SECONDS:
                reason = f"some due jobs are held by {holder}"
                if self._due((queue, reason)):
                    log.warning("queue %s: %s", dumps(queue), reason)
                yield self._entry("locked", queue, reason, first)

    def _lasting_stalls(self) -> Iterator[dict[str, Any]]:
        now, room = time.monotonic(), _JOBS
        alike: dict[tuple[str, str, str], list[tuple[float, Attempt]]] = {}
        for attempt, stall in self._stalls().items():
            if now - stall.since >= STALL_SECONDS:
                key = stall.kind, attempt.claim.queue, stall.reason
                alike.setdefault(key, []).append((stall.since, attempt))
        for (kind, queue, reason), stalled in sorted(alike.items()):
            stalled.sort(key=lambda each: (each[0], each[1].id))
            since, first = stalled[0]
            if self._due((queue, reason)):
                more = f", as are {len(stalled) - 1} more of its queue" if stalled[1:] else ""
                log.warning("the job is stalled%s: %s", more, reason, extra=job_fields(first))
            jobs = [attempt.id for _, attempt in stalled[: max(room, 1)]]
            room -= len(jobs)
            yield self._entry(kind, queue, reason, since) | {"jobs": jobs}

    def _stalls(self) -> dict[Attempt, Stall]:
        connections, found = self._context.connections, self._fallback.stalls()
        in_line, refusal = connections.waiting(), connections.refusal
        for attempt in list(self._watchdog.held):
            waiting, blocked = attempt.waiting, self._blocked.get(attempt)
            if attempt.state not in ("running", "returned"):
                continue
            if blocked is not None:
                found[attempt] = lock_stall(blocked.wait, blocked.since)
            elif waiting is None:
                continue
            elif attempt in in_line and refusal is None:
                reason = (
                    f"waiting for a connection, since other jobs hold the {connections.limit} that "
                    "--max-connections and the application's pool allow"
                )
                found[attempt] = Stall("pool", reason, waiting.since)
            else:
                reason = refusal if attempt in in_line and refusal else waiting.reason
                found[attempt] = Stall(
                    "database", f"waiting for the database: {reason}", waiting.since
                )
        return found

    def _entry(self, kind: str, queue: str | None, reason: str, since: float) -> dict[str, Any]:
        # ASCII, so that a database of any encoding takes it.
        text = reason.encode("ascii", "backslashreplace").decode().replace("\0", "")
        since = round(since + self._wall_offset, 1)
        return {"kind": kind, "queue": queue, "reason": text[:_REASON_LENGTH], "since": since}

    def _due(self, subject: object, repeat: bool = True) -> bool:
        """Whether to log something that lasts: at first, and then once a minute."""
        now = time.monotonic()
        for each, at in list(self._logged.items()):
            if at < now - _REPEAT_SECONDS:
                self._logged.pop(each, None)
        due = subject not in self._logged
        if due or not repeat:
            self._logged[subject] = now
        return due

    def _look_up(self) -> float:
        began = time.monotonic()
        troubles = list(self._troubles.current.items())
        queues = [queue for queue, trouble in troubles if trouble.kind != "paused"]
        try:
            named = [queue for queue in queues if queue is not None]
            self._claim_locks = run(stalls.claim_locks(self._context, named)) if queues else []
            self._find_blocked(began)
            if began >= self._left_waiting_at and not queues and not self._context.stopping:
                self.log_left_waiting()
        except IIIError:
            self._claim_locks, self._blocked = [], {}
            if not queues:  # else it is the same fault, and is logged
                raise
        # Naming a lock's holder may read every live job, so a slow look is a rare one.
        return max(_LOOKUP_SECONDS, min(20 * (time.monotonic() - began), 10))

    def _find_blocked(self, now: float) -> None:
        """A job is blocked for as long as one transaction holds what it waits for."""
        asked = {
            attempt.id: attempt
            for attempt in list(self._watchdog.held)
            if (attempt.transaction is not None or attempt.waiting is not None)
            and attempt.state in ("running", "returned")
            and attempt.claim.received < now - _LOOKUP_SECONDS / 2
        }
        waits = run(stalls.lock_waits(self._context, self._member.id, asked)) if asked else {}
        blocked = {}
        for job, attempt in asked.items():
            old, wait = self._blocked.get(attempt), waits.get(job)
            if wait is not None:
                same = old is not None and old.wait.transaction == wait.transaction
                blocked[attempt] = old if old and same else _Blocked(wait, now)
            elif old is not None and attempt.waiting is not None:
                blocked[attempt] = old  # between two tries, after a lock timeout
        self._blocked = blocked

    def log_left_waiting(self) -> None:
        """Name the due jobs that wait for someone to act, and not for a turn."""
        if self._settings.solo:
            return
        began = time.monotonic()
        self._left_waiting_at = began + _LEFT_WAITING_SECONDS
        found = run(stalls.left_waiting(self._context, self._member.id))
        holders = {
            (queue, holder): self._holders.get((queue, holder), (began, began))[0]
            for queue, left in found.items()
            for holder in left.holders
        }
        self._holders = {key: (first, began) for key, first in holders.items()}
        if holders:  # look again soon, since only one that stays is reported
            self._left_waiting_at = began + STALL_SECONDS
        self._left_waiting_at += min(100 * (time.monotonic() - began), 60)
        for queue, (functions, held_groups, _) in found.items():
            if functions and self._due((queue, *functions)):
                log.warning(
                    "queue %s has due jobs of functions that no worker of it has, so they wait: %s",
                    *(dumps(queue), ", ".join(map(dumps, functions))),
                )
            if held_groups and self._due((queue, held_groups)):
                log.warning(
                    "queue %s has groups that a dead job holds (%d), until it is redriven or "
                    "discarded",
                    *(dumps(queue), held_groups),
                )
