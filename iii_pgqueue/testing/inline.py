"""A worker that runs in the test's thread and, if it has one, inside the test's transaction."""

from __future__ import annotations

from collections.abc import Coroutine, Iterator, Mapping
from contextlib import suppress
from contextvars import Context, copy_context
from typing import Any, NamedTuple

from psycopg.pq import TransactionStatus

from iii_pgqueue.attempt import Attempt, PooledTransaction, Transaction, current, perform
from iii_pgqueue.attempt.attempt import attempts_of
from iii_pgqueue.attempt.connections import NeedsConnection
from iii_pgqueue.attempt.failure import failure_of
from iii_pgqueue.attempt.registry import Registry
from iii_pgqueue.client.client import Client
from iii_pgqueue.db import (
    attempts,
    exchange,
    jobs,
    queues,
    state,
    steps,
    testing,
    workers,
)
from iii_pgqueue.db.call import Call, Executor
from iii_pgqueue.db.drivers import Borrowed, unwrap
from iii_pgqueue.db.jobs import JobRecord
from iii_pgqueue.db.steps import StepCommit
from iii_pgqueue.errors import ConfigError, IIIError, InvalidInput
from iii_pgqueue.plain_waits import allow_plain_waits
from iii_pgqueue.sync_async import Op, run, run_coroutine
from iii_pgqueue.testing.transactions import InTestsTransaction, OnTestsConnection
from iii_pgqueue.worker import lifespan
from iii_pgqueue.worker.cursor import Cursor
from iii_pgqueue.worker.event_loop import EventLoop
from iii_pgqueue.worker.settings import new_id


class Options(NamedTuple):
    """See `drain`."""

    scheduled: bool
    advance: float | None
    raise_errors: bool
    max_jobs: int


class InlineWorker:
    """It is also its attempts' `AttemptContext`."""

    worker_name = "drain"
    stopping = False
    resources: Any = None

    def __init__(self, client: Client, connection: object, loop: EventLoop) -> None:
        """Async handlers run on `loop`, while this thread waits."""
        if current.get() is not None:
            raise InvalidInput("drain can't be called from a handler")
        client.internals.load_handlers()
        self.registry: Registry = client.internals.registry
        self.group_fields: Mapping[str, str | None] = {}
        self.caller: Context | None = copy_context()
        self._loop = loop
        self._id = new_id()
        self._handlers = self.registry.by_number()
        self._lasting: list[Call] = []
        self._router = client.internals.router
        self._owner: object = None
        self._driver: Any = None
        target = self._router.target(connection)
        self._source = target.connection if isinstance(target, Borrowed) else None
        if self._source is not None:
            # The driver's own connection, which unlike a framework's serves any thread.
            self._owner, self._driver = unwrap(self._source)
            self._on_session("flush")
            target = Borrowed(self._driver)
        self._target: Executor = target
        self.url = ""
        with suppress(ConfigError):
            self.url = self._router.pool.url

    def call(self, call: Call) -> Op[str | None]:
        attempt = current.get()
        if self._driver and attempt and attempt.transaction and attempts.outlives_its_attempt(call):
            # Sent now, it would share the fate of the job's transaction, and count as its effect.
            self._lasting.append(call)
            return None
        if attempts.outlives_its_attempt(call):
            return (yield from self._in_savepoint(call))
        return (yield from self._target.call(call))

    def commit_steps(self, commit: StepCommit) -> Op[object]:
        return self.call(steps.commit_call([commit]))

    def connect(self, attempt: Attempt, user: NeedsConnection) -> Op[None]:
        return user.connect()

    def call_for(self, attempt: Attempt, call: Call) -> Op[str | None]:
        return self.call(call)

    def read(self, key: state.StateKey) -> Op[str | None]:
        return (yield from state.read(self, [key]))[0]

    def transaction(self, attempt: Attempt) -> Transaction:
        if self._driver is None:
            return self.registry.integration.transaction(attempt) or PooledTransaction(
                self._router.pool
            )
        idle = self._driver.info.transaction_status == TransactionStatus.IDLE
        return (OnTestsConnection if idle else InTestsTransaction)(
            self._driver, self._owner, self._lasting
        )

    def drain(self, options: Options) -> list[JobRecord]:
        with lifespan.entered(self.registry.lifespan, self._loop) as self.resources:
            return self._drain(options)

    def _drain(self, options: Options) -> list[JobRecord]:
        ran: list[str] = []
        snoozed: set[str] = set()
        max_jobs = options.max_jobs
        self._register()
        try:
            for attempt in self._attempts(options, snoozed):
                if len(ran) >= max_jobs:
                    raise IIIError(
                        f"drain ran {max_jobs} jobs, and {attempt.handler.id!r} is due again: "
                        "jobs may be enqueuing each other for ever; if not, raise max_jobs"
                    )
                ran.append(attempt.id)
                self._perform(attempt)
                outcome = attempt.failure.outcome if attempt.failure else None
                (snoozed.add if outcome == "snoozed" else snoozed.discard)(attempt.id)
                if (
                    options.raise_errors
                    and attempt.error
                    and outcome not in ("snoozed", "released")
                ):
                    raise attempt.error
        finally:
            run(workers.remove(self, self._id))
            self._on_session("expire_all")
        found = (run(jobs.find(self, receipt)) for receipt in dict.fromkeys(ran))
        return [job for job in found if job is not None]

    def _on_session(self, method: str) -> None:
        """A SQLAlchemy session must show the jobs its changes, and then see theirs."""
        if hasattr(self._source, "expire_all"):
            getattr(self._source, method)()

    def _register(self) -> None:
        self.group_fields = run(queues.group_fields(self))
        functions = [handler.id for handler in self._handlers.values()]
        me = workers.Declaration(
            self._id,
            self._id,
            self.worker_name,
            list(self.group_fields),
            functions,
            retry_options=self.registry.retry_options(),
        )
        run(workers.declare(self, me, joining=True))

    def _attempts(self, options: Options, snoozed: set[str]) -> Iterator[Attempt]:
        time_left = options.advance
        while True:
            claims = map(self._claim, run(testing.queues_with_work(self, self._id)))
            if attempt := next(filter(None, claims), None):
                yield attempt
            elif time_left:
                time_left = run(testing.advance(self, time_left))
            elif (time_left is not None and not options.scheduled) or not run(
                testing.skip_wait(self, self._id, options.scheduled, snoozed)
            ):
                return

    def _claim(self, queue: str) -> Attempt | None:
        want = exchange.Want(queue, 0, 1, 0, *Cursor().positions(), suspects_only=False)
        while True:
            claim = run(testing.claim(self, self._id, want))
            if claim.jobs:
                return attempts_of(claim, self, self._handlers, timed=False)[0]
            # `last` with no jobs: the one that was due had expired, or was put off.
            if claim.resume is None and claim.last is None:
                return None

    def _in_savepoint(self, call: Call) -> Op[str | None]:
        """A call that is refused must not abort the test's transaction."""
        if self._driver is None or self._driver.info.transaction_status == TransactionStatus.IDLE:
            return (yield from self._target.call(call))
        with self._driver.cursor() as cursor:
            cursor.execute("savepoint iii_call")
            try:
                return (yield from self._target.call(call))
            except Exception:
                cursor.execute("rollback to iii_call")
                raise
            finally:
                cursor.execute("release iii_call")

    def _run_handler(self, attempt: Attempt) -> None:
        run_coroutine.set(self._run_coroutine)
        run(perform(attempt, self.registry))

    def _run_coroutine(self, coroutine: Coroutine[Any, Any, Any]) -> Any:
        async def task() -> Any:
            return await allow_plain_waits(coroutine)

        return self._loop.submit(task()).result()

    def _perform(self, attempt: Attempt) -> None:
        self._lasting.clear()
        # An empty context, as in a worker, so that a handler can't lean on the test's.
        Context().run(self._run_handler, attempt)
        if attempt.state == "recorded":
            return
        if attempt.commits_effects:
            try:
                run(self._in_savepoint(attempt.ending_call()))
                return
            except IIIError as error:  # such as a child that could never start
                attempt.error, attempt.failure = error, failure_of(attempt, error)
        assert attempt.failure is not None
        if self._driver is not None and attempt.transaction and attempt.revoked is None:
            for call in self._lasting:
                run(self._target.call(call))
        failure = attempt.failure
        if failure.outcome != "snoozed":
            failure = failure._replace(seconds=0.0)
        run(attempts.end(self, attempt.attempt_id, failure))
        if isinstance(attempt.error, KeyboardInterrupt):
            raise attempt.error
