"""The first of a job's threads and tasks to need its transaction opens it, and the others wait."""

from __future__ import annotations

import threading
from concurrent.futures import Future

from iii_pgqueue.attempt.guarded import OVERLAP
from iii_pgqueue.errors import TransactionError
from iii_pgqueue.sync_async import Await, Op, StallsLoop

_lock = threading.Lock()


class Opening:
    over = False
    _error: BaseException | None = None
    # Made only if somebody waits, since most jobs have one thread and a `Future` is costly.
    _future: Future[None] | None = None

    def end(self, error: BaseException | None) -> None:
        with _lock:
            self._error, self.over = error, True
        if self._future is not None:
            self._future.set_result(None)

    def wait(self) -> Op[None]:
        """Raises the error that it ended with."""
        if not self.over and (yield StallsLoop()):
            raise TransactionError(OVERLAP)
        with _lock:
            if not self.over and self._future is None:
                self._future = Future()
                self._future.set_running_or_notify_cancel()  # so that no waiter can cancel it
        if self._future is not None:
            yield Await(self._future)
        if self._error is not None:
            raise self._error
