"""`contrib.sqlalchemy.session()` and `contrib.alembic`."""

import asyncio
from contextlib import closing, suppress

import psycopg2
import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from framework_support import round_trips, through
from sqlalchemy import (
    JSON,
    MetaData,
    NullPool,
    create_engine,
    create_mock_engine,
    func,
    insert,
    select,
    text,
)
from sqlalchemy.exc import IntegrityError
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column

from iii_pgqueue import IIIError, InvalidInput, current_job, register_worker
from iii_pgqueue.contrib.alembic import include_name, upgrade
from iii_pgqueue.contrib.sqlalchemy import async_session, session
from iii_pgqueue.testing import drain, drain_async
from support import Database, eventually


class Base(DeclarativeBase):
    pass


class Item(Base):
    __tablename__ = "item"
    name: Mapped[str] = mapped_column(primary_key=True)
    details = mapped_column(JSON)


def engine(url, driver="psycopg"):
    return create_engine(through(driver, url), poolclass=NullPool)


@pytest.fixture
def add(iii, db):
    Base.metadata.create_all(engine(db.url))
    db.declare(default={"max_retries": 1})

    @iii.function("add")
    def add(name):
        with session() as s:
            s.add(Item(name=f"{name} 1", details={"a": [1]}))
        session().add(Item(name=f"{name} 2"))
        session().commit()
        session().add(Item(name=f"{name} undone"))
        session().flush()
        session().rollback()
        details = session().scalar(select(Item.details).filter_by(name=f"{name} 1"))
        session().add(Item(name=f"{name} 3"))
        assert name != "fails"
        return details

    return add


def test_the_session_is_the_jobs_transaction(iii, db, add):
    kept, _ = add.enqueue_many(["a", "fails"])
    iii.run(burst=True)
    assert iii.wait(kept) == {"a": [1]}
    assert db.column("select name from item order by name") == ["a 1", "a 2", "a 3"]


def test_the_session_shares_the_jobs_connection(iii, add):
    @iii.function("both")
    async def both(_):
        connection = await current_job().connection_async()
        await connection.execute("insert into item values ('raw')")
        return session().scalars(select(Item.name)).all()

    receipt = both.enqueue(None)
    iii.run(burst=True)
    assert iii.wait(receipt) == ["raw"]


def test_the_session_under_drain_on_a_psycopg2_connection(iii, db, add):
    with closing(psycopg2.connect(db.url)) as connection:
        add.enqueue_many(["a", "fails"], connection=connection)
        jobs = drain(iii, connection=connection, raise_errors=False)
        assert [job.result for job in jobs] == [{"a": [1]}, None]
        assert db.count("item") == 0
        connection.commit()
    assert db.count("item") == 3


@pytest.mark.parametrize("how", ["worker", "drain", "drain_async", "psycopg", "psycopg2"])
def test_the_async_session_is_the_jobs_transaction(iii, db, add, how):
    @iii.function("add async")
    async def add_async(name):
        async with await async_session() as s:
            s.add(first := Item(name=f"{name} 1", details={"a": [1]}))
        s = await async_session()
        s.add(Item(name=f"{name} undone"))
        await iii.enqueue_async("child", "undone", queue="default")
        await s.rollback()
        with suppress(IntegrityError):
            async with s.begin_nested():
                s.add(Item(name=first.name))
        await s.commit()
        details = await s.scalar(select(Item.details))
        await iii.enqueue_async("child", name, queue="default")
        await s.close()
        s.add(Item(name=f"{name} never flushed"))
        assert name != "fails"
        return details

    kept, _ = add_async.enqueue_many(["a", "fails"])
    if how == "worker":
        iii.run(burst=True)
    elif how == "drain_async":
        asyncio.run(drain_async(iii, raise_errors=False))
    elif how == "drain":
        drain(iii, raise_errors=False)
    else:
        with engine(db.url, how).begin() as connection:
            connection.exec_driver_sql("select 1")
            drain(iii, connection=connection, raise_errors=False)
    assert iii.wait(kept) == {"a": [1]}
    assert db.column("select name from item order by name") == ["a 1", "a never flushed"]
    assert db.column("select payload from iii.job_status where function_id = 'child'") == ["a"]


def test_async_sessions_wait_without_stopping_each_other(iii, db, add):
    @iii.function("meet")
    async def meet(n):
        s = await async_session()
        await s.execute(insert(Item).values(name=str(n)))
        await s.execute(select(func.pg_advisory_xact_lock_shared(7)))

    with db.connect() as holder:
        holder.execute("select pg_advisory_xact_lock(7)")
        meet.enqueue_many(range(5))
        iii.start()
        eventually(lambda: db.count("pg_locks where objid = 7 and not granted") == 5)
    db.until_drained()
    assert db.count("item") == 5


def test_there_is_no_session_outside_a_job():
    with pytest.raises(IIIError, match="no current job"):
        session()


@pytest.mark.parametrize("driver", ["psycopg", "psycopg2"])
def test_upgrade_is_part_of_the_hosts_transaction(empty_database_url, driver):
    db, config = Database(empty_database_url), {"queue_configs": {"100%": {}}}
    with engine(db.url, driver).connect() as connection:
        upgrade(connection, config)
        connection.rollback()
        assert db.count("pg_namespace where nspname = 'iii'") == 0
        upgrade(connection, config)
        upgrade(connection, config)
        connection.commit()
    assert db.column("select name from iii.queues order by name") == ["100%", "default"]


def test_upgrade_refuses_offline_mode():
    with pytest.raises(InvalidInput, match="migrate --sql"):
        upgrade(create_mock_engine("postgresql://", print))


@pytest.mark.filterwarnings("ignore:Did not recognize type")  # only where ours are not left out
def test_autogenerate_proposes_nothing_of_ours(db):
    db.rows("create table theirs ()")

    def proposed(**options):
        with engine(db.url).connect() as connection:
            context = MigrationContext.configure(connection, opts=options)
            changes = compare_metadata(context, MetaData())
        return {change[1].name for change in changes if change[0] == "remove_table"}

    assert proposed() == proposed(include_schemas=True, include_name=include_name) == {"theirs"}
    assert "dead_letters" in proposed(include_schemas=True)


def test_work_resumes_after_a_dump_and_restore(iii, db, cluster, empty_database_url):
    db.declare(fifo={"type": "fifo"})
    iii.function("f", queue="fifo")(lambda n: n).enqueue_many([1, 2, 3])
    with pytest.raises(IIIError, match="max_jobs"):
        drain(iii, max_jobs=1)
    dump = cluster.data_dir.parent / "dump"
    cluster.run("pg_dump", "--format=custom", "--file", dump, db.url)
    cluster.run("pg_restore", "--exit-on-error", "--dbname", empty_database_url, dump)

    restored = register_worker(empty_database_url)
    restored.function("f", queue="fifo")(lambda n: n).enqueue(4)
    restored.run(burst=True)
    restored.shutdown()
    query = "select result from iii.job_status order by finished_at"
    assert Database(empty_database_url).column(query) == [1, 2, 3, 4]


def test_a_role_that_owns_only_our_schema(empty_database_url):
    db = Database(empty_database_url)
    db.rows("create role only_iii login")
    db.rows("create schema iii authorization only_iii")
    url = db.url.replace("postgres@", "only_iii@")
    with engine(url).begin() as connection:
        upgrade(connection, {})

    iii = register_worker(url)
    receipt = iii.function("f")(lambda n: session().scalar(select(n))).enqueue(7)
    iii.run(burst=True)
    assert iii.wait(receipt) == 7
    iii.shutdown()


def test_an_enqueue_is_undone_with_rows_that_were_never_flushed(iii, db, add):
    db.rows("insert into item (name) values ('taken')")

    @iii.function("f")
    def handler(_):
        with suppress(IntegrityError), session().begin_nested():
            session().add(Item(name="taken"))
            iii.enqueue("child", "in a savepoint", queue="default")
        session().commit()
        session().add(Item(name="new"))
        iii.enqueue("child", "rolled back", queue="default")
        session().rollback()
        iii.enqueue("child", "kept", queue="default")

    handler.enqueue(None)
    iii.run(burst=True)
    assert db.column("select payload from iii.job_status where function_id = 'child'") == ["kept"]


@pytest.mark.parametrize("taken_first", [True, False])
@pytest.mark.parametrize("query", [select(Item), text("select 1")], ids=["orm", "text"])
def test_a_session_that_had_only_read_undoes_no_write_of_the_connections(
    iii, db, add, query, taken_first
):
    @iii.function("both")
    def both(_):
        connection = current_job().connection if taken_first else None
        session().execute(query)
        (connection or current_job().connection).execute("insert into item values ('kept')")
        session().add(Item(name="undone"))
        session().flush()
        session().rollback()

    both.enqueue(None)
    iii.run(burst=True)
    assert db.column("select name from item") == ["kept"]


@pytest.mark.parametrize("commits", [True, False])
def test_an_enqueue_leaves_the_connections_own_block_open(iii, db, add, commits):
    @iii.function("both")
    def both(_):
        session().execute(select(Item))
        if commits:
            session().commit()
        with current_job().connection.transaction():
            iii.enqueue("unknown", "kept", queue="default")
        with suppress(ValueError), current_job().connection.transaction():
            iii.enqueue("unknown", "undone", queue="default")
            raise ValueError

    receipt = both.enqueue(None)
    iii.run(burst=True)
    assert db.outcomes(receipt) == ["completed"]
    assert db.column("select payload from iii.job_status where function_id = 'unknown'") == ["kept"]


def test_a_session_that_adds_a_row_costs_no_round_trip_but_the_insert(iii, db, add, cluster):
    @iii.function("one")
    def one(name):
        session().add(Item(name=name))
        session().commit()

    sent = round_trips(cluster, db, iii.start, lambda name: iii.wait(one.enqueue(name), 30))
    assert len(sent) == 3, sent
