"""Where a worker's next claim on a queue starts to look.

A claim from the front of the index walks every dead entry that vacuum has not removed, which
is all of them while an old snapshot is open. So the worker remembers how far it has got.

A job may still appear behind that point, if its transaction commits late. But a transaction
has its id before it reads the clock for `run_at`, and each claim reports which ids are open. So
for each open transaction the cursor knows the earliest `run_at` that it can have written, and
goes back to that when it ends.

On a standard queue with groups, the positions are in the line of groups instead (db/sql/turns.sql).

Threads: the "exchange" thread owns it.
"""

from __future__ import annotations

from bisect import bisect_left, bisect_right, insort
from collections.abc import Iterable

from iii_pgqueue.db.exchange import Claim, Position

_NO_LOWEST = -(2**31)
_MIN_REACH = 4
_LONG_OPEN_MICROS = 50_000
_MAX_UNSEEN = 8


class Cursor:
    def __init__(self) -> None:
        self.visible_seq = 0
        """Every job whose `seq` is up to this has committed, or never will, but for `unseen`."""
        self.unseen: dict[int, int] | None = None
        """Transactions that have long been open, each with a `seq` that its jobs are above."""
        # For each open transaction, a `run_at` and a `seq` from before it had its id.
        self._open: dict[int, tuple[int, int]] = {}
        self._began = self._newest = 0
        self._layout: tuple[int, str | None] | None = None
        self._reach = _MIN_REACH
        self.rewind()

    def rewind(self) -> None:
        """Look at the whole queue again."""
        self.since = 0
        """Whatever became due before this is either taken, or after one of the positions."""
        self._positions: dict[int, tuple[int, int]] = {}  # priority: where its backlog resumes
        self._priorities: list[int] = []  # those of the positions, rising

    def go_back(self, positions: Iterable[Position]) -> None:
        """Look again from these."""
        for priority, run_at, seq in positions:
            self._lower(priority, (run_at, seq))

    def positions(self) -> tuple[list[Position], int]:
        """The highest positions, and the lowest priority that a claim from them may take."""
        # The server reports arrivals only for other priorities, which keeps this one cheap.
        self._lower(0, (self.since, 0))
        sent = self._priorities[: -self._reach - 1 : -1]
        self._lowest = sent[-1] if len(sent) < len(self._positions) else _NO_LOWEST
        return [(priority, *self._positions[priority]) for priority in sent], self._lowest

    def advance(self, claim: Claim, began: int, newest: int | None) -> bool:
        """Take in the answer to `positions`. Returns whether jobs may be waiting that it missed."""
        layout = claim.rewinds, claim.grouping
        rewound, self._layout = self._layout not in (None, layout), layout
        missed = False
        if claim.snapshot is not None:
            self._move_positions(claim)
            missed = self._move_since(claim.snapshot, began, newest)
            missed |= claim.last is None and bool(self._positions)
            if claim.resume is not None:
                self.since, missed = min(self.since, claim.resume), True
        if rewound:
            self.rewind()
        return missed or rewound

    def _lower(self, priority: int, position: tuple[int, int]) -> None:
        if priority not in self._positions:
            insort(self._priorities, priority)
        self._positions[priority] = min(self._positions.get(priority, position), position)

    def _move_positions(self, claim: Claim) -> None:
        self.go_back(claim.arrivals or ())
        if claim.last is None:
            kept = bisect_left(self._priorities, self._lowest)
        else:
            kept = bisect_right(self._priorities, claim.last[0])
            self._positions[claim.last[0]] = claim.last[1], claim.last[2]
        self._reach = max(2 * (len(self._priorities) - kept), _MIN_REACH)
        while len(self._priorities) > kept:
            del self._positions[self._priorities.pop()]

    def _move_since(self, snapshot: str, began: int, newest: int | None) -> bool:
        own, _, xmax, listed = snapshot.split(":")
        xid, was_open, looked_from = int(own), self._open, self.since
        # A snapshot lists no id from xmax up, but each of those below our own is open.
        now_open = [*range(int(xmax), xid), *(map(int, listed.split(",")) if listed else ())]
        latest = self._began, self._newest
        self._open = {other: was_open.get(other, latest) for other in now_open}
        self.since, missed = began, False
        for other, (earliest, _) in was_open.items():
            if other not in self._open and earliest < looked_from:
                self.since, missed = min(self.since, earliest), True
        # Most transactions end before the next claim. Allowing for that now saves a second one.
        if not self._open.keys() <= was_open.keys():
            self.since = min(self.since, self._began)
        self._began, self._newest = began, newest or 0
        self._move_visible_seq()
        return missed

    def _move_visible_seq(self) -> None:
        """A long transaction is named as an exception, so that it holds no FIFO floor down."""
        self.visible_seq, unseen = self._newest, dict[int, int]()
        for other, (earliest, seq) in sorted(self._open.items()):
            if earliest < self._began - _LONG_OPEN_MICROS and len(unseen) < _MAX_UNSEEN:
                unseen[other] = seq
            else:
                self.visible_seq = min(self.visible_seq, seq)
        self.unseen = unseen or None
