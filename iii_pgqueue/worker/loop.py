"""The exchange loop: one call reports every attempt that has ended, and claims the next.

Threads: the "exchange" thread owns all of this. Others only put things in its inbox.
"""

from __future__ import annotations

import logging
import math
import time
from collections import deque
from operator import attrgetter

from iii_pgqueue.attempt import Attempt
from iii_pgqueue.attempt.attempt import attempts_of
from iii_pgqueue.attempt.failure import failure_of
from iii_pgqueue.db import exchange, workers
from iii_pgqueue.db.call import LOCK_FAILURES, is_transient, sqlstate_of
from iii_pgqueue.db.exchange import Claim, Report, Want
from iii_pgqueue.errors import DatabaseUnavailable, IIIError, Revoked, SchemaError
from iii_pgqueue.sync_async import run
from iii_pgqueue.worker.context import WorkerContext
from iii_pgqueue.worker.cursor import Cursor
from iii_pgqueue.worker.fallback import FallbackCompleter, log_failure
from iii_pgqueue.worker.inbox import LONGEST_LINGER, Inbox
from iii_pgqueue.worker.limits import ProcessLimits
from iii_pgqueue.worker.listener import EVERYTHING, Listener
from iii_pgqueue.worker.membership import Membership
from iii_pgqueue.worker.monitor import Monitor
from iii_pgqueue.worker.queue import Queue
from iii_pgqueue.worker.runners import Runners
from iii_pgqueue.worker.service import Service
from iii_pgqueue.worker.settings import Settings
from iii_pgqueue.worker.troubles import Troubles
from iii_pgqueue.worker.watchdog import Watchdog

_REPORT_BYTES = 16 * 2**20
_REFRESH_SECONDS = 5.0
_BURST_POLL = 0.1
# How long an exchange waits for a queue's lock: as a rule, and for a queue that is set apart.
_WAIT_MS, _BRIEF_WAIT_MS = 1000, 50
# Of the job's own run time, so that lingering costs no queue more than this.
_LINGER_SHARE = 0.03
_RECORDED_LINGER_SHARE, _RECORDED_ENOUGH = 0.5, 0.5

log = logging.getLogger("iii_pgqueue.worker")


class Loop:
    def __init__(self, settings: Settings, context: WorkerContext, watchdog: Watchdog) -> None:
        self._settings = settings
        self._context = context
        self._watchdog = watchdog
        self._held = watchdog.held
        # Ended attempts, and the names of queues to look at.
        self._inbox = Inbox[Attempt | str]()
        self._ended: deque[Attempt] = deque()
        self._queues: dict[str, Queue] = {}
        self._joined = True
        self._refresh_at = 0.0
        self._suspects_until = math.inf if settings.solo else 0.0
        self._suspect_running = False
        self.finished = False
        """Whether a burst or solo worker has run out of work."""
        self.limits = ProcessLimits(settings.max_jobs, settings.max_memory, watchdog.alarm)
        self.member = Membership(settings, context)
        self.runners = Runners(
            context.registry, self._inbox.put, watchdog.alarm, settings.event_loop
        )
        self.fallback = FallbackCompleter(context, self._inbox.put)
        self._troubles = Troubles()
        self._monitor = Monitor(
            settings, context, watchdog, self.member, self._troubles, self.fallback
        )
        context.connections.limit = settings.max_connections
        self.listener = Listener(settings.url, self._inbox.put)
        self.service = Service("exchange", self._run_once)
        self.services = [self.service, self.listener.service, self.fallback.service]
        self.services += self._monitor.services

    def nudge(self) -> None:
        self._inbox.put(EVERYTHING)

    def isolate(self) -> None:
        """Let the running jobs end, then run suspects alone. If they don't end soon, carry on."""
        now = time.monotonic()
        if not self._held or now > self._suspects_until + 15:
            self._suspects_until = now + 5
            self.nudge()

    def _run_once(self) -> float:
        try:
            if not self._joined:
                self._rejoin()
                log.info("connected again")
            while not self.service.closed:
                self._collect()
                self._exchange()
            self._monitor.publish()
        except Revoked:
            log.warning("this worker was presumed dead, so its attempts are void; joining again")
            self._watchdog.revoke_all()
            self.member.renew()
            self._joined = False
        except Exception as error:
            self._troubles.failed(None, error)
            self.member.connection, self._joined = None, False
            raise
        return 0

    def _rejoin(self) -> None:
        self.member.join(list(self._held))
        self._joined = True
        for queue in self._queues.values():
            # After a failover, even the clock and the job numbers may have gone back.
            queue.cursor, queue.due = Cursor(), 0.0

    def _room(self, now: float) -> int:
        if self._context.stopping:
            return 0
        running = len(self._held) - len(self._ended)
        self._suspect_running &= running > 0
        if self._suspect_running or now < self._suspects_until:
            return 0 if running else self.limits.room(1)
        return self.limits.room(self._settings.max_running - running)

    def _collect(self) -> None:
        """Wait until there is something to report or to ask for."""
        now = time.monotonic()
        if now >= self._refresh_at or self.member.version != self._context.registry.version:
            self._refresh(now)
        queues = self._queues.values()
        room = self._room(now)
        wait = min([self._refresh_at, *(0 if q.more and room else q.due for q in queues)]) - now
        if waited := wait > 0 and not self._ended and not self._inbox.items:
            self.listener.update(
                self.member.id,
                (queue.name for queue in queues if queue.idle and room),
                (queue.name for queue in queues if queue.blocked and room),
            )
            if not self._held:
                wait = min(wait, self._on_idle(now))
            self._inbox.wait(1, wait)
        self._empty_inbox()
        if self._ended and len(self._ended) < len(self._held):
            self._linger(self._ended[0], waited)
            self._empty_inbox()

    def _linger(self, first: Attempt, alone: bool) -> None:
        """Give other attempts a moment to end too, since exchanges on a queue take turns.

        `alone` says that none was waiting when the last exchange came back.
        """
        ended, enough, share = len(self._ended), len(self._held), _LINGER_SHARE * alone
        if first.state == "recorded":
            # It has committed by itself, so only its slot waits. Such jobs end one by one, and an
            # exchange for each would cost the server more than they do.
            enough, share = math.ceil(enough * _RECORDED_ENOUGH), _RECORDED_LINGER_SHARE
        seconds = min((time.monotonic() - first.claim.received) * share, LONGEST_LINGER)
        if seconds > self._inbox.round_trip / 2:
            self._inbox.wait(enough - ended, seconds)
        else:
            self._inbox.fill_batch(ended, enough)

    def _empty_inbox(self) -> None:
        items = self._inbox.items
        for _ in range(len(items)):
            item = items.popleft()
            if isinstance(item, Attempt):
                self._ended.append(item)
            elif item == EVERYTHING:
                self._refresh_at = 0.0
                self._watchdog.check_cancels()
                for each in self._queues.values():
                    each.due = 0.0
            elif (queue := self._queues.get(item)) and queue.running < queue.concurrency:
                queue.due = 0.0

    def _refresh(self, now: float) -> None:
        changed = self.member.version != self._context.registry.version
        self.member.refresh()
        self._refresh_at = now + _REFRESH_SECONDS
        self._queues = {name: self._queues.get(name) or Queue(name) for name in self.member.queues}
        self._context.queues_served = len(self._queues)
        self._troubles.keep_only(self._queues)
        if changed:
            for queue in self._queues.values():
                queue.cursor.rewind()
                queue.due = 0.0

    def _on_idle(self, now: float) -> float:
        """Nothing runs and nothing is due. Returns how soon to think again."""
        if now < self._suspects_until and not any(q.blocked for q in self._queues.values()):
            if self._settings.solo:
                self._finish()
            else:
                self._suspects_until = now
                self.nudge()
        elif self._settings.burst and not self.finished and not self._settings.solo:
            if run(workers.has_work(self.member.connected, self.member.id)):
                return _BURST_POLL
            self._monitor.log_left_waiting()
            self._finish()
        return math.inf

    def _finish(self) -> None:
        self.finished = self._context.stopping = True
        self._watchdog.alarm()

    def _exchange(self) -> None:
        if self._troubles.apart:
            self._exchange_apart()
        now = time.monotonic()
        room = self._room(now)
        reported, report = self._take_ended()
        room = max(room - len(self._ended), 0)  # what did not fit in the report still holds slots
        if wants := self._wants(room, now):
            self._send(reported, report, wants, _WAIT_MS)

    def _exchange_apart(self) -> None:
        """Give each queue that may have failed an exchange its own, and keep it from the next."""
        apart = self._troubles.apart
        for name, due in list(apart.items()):
            queue, now = self._queues[name], time.monotonic()
            if due <= now:
                room = math.ceil(max(self._room(now) - len(self._ended), 0) / len(apart))
                want = queue.want(min(queue.wanted, room), now < self._suspects_until, now)
                self._send([], Report(), [want], _BRIEF_WAIT_MS)
        for _ in range(len(self._ended)):
            attempt = self._ended.popleft()
            if attempt.claim.queue not in apart:
                self._ended.append(attempt)
            elif attempt.state == "recorded":
                self._queues[attempt.claim.queue].running -= 1
                self._watchdog.release([attempt])
            else:
                self.fallback.add([attempt])  # which needs no lock on the queue
        for name, due in apart.items():
            queue = self._queues[name]
            queue.due, queue.more, queue.idle, queue.blocked = due, False, False, False

    def _send(
        self, reported: list[Attempt], report: Report, wants: list[Want], wait_ms: int
    ) -> None:
        member, queues, now = self.member, self._queues, time.monotonic()
        assert member.epoch is not None
        try:
            answer = run(
                exchange.exchange(member.connected, member.id, member.epoch, report, wants, wait_ms)
            )
        except Exception as error:
            self._salvage(reported, wants, error)
            return
        self._watchdog.release(reported)

        answered = time.monotonic()
        self._inbox.round_trip = answered - now
        for want, claim in zip(wants, answer.claims, strict=True):
            queues[want.queue].note(want, answer, claim, now, answered)
            self._troubles.answered(want.queue, claim.limited, answered)
            if claim.jobs and not self.service.closed:  # else they are about to be handed back
                self._suspect_running = want.suspects_only
                self._start(claim, answered)
        if answer.fates:
            failed = [each for each in reported if each.failure and each.state == "ended"]
            for attempt, fate in zip(failed, answer.fates, strict=True):
                log_failure(attempt, fate)
        if self._context.stopping and not self._held:
            self._watchdog.alarm()

    def _wants(self, room: int, now: float) -> list[Want]:
        """Share the process's room among the queues that are due, longest unserved first."""
        due = [q for q in self._queues.values() if q.due <= now or (q.more and room)]
        if apart := self._troubles.apart:
            due = [queue for queue in due if queue.name not in apart]
        due.sort(key=attrgetter("served"))
        wants = []
        for place, queue in enumerate(due):
            share = min(queue.wanted, -(-room // (len(due) - place)))
            room -= share
            wants.append(queue.want(share, now < self._suspects_until, now))
        return sorted(wants)

    def _take_ended(self) -> tuple[list[Attempt], Report]:
        """As many ended attempts as one exchange should carry, and what it says of them."""
        taken, report, size = [], Report(), 0
        while self._ended and size + report.effects.size < _REPORT_BYTES:
            attempt = self._ended.popleft()
            taken.append(attempt)
            queue = self._queues[attempt.claim.queue]
            queue.running -= 1
            queue.due = 0.0
            if attempt.state == "recorded":
                continue
            if attempt.revoked is not None and attempt.commits_effects:
                # Revoked as it returned. By now we may hold a new claim on the same job.
                attempt.failure = failure_of(attempt, Revoked())
            if attempt.effects is not None and attempt.commits_effects:
                report.effects.extend(attempt.effects)
            if attempt.failure is not None:
                report.failures.append((attempt.attempt_id, attempt.failure))
                size += len(attempt.failure.detail or "")
                continue
            report.completed.append(attempt.id)
            if attempt.result is not None:
                report.results[attempt.id] = attempt.result
                size += len(attempt.result)
        return taken, report

    def _salvage(self, reported: list[Attempt], wants: list[Want], error: Exception) -> None:
        """The exchange failed as a whole, or its answer was lost."""
        for attempt in reported:
            self._queues[attempt.claim.queue].running += 1
        self._ended.extend(attempt for attempt in reported if attempt.state == "recorded")
        unrecorded = [attempt for attempt in reported if attempt.state != "recorded"]
        self.fallback.add(unrecorded)
        if isinstance(error, DatabaseUnavailable | SchemaError) or not isinstance(error, IIIError):
            raise error
        if isinstance(error, Revoked):
            if not unrecorded:  # else one of them may have lost its claim; the next call will tell
                raise error
        elif unrecorded or len(wants) > 1:
            self._troubles.set_apart(want.queue for want in wants)
        else:
            self._troubles.failed(wants[0].queue, error)
        if is_transient(error) and sqlstate_of(error) not in LOCK_FAILURES:
            # A statement timeout can strike after the commit, while a long answer is being sent.
            self._rejoin()

    def _start(self, claim: Claim, now: float) -> None:
        claim.received = now
        started = attempts_of(claim, self._context, self.member.handlers)
        self._watchdog.hold(started)
        self.limits.claimed += len(started)
        self.runners.start(started)
