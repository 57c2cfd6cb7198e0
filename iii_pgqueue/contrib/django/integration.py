"""Django's part in each call and each attempt."""

from __future__ import annotations

import asyncio
import inspect
import logging
import threading
import traceback
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from contextvars import ContextVar, copy_context
from typing import Any

from asgiref.sync import SyncToAsync, ThreadSensitiveContext, async_to_sync
from django.db import Error, connections
from django.db.utils import load_backend
from django.http import HttpRequest
from django.utils.connection import ConnectionProxy

from iii_pgqueue.attempt import Attempt, current
from iii_pgqueue.attempt.integration import Integration
from iii_pgqueue.attempt.log import job_fields
from iii_pgqueue.config.address import Address
from iii_pgqueue.contrib import conninfo
from iii_pgqueue.contrib.django import conf
from iii_pgqueue.contrib.django.wrappers import JobWrapper, WaitingWrapper
from iii_pgqueue.errors import ConfigError, TransactionError
from iii_pgqueue.sync_async import Await, Op, in_event_loop, run_async

AfterAttempt = Callable[[BaseException | None], object]

after_attempt: ContextVar[list[AfterAttempt]] = ContextVar("iii_sequels")
"""Called with the attempt's error, if any, once its transaction is over."""

_CLEAN_UP_SECONDS = 5.0

log = logging.getLogger("iii_pgqueue.worker")


class DjangoIntegration(Integration):
    def __init__(self) -> None:
        self._url: tuple[list[Any] | None, str] = None, ""
        self._thread = threading.local()

    def in_request(self) -> bool:
        # Django keeps the request nowhere but in its callers' arguments. A module that the first
        # request happens to import is no part of it.
        for frame, _ in traceback.walk_stack(inspect.currentframe()):
            if frame.f_code.co_name == "<module>":
                break
            if isinstance(frame.f_locals.get("request"), HttpRequest):
                return True
        return False

    def database_url(self) -> str:
        # Every thread's connection shares this dict, which the test runner edits in place.
        live = connections.settings.get(conf.alias())
        if _identity(live) != self._url[0]:
            self._url = _url_of(conf.alias())
        return self._url[1]

    def connection(self, locking: bool = False) -> object | None:
        attempt = current.get()
        if attempt is None or (attempt.succeeded and attempt.context.caller is not None):
            if locking and not connections[conf.alias()].in_atomic_block:
                return None
            # A proxy, since an async call reaches the connection from another thread.
            return ConnectionProxy(connections, conf.alias())
        if in_event_loop():
            return None
        # In a job, only an `atomic()` that is apart from the job's transaction is joined.
        connection = connections[conf.alias()]
        if isinstance(connection, JobWrapper):
            return None
        blocks = connection.atomic_blocks
        return connection if blocks and not getattr(blocks[-1], "_from_testcase", False) else None

    def attempt(self, attempt: Attempt, body: Op[None]) -> Op[None]:
        after_attempt.set([])
        if in_event_loop() and attempt.context.caller is None:
            return self._in_loop(attempt, body)
        return self._in_thread(attempt, body)

    def _in_thread(self, attempt: Attempt, body: Op[None]) -> Op[None]:
        ours = attempt.context.caller is None
        if ours:
            _adopt_thread()
        error = None
        try:
            if attempt.handler.is_async:
                # So that its `sync_to_async` comes back to the test's thread and connection.
                async_to_sync(run_async)(body)
            elif attempt.handler.atomic:
                yield from self._atomically(attempt, body)
            else:
                yield from body
        except BaseException as raised:
            error = raised
            raise
        finally:
            _follow_up(attempt, error)
            if ours:
                _close_connections()

    def _atomically(self, attempt: Attempt, body: Op[None]) -> Op[None]:
        alias = conf.alias()
        usual = connections[alias]
        # A test may have changed a setting that the last one has cached.
        if getattr(self._thread, "usual", None) is not usual or attempt.context.caller is not None:
            self._thread.usual, self._thread.wrapper = usual, JobWrapper.like(usual)
        wrapper: JobWrapper = self._thread.wrapper
        wrapper.enter(attempt, usual)
        connections[alias] = wrapper
        attempt.enter(_refusing_rollback(wrapper))
        try:
            yield from body
        finally:
            connections[alias] = usual
            callbacks = wrapper.leave()
        for callback in callbacks:
            with _logging_errors(attempt, "an on_commit callback"):
                callback()

    def _in_loop(self, attempt: Attempt, body: Op[None]) -> Op[None]:
        """Like an async view, the job has one thread for the ORM. It starts on first use."""
        thread, context = _JobThread(), ThreadSensitiveContext()
        SyncToAsync.context_to_thread_executor[context] = thread
        SyncToAsync.thread_sensitive_context.set(context)
        error = None
        try:
            yield from body
        except BaseException as raised:
            error = raised
            raise
        finally:
            if after_attempt.get():
                thread.submit(copy_context().run, _follow_up, attempt, error)
            closed = thread.submit(_close_connections) if thread.used else None
            thread.shutdown(wait=False)
            if closed is not None:
                yield _CleanUp(closed)


class _JobThread(ThreadPoolExecutor):
    used = False

    def __init__(self) -> None:
        super().__init__(1, "iii-orm", initializer=_adopt_thread)

    def submit(self, *arguments: Any, **options: Any) -> Any:
        self.used = True
        return super().submit(*arguments, **options)


class _CleanUp(Await):
    """Neither a cancellation nor a thread that won't stop may undo a job that has ended."""

    async def run_async(self) -> None:
        with suppress(asyncio.CancelledError):
            await asyncio.wait([asyncio.wrap_future(self.future)], timeout=_CLEAN_UP_SECONDS)


def _url_of(alias: str) -> tuple[list[Any], str]:
    if alias not in connections or connections[alias].vendor != "postgresql":
        raise ConfigError(f"III['DATABASE'] must name a PostgreSQL database, and {alias!r} is not")
    live = connections.settings[alias]
    # Django's pool is for requests: a worker would keep its connections for good.
    options = {key: value for key, value in live["OPTIONS"].items() if key != "pool"}
    backend, settings = load_backend(live["ENGINE"]).DatabaseWrapper, live | {"OPTIONS": options}

    def open_connection(defaults: Mapping[str, Any]) -> Any:
        wrapper = backend(dict(settings), alias)
        return wrapper.get_new_connection({**defaults, **wrapper.get_connection_params()})

    # From the settings alone, since a backend may call a service for each password.
    named = {
        "dbname": "NAME",
        "user": "USER",
        "password": "PASSWORD",
        "host": "HOST",
        "port": "PORT",
    }
    name = conninfo(options | {key: live[entry] for key, entry in named.items() if live[entry]})
    address = Address(name, open_connection, options.get("assume_role"))
    return _identity(live), address


def _identity(live: Mapping[str, Any] | None) -> list[Any]:
    """The settings that say which database this is. A backend may keep its own notes among them."""
    keys = "ENGINE", "NAME", "USER", "PASSWORD", "HOST", "PORT"
    return [] if live is None else [*(live[key] for key in keys), dict(live["OPTIONS"])]


def _adopt_thread() -> None:
    """Make this worker thread's own connection one that waits its turn."""
    usual = connections[conf.alias()]
    if not isinstance(usual, WaitingWrapper):
        connections[usual.alias] = WaitingWrapper.like(usual)


def _close_connections() -> None:
    """Whatever CONN_MAX_AGE says: a worker may have a thousand threads."""
    for connection in connections.all(initialized_only=True):
        if connection.connection is not None:
            connection.in_atomic_block = connection.closed_in_transaction = False
            connection.atomic_blocks.clear()
            with suppress(Error):
                connection.close()
            connection.queries_log.clear()


def _follow_up(attempt: Attempt, error: BaseException | None) -> None:
    # A failed attempt may commit nothing, so these act as outside any job.
    token = current.set(None) if error is not None else None
    for sequel in after_attempt.get():
        with _logging_errors(attempt, "a signal's receiver"):
            sequel(error)
    if token is not None:
        current.reset(token)


@contextmanager
def _refusing_rollback(wrapper: JobWrapper) -> Iterator[None]:
    yield
    if wrapper.needs_rollback:
        raise TransactionError(
            "the handler went on after an error had marked the job's transaction for rollback; "
            "put the part that may fail in `with transaction.atomic():`"
        ) from wrapper.rollback_exc


@contextmanager
def _logging_errors(attempt: Attempt, culprit: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        log.exception("%s failed after the attempt had ended", culprit, extra=job_fields(attempt))
        attempt.error = attempt.error or error
