"""Flask and Flask-SQLAlchemy, over both drivers."""

import asyncio
import random
import threading
from contextlib import suppress
from types import SimpleNamespace

import pytest
from flask import Flask, current_app, g
from flask_sqlalchemy import SQLAlchemy
from framework_support import FLASK, round_trips, run, through, use_own_database
from sqlalchemy import event, exc, func, insert, select, text

from iii_pgqueue import ConfigError, current_job, register_worker
from iii_pgqueue.contrib.flask import init_app
from iii_pgqueue.contrib.sqlalchemy import async_session, session
from iii_pgqueue.testing import drain, enqueued
from support import III_PG, eventually

both_drivers = pytest.mark.parametrize("driver", ["psycopg", "psycopg2"])


@pytest.fixture
def driver():
    return "psycopg"


@pytest.fixture
def site(driver, relay, db, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    db.declare(default={"max_retries": 1})
    app, iii, orm = Flask("site"), register_worker(), SQLAlchemy()
    app.config["SQLALCHEMY_DATABASE_URI"] = through(driver, relay.url)
    app.config["SQLALCHEMY_ENGINE_OPTIONS"] = {
        "pool_size": 2,
        "max_overflow": 0,
        "pool_timeout": 0.05,
    }

    class Item(orm.Model):
        name = orm.Column(orm.Text, primary_key=True)

    orm.init_app(app)
    init_app(iii, app, orm)
    with app.app_context():
        orm.create_all()
        engine = orm.engine

    def finish(handler, **options):
        receipt = iii.function("handler", **options)(handler).enqueue(None)
        iii.run(burst=True)
        return iii.job(receipt)

    yield SimpleNamespace(
        app=app,
        iii=iii,
        session=orm.session,
        engine=engine,
        Item=Item,
        finish=finish,
        enqueue=lambda payload: iii.enqueue("unserved", payload, queue="default"),
        payloads=lambda: db.column("select payload from iii._jobs order by seq"),
        names=lambda: db.column("select name from item order by name"),
    )
    iii.shutdown(grace=0)
    engine.dispose()


def test_a_handler_that_adds_a_row_costs_no_round_trip_but_the_insert(site, db, cluster):
    @site.iii.function("add")
    def add(name):
        site.session.add(site.Item(name=name))
        site.session.commit()

    def finish(name):
        site.iii.wait(add.enqueue(name), 30)

    site.engine.dispose()
    sent = round_trips(cluster, db, site.iii.start, finish)
    assert len(sent) == 3, sent


@both_drivers
def test_an_enqueue_joins_the_session_only_once_that_has_writes(site, db):
    s, Item = site.session, site.Item
    db.rows(
        "create function add() returns void as $$ insert into item values ('f') $$ language sql"
    )

    def undone_block():
        with suppress(ValueError), s.begin_nested():
            s.execute(insert(Item).values(name="a"))
            raise ValueError

    def kept_block():
        with s.begin_nested():
            s.add(Item(name="a"))

    joining = {
        "pending": lambda: s.add(Item(name="a")),
        "flushed": lambda: (s.add(Item(name="a")), s.flush()),
        "changed": lambda: setattr(s.get(Item, "committed"), "name", "b"),
        "deleted": lambda: s.delete(s.get(Item, "committed")),
        "core": lambda: s.connection().execute(insert(Item).values(name="a")),
        "text": lambda: s.execute(text("with x as (delete from item) select 1")),
        "function": lambda: s.execute(select(func.add())),
        "kept block": kept_block,
        "begun": lambda: s.begin().__enter__(),
    }
    alone = {
        "committed": lambda: (s.add(Item(name="committed")), s.commit()),
        "unused": lambda: None,
        "read": lambda: s.scalars(select(Item)).all(),
        "read by text": lambda: s.execute(text("select 1")),
        "counted": lambda: Item.query.count(),
        "undone block": undone_block,
    }
    for name, prepare in (alone | joining).items():
        with site.app.test_request_context():
            prepare()
            site.enqueue(name)
    assert site.payloads() == list(alone)

    with site.app.test_request_context():
        s.add(Item(name="a"))
        site.enqueue("with the commit")
        assert site.payloads() == list(alone)
        s.commit()
    assert (site.payloads()[-1], site.names()) == ("with the commit", ["a", "committed"])


def test_an_enqueue_is_one_round_trip(site, relay):
    site.enqueue("connects")
    with site.app.test_request_context():
        site.session.get(site.Item, "a")
        with relay.expecting(1):
            site.enqueue("alone")
        site.session.execute(insert(site.Item).values(name="a"))
        with relay.expecting(1):
            site.enqueue("joined")


@both_drivers
def test_the_session_commits_with_the_job(site, db):
    def handler(_):
        site.session.add(site.Item(name="a"))
        site.session.commit()
        site.session.add(site.Item(name="undone"))
        site.session.flush()
        site.session.rollback()
        with site.app.app_context():
            site.session.add(site.Item(name="b"))
            site.session.commit()
        with session() as shared:
            shared.add(site.Item(name="c"))
        site.session.add(site.Item(name="never flushed"))
        assert site.names() == []
        cursor = current_job().connection.cursor()
        cursor.execute("select count(*) from item")
        return cursor.fetchone()[0]

    assert site.finish(handler).result == 3
    assert site.names() == ["a", "b", "c", "never flushed"]
    assert site.engine.pool.checkedout() == 0


@both_drivers
@pytest.mark.parametrize(
    ("ending", "cause"),
    [
        (lambda s: 1 / 0, "ZeroDivisionError"),
        (lambda s: s.connection().commit(), "may not commit"),
        (lambda s: s.connection().rollback(), "ended the job's transaction"),
    ],
)
def test_commit_and_then_failure_keeps_nothing(site, ending, cause):
    def handler(_):
        site.session.add(site.Item(name="a"))
        site.session.commit()
        site.enqueue("child")
        ending(site.session)

    job = site.finish(handler)
    assert job.status == "dead" and cause in job.last_error
    assert site.names() == site.payloads() == []
    assert site.engine.pool.checkedout() == 0


def test_a_swallowed_flush_error_fails_the_attempt(site):
    def handler(_):
        site.session.execute(insert(site.Item).values(name="a"))
        site.session.add(site.Item(name="a"))
        with suppress(exc.IntegrityError):
            site.session.flush()

    assert (site.finish(handler).status, site.names()) == ("dead", [])


@both_drivers
def test_a_session_takes_an_enqueue_with_it_only_if_it_had_writes(site):
    def handler(_):
        site.session.add(site.Item(name="a"))
        site.enqueue("after a write that is not yet flushed")
        site.session.rollback()
        site.session.get(site.Item, "a")
        site.enqueue("after a read")
        site.session.remove()
        site.session.add(site.Item(name="a"))
        site.session.flush()
        site.enqueue("after a write")
        site.session.rollback()

    assert site.finish(handler).status == "completed"
    assert (site.payloads(), site.names()) == (["after a read"], [])


def test_hooks_and_mapper_events_are_inside_the_transaction(site):
    event.listen(site.Item, "after_insert", lambda _, __, item: site.enqueue(item.name))

    @site.iii.around_job
    def audit(job):
        yield
        site.session.add(site.Item(name="audit"))

    assert site.finish(lambda _: None).status == "completed"
    assert site.names() == site.payloads() == ["audit"]


def test_each_job_has_its_own_app_context_and_needs_no_transaction(site):
    @site.iii.function("peek")
    def peek(n):
        seen, g.n = g.get("n"), n
        site.iii.state.set("s", n, n)
        return [current_app.name, seen, current_job()._attempt.transaction]

    receipts = peek.enqueue_many(range(3))
    site.iii.run(burst=True, max_running=1)
    assert list(map(site.iii.wait, receipts)) == [["site", None, None]] * 3


@pytest.mark.parametrize("atomic", [True, False])
def test_handlers_wait_for_the_pool_and_spend_no_attempt(site, db, atomic):
    go = threading.Event()

    @site.iii.function("hold", atomic=atomic)
    def hold(n):
        site.session.execute(insert(site.Item).values(name=str(n)))
        go.wait()
        site.session.commit()

    refusals = []
    connect = site.engine.pool._do_get

    def counting():
        try:
            return connect()
        except exc.TimeoutError:
            refusals.append(None)
            raise

    site.engine.pool._do_get = counting
    hold.enqueue_many(range(8))
    site.iii.start()
    eventually(lambda: len(refusals) >= 12)
    go.set()
    db.until_drained()
    assert db.column("select outcome from iii.attempts") == ["completed"] * 8
    assert len(site.names()) == 8


@both_drivers
def test_one_queue_does_not_take_the_whole_pool(site, db):
    db.declare(other={})
    held, go = threading.Semaphore(0), threading.Event()

    @site.iii.function("add")
    def add(name):
        site.session.execute(insert(site.Item).values(name=name))
        held.release()
        if name != "other":
            go.wait()

    add.enqueue_many(list("abcd"), queue="default")
    site.iii.start()
    assert held.acquire(timeout=30)
    site.iii.wait(add.enqueue("other", queue="other"), 30)
    go.set()
    db.until_drained()
    assert len(site.names()) == 5


def test_a_killed_connection_is_replaced(site, db):
    with site.app.app_context():
        idle = site.session.scalar(select(func.pg_backend_pid()))
    assert db.value("select pg_terminate_backend(%s, 10000)", idle)
    runs = []

    def handler(_):
        site.session.execute(insert(site.Item).values(name="a"))
        runs.append(None)
        if len(runs) == 1:
            site.session.execute(text("select pg_terminate_backend(pg_backend_pid())"))

    job = site.finish(handler)
    assert (db.outcomes(job.id), site.names(), len(runs)) == (["completed"], ["a"], 2)


def test_async_handlers_outnumber_the_pool(site):
    barrier = asyncio.Barrier(5)

    @site.iii.function("meet")
    async def meet(name):
        site.session.add(site.Item(name=name))
        site.session.commit()
        await barrier.wait()
        await site.iii.state.set_async("s", name, 1)
        assert name != "e"

    meet.enqueue_many(list("abcde"))
    site.iii.run(burst=True)
    assert (site.names(), len(site.iii.state.list("s"))) == (list("abcd"), 4)


def test_a_handler_that_is_not_atomic_commits_for_itself(site):
    def handler(_):
        site.session.add(site.Item(name="a"))
        site.enqueue("with the row")
        site.session.commit()
        site.enqueue("with the job")
        raise ValueError

    assert site.finish(handler, atomic=False).status == "dead"
    assert (site.names(), site.payloads()) == (["a"], ["with the row"])


@both_drivers
def test_drain_with_and_without_uncommitted_writes(site):
    @site.iii.function("copy")
    def copy(name):
        site.session.add(site.Item(name=f"{name} of {site.Item.query.count()}"))

    copy.enqueue("a")
    drain(site.iii)
    assert site.names() == ["a of 0"]
    with site.app.app_context():
        site.session.add(site.Item(name="mine"))
        copy.enqueue("b")
        assert [job.payload for job in enqueued(site.iii)] == ["b"]
        drain(site.iii)
        assert site.session.get(site.Item, "b of 2")
    assert site.names() == ["a of 0"]


def test_a_factory_may_make_many_apps(iii):
    first, second = Flask("first"), Flask("second")
    init_app(iii, first)
    init_app(iii, second)
    name = iii.function("name")(lambda _: current_app.name)
    with first.app_context():
        name.enqueue(None)
        assert drain(iii)[0].result == "first"
    name.enqueue(None)
    assert drain(iii)[0].result == "second"


def test_mistakes_in_the_set_up_are_named(iii):
    app = Flask("app")
    with pytest.raises(ConfigError, match="the client, then the Flask app"):
        init_app(app, iii)
    with pytest.raises(ConfigError, match=r"call db\.init_app"):
        init_app(iii, app, SQLAlchemy())
    app.config["SQLALCHEMY_DATABASE_URI"] = "sqlite://"
    with pytest.raises(ConfigError, match="must be PostgreSQL"):
        init_app(iii, app, SQLAlchemy(app))


def test_commands_find_a_factory_and_share_no_connection_with_it(project, db):
    use_own_database(project, through("psycopg", db.url))
    project.write(
        """
        from flask import Flask, current_app
        from flask_sqlalchemy import SQLAlchemy
        from iii_pgqueue.contrib.flask import init_app

        db = SQLAlchemy()

        def backend():
            return db.session.scalar(db.select(db.func.pg_backend_pid()))

        @iii.function("who")
        def who(_):
            return [current_app.name, backend() == current_app.backend]

        def create_app(name="usual"):
            app = Flask(name)
            app.config["SQLALCHEMY_DATABASE_URI"] = os.environ["DATABASE_URL"]
            db.init_app(app)
            init_app(iii, app, db)
            with app.app_context():
                app.backend = backend()
            return app
        """,
        module="app",
    )
    for command, expected in [
        ([*FLASK, "iii", "worker"], ["usual", False]),
        ([*III_PG, "worker", "app"], ["usual", True]),
        ([*III_PG, "worker", "app:create_app(name='other')"], ["other", True]),
    ]:
        receipt = db.value("select iii.enqueue('default', 'who', null)")
        run(project, *command, "--burst")
        assert db.value("select result from iii.job_status where id = %s", receipt) == expected
    assert "run flask iii migrate" in run(project, *FLASK, "iii", "enqueue", "no", "who", status=1)
    assert "literal" in run(project, *III_PG, "worker", "app:create_app(os.name)", status=1)


def test_an_enqueue_after_a_failed_flush_is_refused(site, db):
    db.rows("insert into item values ('a')")
    with site.app.test_request_context():
        site.session.add(site.Item(name="a"))
        with pytest.raises(exc.IntegrityError):
            site.session.flush()
        with pytest.raises(exc.PendingRollbackError):
            site.enqueue("of the row that failed")
    assert site.payloads() == []


def nested(site, action):
    with site.app.app_context():
        return action()


@both_drivers
def test_a_nested_app_context_has_its_own_transaction(site):
    s, Item = site.session, site.Item

    def add(name):
        return lambda: (s.add(Item(name=name)), s.commit())

    def handler(_):
        outer = s()
        # The outer session writes while an inner one, which only reads, is open.
        for read in (Item.query.count, lambda: s.execute(text("select 1"))):
            outer.add(Item(name=f"flushed {Item.query.count()}"))
            nested(site, lambda read=read: (read(), outer.flush()))
            s.commit()
        # The outer one, which has only read, is closed after an inner one has committed.
        s.execute(text("select 1"))
        nested(site, add("inner"))
        nested(site, lambda: site.enqueue("inner"))
        s.close()
        # The outer one begins after the inner one, and outlives it.
        nested(site, lambda: (s.get(Item, "x"), outer.get(Item, "x")))
        s.add(Item(name="outer"))
        s.flush()
        nested(site, lambda: (s.add(Item(name="never committed")), s.flush()))

    assert site.finish(handler).status == "completed"
    assert site.names() == ["flushed 0", "flushed 1", "inner", "outer"]
    assert site.payloads() == ["inner"]


@pytest.mark.parametrize("work", ["row", "enqueue"])
def test_a_rollback_that_takes_another_sessions_commit_along_fails_the_attempt(site, work):
    s = site.session
    inner = {
        "row": lambda: (s.add(site.Item(name="inner")), s.commit()),
        "enqueue": lambda: site.enqueue("inner"),
    }

    def handler(_):
        s.execute(text("insert into item values ('outer')"))
        nested(site, inner[work])
        s.rollback()

    job = site.finish(handler)
    assert job.status == "dead" and "another session" in job.last_error


@pytest.mark.parametrize("seed", range(3))
def test_sessions_in_any_order_keep_what_they_commit_or_fail_loudly(site, db, seed):
    rng, expected = random.Random(seed), {}

    @site.iii.function("mix")
    def mix(run):
        sessions = [site.session.session_factory() for _ in range(3)]
        held, kept = [set() for _ in sessions], expected.setdefault(run, set())
        for step in range(12):
            at, name = rng.randrange(3), f"{run} {step}"
            s, action = sessions[at], rng.choice("rrtwxbbccu")
            if action in "rt":
                s.execute(select(site.Item) if action == "r" else text("select 1"))
            elif action in "wx":
                by_text = text("insert into item values (:name)")
                s.execute(insert(site.Item) if action == "w" else by_text, {"name": name})
                held[at].add(name)
            elif action == "b":
                with suppress(ValueError), s.begin_nested():
                    s.execute(insert(site.Item).values(name=name))
                    if rng.random() < 0.5:
                        raise ValueError
                    held[at].add(name)
            else:
                (s.commit if action == "c" else s.rollback)()
                kept |= held[at] if action == "c" else set()
                held[at] = set()
        kept.update(*held)

    mix.enqueue_many(range(12))
    jobs = drain(site.iii, raise_errors=False)
    completed = [job.payload for job in jobs if job.status == "completed"]
    assert all("another session" in job.last_error for job in jobs if job.status != "completed")
    assert len(completed) >= 6
    assert set(site.names()) == set().union(*(expected[run] for run in completed))


def test_closing_a_session_that_read_keeps_what_the_jobs_connection_wrote(site):
    def handler(_):
        site.Item.query.count()
        current_job().connection.execute("insert into item values ('kept')")
        site.session.close()
        site.Item.query.count()
        current_job().connection.execute("insert into item values ('kept too')")
        site.session.execute(insert(site.Item).values(name="undone"))
        site.session.rollback()

    assert (site.finish(handler).status, site.names()) == ("completed", ["kept", "kept too"])


@pytest.mark.parametrize("in_job", [False, True])
@pytest.mark.parametrize("listener", ["after_commit", "after_rollback", "after_transaction_end"])
def test_an_enqueue_from_a_listener_outlives_the_transaction_that_ended(site, listener, in_job):
    heard = []

    def once(_, ended=None):
        if not heard and (ended is None or ended.parent is None):
            heard.append(None)
            site.enqueue(listener)

    def work(_):
        with suppress(ValueError), site.session.begin():
            event.listen(site.session, listener, once)
            site.session.add(site.Item(name="a"))
            site.session.flush()
            if listener == "after_rollback":
                raise ValueError

    if in_job:
        assert site.finish(work).status == "completed"
    else:
        nested(site, lambda: work(None))
    assert site.payloads() == [listener]


def test_an_enqueue_after_a_block_or_the_jobs_own_commit(site):
    event.listen(site.session, "after_commit", lambda _: site.enqueue("heard"))
    with site.app.app_context(), site.session.begin_nested():
        site.session.add(site.Item(name="never committed"))
    assert site.payloads() == []
    site.finish(lambda _: site.session.add(site.Item(name="a")))
    assert (site.payloads(), site.names()) == (["heard"], ["a"])


def test_what_a_connect_listener_sets_outlasts_a_job(site, db):
    db.declare(default={"concurrency": 1})

    @event.listens_for(site.engine, "connect")
    def set_up(connection, _):
        connection.execute("set search_path = shop, public")
        connection.commit()

    @site.iii.function("path")
    async def path(_):
        s = await async_session()
        found = await s.scalar(text("show search_path"))
        await s.execute(text("set search_path = other"))
        return found

    receipts = path.enqueue_many(range(3))
    site.iii.run(burst=True)
    assert list(map(site.iii.wait, receipts)) == ["shop, public"] * 3


def test_a_views_lock_lasts_until_its_session_ends(site, db):
    site.iii.state.set("s", "k", 1)
    free = "iii.state where key in (select key from iii.state for update skip locked)"
    with site.app.test_request_context():
        assert site.iii.state.get("s", "k", lock=True) == 1
        assert db.count(free) == 0
    assert db.count(free) == 1
