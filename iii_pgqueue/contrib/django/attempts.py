"""Runs an attempt with Django's connections set up for it, and ends them afterwards."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar, copy_context
from functools import cache, partial
from typing import Any

from asgiref.sync import SyncToAsync, ThreadSensitiveContext
from django.db import connections, transaction
from django.db.backends.postgresql.base import DatabaseWrapper
from django.db.utils import load_backend

from iii_pgqueue.attempt import Attempt, current, pending
from iii_pgqueue.attempt.log import job_fields
from iii_pgqueue.attempt.participant import Participant
from iii_pgqueue.contrib.django import conf
from iii_pgqueue.contrib.django.wrappers import JobWrapper, close_for_good, new_wrapper
from iii_pgqueue.db.effects import Effects
from iii_pgqueue.errors import TransactionError
from iii_pgqueue.sync_async import Await, Invoke, Op, run_async

AfterAttempt = Callable[[BaseException | None], object]

after_attempt: ContextVar[list[AfterAttempt]] = ContextVar("iii_after_attempt")
"""Called with the attempt's error, if any, once its transaction is over."""

_CLEAN_UP_SECONDS = 5.0

log = logging.getLogger("iii_pgqueue.worker")


class OwnBlocks(Participant):
    """The `atomic()` blocks that a handler opens on a connection, beyond those it was given."""

    def __init__(self, wrapper: Any) -> None:
        self.wrapper = wrapper
        self._given = len(wrapper.atomic_blocks)

    def open_block(self) -> str | None:
        return "an atomic() block" if len(self.wrapper.atomic_blocks) > self._given else None


class _InJob(OwnBlocks):
    """The ORM's part in the job's transaction."""

    wrapper: JobWrapper

    def __init__(self, attempt: Attempt, wrapper: JobWrapper, afterwards: Any) -> None:
        """`afterwards` is the connection on which `on_commit` callbacks run."""
        wrapper.join(attempt)
        super().__init__(wrapper)
        self._attempt, self._afterwards = attempt, afterwards

    def flush(self) -> Op[None]:
        if self.wrapper.needs_rollback:
            raise TransactionError(
                "the handler went on after an error had marked the job's transaction for rollback; "
                "put the part that may fail in `with transaction.atomic():`"
            ) from self.wrapper.rollback_exc
        yield from ()

    def callbacks(self) -> int:
        return len(self.wrapper.run_on_commit)

    def after_commit(self) -> Op[None]:
        if not self.wrapper.run_on_commit:
            return
        if self._afterwards is not self.wrapper:
            yield from self._run_callbacks_in_test()
            return
        # As outside any job, so that what they write or enqueue doesn't wait for its end.
        token = current.set(None)
        try:
            self.run_callbacks(self.leave())
        finally:
            current.reset(token)
            close_for_good(self.wrapper)
            self.wrapper.join(self._attempt)

    def _run_callbacks_in_test(self) -> Op[None]:
        """The test's only connection is in the job's transaction, so that is committed again."""
        entries, self.wrapper.run_on_commit = self.wrapper.run_on_commit, []
        self.run_callbacks([partial(_atomically, self.wrapper, entry[1]) for entry in entries])
        point = pending.UndoPoint(pending.NOTHING, None, {}, savepoint=False)
        yield from pending.commit_with_effects(self._attempt, Effects(), point)

    def before_rollback(self) -> Op[None]:
        wrapper = self.wrapper
        wrapper.forget_connection()
        undone = set(map(id, wrapper.from_steps))  # a hook's callbacks stay
        wrapper.run_on_commit = [each for each in wrapper.run_on_commit if id(each) not in undone]
        wrapper.from_steps = []
        yield from ()

    def leave(self) -> list[Callable[[], object]]:
        callbacks, afterwards = self.wrapper.leave(), self._afterwards
        if afterwards is not self.wrapper:
            connections[afterwards.alias] = afterwards
            # The callbacks should find the job's tenant on the test's connection too.
            kept = _additions(self.wrapper).keys() & _additions(afterwards).keys()
            vars(afterwards).update({key: vars(self.wrapper)[key] for key in kept if callbacks})
        return callbacks

    def run_callbacks(self, callbacks: list[Callable[[], object]]) -> None:
        for callback in callbacks:
            with _logging_errors(self._attempt, "an on_commit callback"):
                callback()


def _atomically(wrapper: JobWrapper, callback: Callable[[], object]) -> None:
    with transaction.atomic(wrapper.alias):
        callback()


def in_thread(attempt: Attempt, body: Op[None]) -> Op[None]:
    """In one of a worker's threads."""
    wrapper = _fresh_wrapper()
    connections[wrapper.alias] = wrapper
    try:
        yield from _followed_up(attempt, _on(attempt, wrapper, wrapper, body))
    finally:
        close_for_good(wrapper)
        for other in _take_others(wrapper.alias):
            close_for_good(other)


def in_test(attempt: Attempt, body: Op[None]) -> Op[None]:
    """Under `drain`, on the connection of the test, whose thread this is."""
    usual = connections[conf.alias()]
    if attempt.handler.atomic and not attempt.handler.is_async:
        wrapper = _fresh_wrapper()
        # So that `assertNumQueries` and `execute_wrapper` around `drain` see the job's queries.
        wrapper.force_debug_cursor = usual.force_debug_cursor
        wrapper.queries_log, wrapper.execute_wrappers = usual.queries_log, [*usual.execute_wrappers]
        connections[usual.alias] = wrapper
        body = _on(attempt, wrapper, usual, body)
    else:
        attempt.add_participant(OwnBlocks(usual))
        body = _on_a_loop(body) if attempt.handler.is_async else body
    with ExitStack() as afterwards:
        for each in connections.all():
            afterwards.enter_context(_restoring_additions(each))
        yield from _followed_up(attempt, body)


def _on(attempt: Attempt, wrapper: JobWrapper, afterwards: Any, body: Op[None]) -> Op[None]:
    if not attempt.handler.atomic:
        attempt.add_participant(OwnBlocks(wrapper))
        yield from body
        return
    attempt.add_participant(orm := _InJob(attempt, wrapper, afterwards))
    try:
        yield from body
    finally:
        callbacks = orm.leave()
    orm.run_callbacks(callbacks)


def _on_a_loop(body: Op[None]) -> Op[None]:
    """The handler's task, and its thread for the ORM, borrow the test's connections."""
    tests, thread = connections.all(), _OrmThread()

    async def run_body() -> None:
        for each in tests:
            connections[each.alias] = each
        thread.serve_this_task()
        await run_async(body)

    try:
        yield Invoke(run_body)
    finally:
        thread.shutdown()
        for each in thread.shared:
            each.dec_thread_sharing()


def in_loop(attempt: Attempt, body: Op[None]) -> Op[None]:
    """Like an async view, the job has one thread for the ORM. It starts on first use."""
    wrapper = _fresh_wrapper()
    _take_others(wrapper.alias)  # this task inherited those, and shares them with other tasks
    connections[wrapper.alias] = wrapper
    attempt.add_participant(OwnBlocks(wrapper))
    thread = _OrmThread()
    thread.serve_this_task()
    error = None
    try:
        yield from body
    except BaseException as raised:
        error = raised
        raise
    finally:
        if after_attempt.get():
            thread.submit(copy_context().run, _follow_up, attempt, error)
        closed = thread.submit(_close_all) if thread.used else None
        thread.shutdown(wait=False)
        if closed is not None:
            yield _CleanUp(closed)


class _OrmThread(ThreadPoolExecutor):
    """It uses its caller's connection objects, so a tenant that is set on the loop holds here."""

    used = False

    def __init__(self) -> None:
        super().__init__(1, "iii-orm")
        self.shared: list[Any] = []

    def serve_this_task(self) -> None:
        """Make it the thread of each `sync_to_async` in this task and those that it starts."""
        context = ThreadSensitiveContext()
        SyncToAsync.context_to_thread_executor[context] = self
        SyncToAsync.thread_sensitive_context.set(context)

    def submit(self, function: Any, /, *arguments: Any, **options: Any) -> Any:
        self.used = True
        callers = connections.all(initialized_only=True)

        def call() -> Any:
            mine = {each.alias for each in connections.all(initialized_only=True)}
            for wrapper in callers:
                if wrapper.alias not in mine:
                    wrapper.inc_thread_sharing()
                    self.shared.append(wrapper)
                    connections[wrapper.alias] = wrapper
            return function(*arguments, **options)

        return super().submit(call)


class _CleanUp(Await):
    """Neither a cancellation nor a thread that won't stop may undo a job that has ended."""

    async def run_async(self) -> None:
        with suppress(asyncio.CancelledError):
            await asyncio.wait([asyncio.wrap_future(self.future)], timeout=_CLEAN_UP_SECONDS)


def _fresh_wrapper() -> JobWrapper:
    alias = conf.alias()
    settings = connections.settings[alias]
    return new_wrapper(_backend(settings["ENGINE"]), settings, alias)


@cache
def _backend(engine: str) -> type:
    backend: type = load_backend(engine).DatabaseWrapper
    return backend


def _take_others(alias: str) -> list[Any]:
    """Remove this thread's or task's other connections, which Django then makes anew."""
    if len(connections.settings) == 1:
        return []
    others = [each for each in connections.all(initialized_only=True) if each.alias != alias]
    for other in others:
        del connections[other.alias]
    return others


def _close_all() -> None:
    for wrapper in connections.all(initialized_only=True):
        close_for_good(wrapper)


def _additions(wrapper: Any) -> dict[str, Any]:
    """What a backend or a handler keeps on a connection object, beyond Django's own state."""
    djangos = {"isolation_level", *vars(DatabaseWrapper(wrapper.settings_dict, wrapper.alias))}
    return {key: value for key, value in vars(wrapper).items() if key not in djangos}


@contextmanager
def _restoring_additions(wrapper: Any) -> Iterator[None]:
    before = _additions(wrapper)
    try:
        yield
    finally:
        for key in _additions(wrapper).keys() - before.keys():
            delattr(wrapper, key)
        vars(wrapper).update(before)
        # A backend forgets what it has set in the session, such as a search path, on `close`.
        kept = wrapper.connection, wrapper.run_on_commit
        wrapper.connection = None
        try:
            wrapper.close()
        finally:
            wrapper.connection, wrapper.run_on_commit = kept


def _followed_up(attempt: Attempt, body: Op[None]) -> Op[None]:
    try:
        yield from body
    except BaseException as error:
        _follow_up(attempt, error)
        raise
    _follow_up(attempt, None)


def _follow_up(attempt: Attempt, error: BaseException | None) -> None:
    # A failed attempt may commit nothing, so these act as outside any job.
    token = current.set(None) if error is not None else None
    for sequel in after_attempt.get():
        with _logging_errors(attempt, "a signal's receiver"):
            sequel(error)
    if token is not None:
        current.reset(token)


@contextmanager
def _logging_errors(attempt: Attempt, culprit: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        log.exception("%s failed, too late to fail the job", culprit, extra=job_fields(attempt))
        attempt.error = attempt.error or error
