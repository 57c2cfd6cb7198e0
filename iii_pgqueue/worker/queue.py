"""When a worker next asks one queue for jobs, and for how many. The "exchange" thread owns it."""

from __future__ import annotations

from iii_pgqueue.db.exchange import Answer, Claim, Position, Want
from iii_pgqueue.worker.cursor import Cursor

_BATCH_BYTES = 8 * 2**20
_FIRST_BATCH = 16
_BUSY_SECONDS = 0.004
_SWEEP_SECONDS = 10.0
_SKIPPED_SECONDS = 0.5


class Queue:
    def __init__(self, name: str) -> None:
        self.name = name
        self.running = 0
        self.due = 0.0
        """When to ask, whatever room there is."""
        self.more = False
        """Whether to ask as soon as there is room."""
        self.idle = False
        """Whether only a new job is lacking, so that a producer must wake us."""
        self.blocked = False
        """Whether other workers, or a limit, keep us from jobs that may be there."""
        self.served = 0.0
        self.concurrency = self.batch = _FIRST_BATCH
        self.cursor = Cursor()
        self._got_at = self._busy_until = self._sweep_at = self._retry_at = 0.0
        self._skipped: list[Position] = []

    @property
    def wanted(self) -> int:
        # At least one, so that the database notes that we wait, and tells us of a higher limit.
        return min(self.batch, max(self.concurrency - self.running, 1))

    def want(self, room: int, suspects_only: bool, now: float) -> Want:
        if room:
            self.served = now
        if now >= self._sweep_at:
            # Finds what the cursor can't know of, such as a row that was changed by hand.
            self.cursor.rewind()
        if self._skipped and now >= self._retry_at:
            self.cursor.go_back(self._skipped)
            self._skipped = []
        cursor = self.cursor
        return Want(
            self.name,
            self.running,
            room,
            cursor.since,
            *cursor.positions(),
            suspects_only,
            cursor.visible_seq,
            cursor.unseen,
        )

    def note(self, want: Want, answer: Answer, claim: Claim, asked: float, now: float) -> None:
        """Take in the answer to `want`."""
        got = len(claim.jobs)
        if not want.since:
            self._sweep_at = now + max(_SWEEP_SECONDS, 200 * (now - asked))
        missed = self.cursor.advance(claim, answer.began, answer.newest_seq)
        self.running += got
        self.concurrency = claim.concurrency
        if got:
            # Half the slots at a time, so that one half runs while the other is in the database.
            half = min(max(claim.concurrency // 2, 64), 500)
            self.batch = max(min(half, _BATCH_BYTES * got // claim.size), 1)
            if now - self._got_at < _BUSY_SECONDS:
                self._busy_until = now + _BUSY_SECONDS
            self._got_at = now

        self.blocked = claim.limited in ("concurrency", "rate", "migration")
        self.more = claim.limited is None and (missed or got == want.room)
        self.idle = claim.limited is None and not self.more
        self.due = now + claim.poll_interval_ms / 1000
        if claim.wake_in is not None:
            self.due = min(self.due, now + claim.wake_in)
        if claim.skipped:
            # Whoever had locked those jobs may roll back, and then nothing would tell us.
            if not self._skipped:
                self._retry_at = now + _SKIPPED_SECONDS
            self._skipped += claim.skipped
        if self._skipped:
            self.due = min(self.due, self._retry_at)
        if self.idle and now < self._busy_until:
            # Jobs are streaming in. Looking again shortly spares producers the NOTIFY.
            self.idle, self.due = False, min(self.due, self._busy_until)
