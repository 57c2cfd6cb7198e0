"""One suite for `connection=`, run over every kind of connection that it takes."""

import asyncio
import inspect
from contextlib import ExitStack

import psycopg
import psycopg2
import psycopg2.extras
import pytest
from django.conf import UserSettingsHolder, global_settings, settings
from django.db.utils import ConnectionHandler
from framework_support import through
from psycopg.conninfo import conninfo_to_dict
from psycopg.rows import dict_row
from sqlalchemy import NullPool, create_engine
from sqlalchemy.ext.asyncio import async_scoped_session, async_sessionmaker, create_async_engine
from sqlalchemy.orm import scoped_session, sessionmaker
from werkzeug.local import LocalProxy
from wrapt import ObjectProxy  # what OpenTelemetry's instrumentation wraps a connection in

from iii_pgqueue import InvalidInput, SchemaError, UnknownQueue
from iii_pgqueue.testing import drain, enqueued

pytestmark = pytest.mark.filterwarnings("ignore:Accessing the database during app initialization")


def engine(driver, url):
    return create_engine(through(driver, url), poolclass=NullPool)


def async_engine(driver, url):
    return create_async_engine(through(driver, url), poolclass=NullPool)


def django(url):
    options = conninfo_to_dict(url)
    database = {"ENGINE": "django.db.backends.postgresql", "NAME": options.pop("dbname")}
    connection = ConnectionHandler({"default": database | {"OPTIONS": options}})["default"]
    connection.inc_thread_sharing()
    connection.set_autocommit(False)
    return connection


def proxy(connection):
    return LocalProxy(lambda: connection)


PLAIN = {
    "psycopg": psycopg.connect,
    "psycopg-dicts": lambda url: psycopg.connect(
        url, row_factory=dict_row, cursor_factory=psycopg.ClientCursor, options="-c search_path="
    ),
    "psycopg2": psycopg2.connect,
    "psycopg2-dicts": lambda url: psycopg2.connect(
        url, cursor_factory=psycopg2.extras.RealDictCursor
    ),
    "sqlalchemy-psycopg": lambda url: engine("psycopg", url).connect(),
    "sqlalchemy-psycopg2": lambda url: engine("psycopg2", url).connect(),
    "session": lambda url: sessionmaker(engine("psycopg", url))(),
    "scoped_session": lambda url: scoped_session(sessionmaker(engine("psycopg2", url))),
    "django": django,
    "werkzeug-proxy": lambda url: proxy(psycopg.connect(url)),
    "werkzeug-proxy-session": lambda url: proxy(sessionmaker(engine("psycopg", url))()),
    "traced-psycopg": lambda url: ObjectProxy(psycopg.connect(url)),
    "traced-psycopg2": lambda url: ObjectProxy(psycopg2.connect(url)),
}
ASYNC = {
    "async-psycopg": psycopg.AsyncConnection.connect,
    "async-sqlalchemy": lambda url: async_engine("psycopg", url).connect(),
    "async-session": lambda url: async_sessionmaker(async_engine("asyncpg", url))(),
    "async-proxy": lambda url: proxy(async_sessionmaker(async_engine("psycopg", url))()),
    "async_scoped_session": lambda url: async_scoped_session(
        async_sessionmaker(async_engine("asyncpg", url)), lambda: 0
    ),
}


class Caller:
    """An application's connection, and the form of each call that suits it."""

    def __init__(self, kind, url, runner):
        self._runner, self._suffix = runner, "_async" if kind in ASYNC else ""
        self.connection = self._result((PLAIN | ASYNC)[kind](url))

    def call(self, owner, name, *arguments, **options):
        method = getattr(owner, name + self._suffix)
        return self._result(method(*arguments, connection=self.connection, **options))

    def do(self, verb):
        self._result(getattr(self.connection, verb)())

    def _result(self, value):
        async def wait():
            return await value

        awaitable = type(value) is not LocalProxy and inspect.isawaitable(value)
        return self._runner.run(wait()) if awaitable else value


@pytest.fixture
def connect(relay):
    with ExitStack() as stack:
        # Not `settings.configure()`, which would last for the rest of this process.
        stack.callback(setattr, settings, "_wrapped", settings._wrapped)
        settings._wrapped = UserSettingsHolder(global_settings)
        runner = stack.enter_context(asyncio.Runner())

        def connect(kind):
            caller = Caller(kind, relay.url, runner)
            stack.callback(caller.do, "close")
            return caller

        yield connect


@pytest.mark.parametrize("kind", PLAIN | ASYNC)
def test_conformance(kind, connect, iii, db, relay):
    caller = connect(kind)
    db.declare(fifo={"type": "fifo", "message_group_field": "account"})

    def enqueue(payload, queue="default", **options):
        return caller.call(iii, "enqueue", "f", payload, queue=queue, **options)

    # A job exists if, and only if, the caller commits.
    enqueue("rolled back")
    caller.call(iii.state, "set", "s", "k", 1)
    caller.do("rollback")
    awkward = {"%s $1 :a {0}": "'\\ \n \N{SLICE OF PIZZA}", "n": 2**70}
    kept = enqueue(awkward)
    assert caller.call(iii, "job", kept).payload == awkward
    assert iii.job(kept) is None
    caller.do("commit")
    assert [job.payload for job in enqueued(iii)] == [awkward]
    assert iii.state.get("s", "k") is None

    # A refusal leaves the transaction usable.
    first = enqueue(1, dedupe_key="key")
    with pytest.raises(UnknownQueue):
        enqueue(1, "missing")
    with pytest.raises(InvalidInput, match="NaN"):
        enqueue(float("nan"))
    with pytest.raises(InvalidInput, match=r"payloads\[1\].*account"):
        caller.call(iii, "enqueue_many", "f", [{"account": 1}, {}], queue="fifo")
    assert enqueue(2, dedupe_key="key") == first
    many = caller.call(iii, "enqueue_many", "f", [3, 4], queue="default")

    # Often enough that psycopg would prepare it, which is unsafe behind a pooler.
    with relay.expecting(8):
        singles = [enqueue(n) for n in range(8)]
    assert caller.call(iii, "cancel", kept)
    caller.do("commit")
    assert [job.id for job in enqueued(iii)] == [first, *many, *singles]

    db.rows("drop schema iii cascade")
    with pytest.raises(SchemaError, match="iii-pg migrate"):
        enqueue(1)


@pytest.mark.parametrize("kind", PLAIN)
def test_drain_stays_inside_the_callers_transaction(kind, connect, iii, db):
    caller = connect(kind)

    @iii.function("count")
    def count(payload):
        iii.state.update("s", "k", [{"type": "increment", "path": "n", "by": 1}])
        if payload == "fail":
            raise ValueError

    count.enqueue_many(["ok", "fail", "ok"], connection=caller.connection)
    jobs = drain(iii, connection=caller.connection, raise_errors=False)

    assert [job.status for job in jobs] == ["completed", "dead", "completed"]
    assert iii.state.get("s", "k", connection=caller.connection) == {"n": 2}
    assert db.count("iii.job_status") == db.count("iii.state") == 0
    caller.do("commit")
    assert db.count("iii.job_status") == 3


def test_the_wrong_kind_of_connection_is_named(connect, iii, database_url):
    with pytest.raises(InvalidInput, match="_async"):
        iii.enqueue("f", 1, queue="default", connection=connect("async-psycopg").connection)
    with pytest.raises(InvalidInput, match=r"not sqlalchemy\..*Engine"):
        iii.enqueue("f", 1, queue="default", connection=engine("psycopg", database_url))
    with pytest.raises(InvalidInput, match="not an async one"):
        drain(iii, connection=connect("async-session").connection)
