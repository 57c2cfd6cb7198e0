"""Steps and waits with each kind of SQLAlchemy session, in a worker and under `drain`."""

import inspect
from contextlib import suppress
from datetime import timedelta
from types import SimpleNamespace

import pytest
from flask import Flask
from flask_sqlalchemy import SQLAlchemy
from framework_support import through
from sqlalchemy import NullPool, create_engine, event, text
from sqlalchemy.exc import IntegrityError
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column

from iii_pgqueue import current_job, register_worker
from iii_pgqueue.contrib.flask import init_app
from iii_pgqueue.contrib.sqlalchemy import async_session, session
from iii_pgqueue.testing import drain


class Base(DeclarativeBase):
    pass


class Item(Base):
    __tablename__ = "item"
    name: Mapped[str] = mapped_column(primary_key=True)


def without_a_loop(coroutine):
    """Lets one `async def` serve as a plain handler too, where nothing that it awaits waits."""
    try:
        coroutine.send(None)
    except StopIteration as end:
        return end.value
    raise AssertionError("it waited")


class Calls:
    """A session's or a job's methods, all awaitable."""

    def __init__(self, target, suffix=""):
        self.target, self._suffix = target, suffix

    def __getattr__(self, name):
        async def call(*arguments):
            if name == "once" and not self._suffix:
                step, function = arguments
                arguments = step, lambda: without_a_loop(function())
            value = getattr(self.target, name + self._suffix)(*arguments)
            return await value if inspect.isawaitable(value) else value

        return call


@pytest.fixture(
    params=[
        f"{orm} {how}"
        for orm in ("plain", "async", "flask-psycopg", "flask-psycopg2")
        for how in ("worker", "drain")
    ]
)
def site(request, db, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    orm, how = request.param.split()
    db.rows("create table item (name text primary key)")
    db.declare(default={"max_retries": 2, "backoff_ms": 0})
    iii = register_worker(None if "flask" in orm else db.url)
    app, flask_db = Flask("site"), SQLAlchemy(engine_options={"pool_size": 1})
    if "flask" in orm:
        app.config["SQLALCHEMY_DATABASE_URI"] = through(orm.removeprefix("flask-"), db.url)
        flask_db.init_app(app)
        init_app(iii, app, flask_db)

    async def begin(handler):
        if orm == "async":
            return await handler(Calls(await async_session()), Calls(current_job(), "_async"))
        return await handler(Calls(session()), Calls(current_job()))

    def finish(*handlers):
        async def awaited(n):
            return await begin(handlers[n])

        function = awaited if orm == "async" else lambda n: without_a_loop(awaited(n))
        receipts = iii.function("handler")(function).enqueue_many(range(len(handlers)))
        if how == "worker":
            iii.run(burst=True)
        else:
            driver = "psycopg2" if "2" in orm else "psycopg"
            engine = create_engine(through(driver, db.url), poolclass=NullPool)
            with engine.begin() as connection:
                connection.exec_driver_sql("select 1")
                drain(iii, connection=connection, raise_errors=False, advance=timedelta(seconds=1))
        return [iii.job(receipt) for receipt in receipts]

    yield SimpleNamespace(
        iii=iii, finish=finish, names=lambda: db.column("select name from item order by name")
    )
    iii.shutdown(grace=0)
    if "flask" in orm:
        with app.app_context():
            flask_db.engine.dispose()


def adding(s, name, error=None):
    async def step():
        await s.add(Item(name=name))
        if error:
            raise error
        return name

    return step


def test_a_steps_rows_commit_once_or_not_at_all(site, db):
    heard = []

    async def fails_later(s, job):
        own = getattr(s.target, "sync_session", s.target)
        event.listen(own, "after_commit", lambda _: heard.append(current_job().attempt))
        await s.execute(text("select * from item"))
        await job.once("first", adding(s, "first"))
        await s.rollback()
        await s.add(Item(name=f"attempt {current_job().attempt}"))
        assert current_job().attempt == 2

    async def goes_on(s, job):
        async def duplicate():
            await s.add(Item(name="undone too"))
            await s.commit()
            await s.add(Item(name="undone too"))

        with suppress(ValueError):
            await job.once("raises", adding(s, "undone", ValueError()))
        with suppress(IntegrityError):
            await job.once("duplicate", duplicate)
        return await job.once("last", adding(s, "last"))

    jobs = site.finish(fails_later, goes_on)
    assert [(job.status, job.last_error) for job in jobs][1] == ("completed", None)
    assert (site.names(), heard) == (["attempt 2", "first", "last"], [1, 2])


def test_settings_and_the_role_outlast_a_step(site, db):
    role = f"role_{db.value('select current_database()')}"
    db.rows(f"create role {role}; grant all on item to {role}")

    async def handler(s, job):
        await s.execute(text("select set_config('app.tenant', :tenant, true)"), {"tenant": "acme"})
        await s.execute(text(f"set local role {role}"))
        await job.once("first", adding(s, "first"))
        with suppress(ValueError):
            await job.once("raises", adding(s, "undone", ValueError()))
        return await s.scalar(text("select current_setting('app.tenant') || ' ' || current_user"))

    (job,) = site.finish(handler)
    assert (job.last_error, job.result, site.names()) == (None, f"acme {role}", ["first"])


def test_a_wait_with_a_session_in_use(site):
    async def fine(s, job):
        await job.once("first", adding(s, "first"))
        await s.get(Item, "first")
        await job.sleep("pause", 0)
        await s.add(Item(name="last"))

    async def writes_in_finally(s, job):
        await s.get(Item, "first")
        try:
            await job.sleep("pause", timedelta(days=1))
        finally:
            await s.execute(text("insert into item values ('finally')"))

    async def adds_in_finally(s, job):
        try:
            await job.sleep("pause", timedelta(days=1))
        finally:
            await s.add(Item(name="added in finally"))

    async def unflushed(s, job):
        await s.add(Item(name="unflushed"))
        await job.sleep("pause", 0)

    async def in_a_block(s, job):
        await s.begin_nested()
        await job.sleep("pause", 0)

    async def step_in_a_block(s, job):
        await s.begin_nested()
        await job.once("first", adding(s, "in a block"))

    done, *dead, waiting, _ = site.finish(
        fine, unflushed, in_a_block, step_in_a_block, writes_in_finally, adds_in_finally
    )
    assert waiting.status == "suspended"
    assert (done.last_error, done.status, site.names()) == (None, "completed", ["first", "last"])
    assert [(job.status, job.attempt) for job in dead] == [("dead", 1)] * 3
    for job, cause in zip(dead, ["pending", "begin_nested()", "begin_nested()"], strict=True):
        assert cause in job.last_error
