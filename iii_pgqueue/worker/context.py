"""Connection pools, the registry and batched state reads, shared by running jobs.

Threads: any handler may call it. The "reads" thread answers the state reads that have queued up.
"""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Mapping
from concurrent.futures import Future
from contextvars import Context
from functools import partial
from typing import Any

from iii_pgqueue.attempt import Attempt, PooledTransaction, Transaction
from iii_pgqueue.attempt.connections import JobConnections
from iii_pgqueue.attempt.registry import Registry
from iii_pgqueue.db import state
from iii_pgqueue.db.call import Call
from iii_pgqueue.db.pool import Pool
from iii_pgqueue.db.state import StateKey
from iii_pgqueue.errors import DatabaseUnavailable
from iii_pgqueue.sync_async import Await, Op, StallsLoop, run
from iii_pgqueue.worker.service import Service, ThrottledLog, one_line

CALL_TIMEOUT = 15.0
_READS = 200


class WorkerContext:
    caller: Context | None = None
    resources: Any = None

    def __init__(self, url: str, registry: Registry, worker_name: str) -> None:
        self.url = url
        self.registry = registry
        self.worker_name = worker_name
        self.stopping = False
        self.group_fields: Mapping[str, str | None] = {}
        self.pool = Pool(url, limit=4, timeout=CALL_TIMEOUT, keep=1)
        self.connections = JobConnections()
        self.transactions = Pool(url)
        self._connected = 0
        self._counting = threading.Lock()
        self._refusals = ThrottledLog("a job's connection was refused")
        self.reader = Service("reads", self._read_together)
        self._reads: deque[tuple[StateKey, Future[str | None]]] = deque()

    def call(self, call: Call) -> Op[str | None]:
        return self.pool.call(call)

    def transaction(self, attempt: Attempt) -> Transaction:
        return self.registry.integration.transaction(attempt) or PooledTransaction(
            self.transactions
        )

    def limit_connections(self, limit: int) -> None:
        self.connections.limit = limit
        self.transactions.limit = limit + 1  # the fallback thread may borrow one

    def connect(self, attempt: Attempt, transaction: Transaction) -> Op[None]:
        """Give a job's transaction its connection, when it is the turn of the job's queue."""
        yield from self.connections.take(attempt)
        try:
            # A job that has a connection may need one of ours too, for a step or its progress. If
            # the jobs took all that the server allows first, none of them could ever go on.
            yield from self.pool.keep_one_open()
            yield from transaction.connect()
        except BaseException as error:
            if isinstance(error, DatabaseUnavailable):
                self._refusals.add(error)
                self.connections.refused(one_line(error), self._connected)
            self.connections.give_back(attempt)
            raise
        with self._counting:
            self._connected += 1
        transaction.on_close = partial(self._disconnected, attempt, transaction)  # type: ignore[attr-defined,unused-ignore]

    def _disconnected(self, attempt: Attempt, transaction: Transaction) -> None:
        transaction.on_close = None  # type: ignore[attr-defined,unused-ignore]
        with self._counting:
            self._connected -= 1
        if self.connections.over:
            self.transactions.close()
        self.connections.give_back(attempt)

    def read(self, key: StateKey) -> Op[str | None]:
        if self.reader.closed or (yield StallsLoop()):
            return (yield from state.read(self.pool, [key]))[0]
        answer = Future[str | None]()
        self._reads.append((key, answer))
        self.reader.wake()
        value: str | None = yield Await(answer)
        return value

    def _read_together(self) -> float | None:
        """One query answers every attempt that has asked since the last."""
        taken = [self._reads.popleft() for _ in range(min(len(self._reads), _READS))]
        asked = [read for read in taken if read[1].set_running_or_notify_cancel()]
        if asked:
            try:
                values = run(state.read(self.pool, [key for key, _ in asked]))
            except Exception as error:
                for _, answer in asked:
                    answer.set_exception(error)
            else:
                for (_, answer), value in zip(asked, values, strict=True):
                    answer.set_result(value)
        return 0 if self._reads else None
