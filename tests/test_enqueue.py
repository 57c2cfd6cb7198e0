"""Guarantee 1: an enqueue is atomic with the caller's data, and waits for nobody."""

import asyncio
import contextlib
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import psycopg
import pytest
from psycopg.rows import dict_row

from iii_pgqueue import (
    ConfigError,
    DatabaseUnavailable,
    InvalidInput,
    SchemaError,
    UnknownQueue,
    register_worker,
)

FIFO = {"type": "fifo", "message_group_field": "g"}


def test_a_job_exists_only_if_the_callers_transaction_commits(iii, db, project):
    project.write('iii.register_function("f", str)')
    project.worker("--processes", "2")
    with db.connect() as connection:
        lost = iii.enqueue("f", 1, queue="default", connection=connection)
        connection.rollback()
        kept = iii.enqueue("f", 2, queue="default", connection=connection)
        with contextlib.suppress(ZeroDivisionError), connection.transaction():
            iii.enqueue_many("f", [3, 4], queue="default", connection=connection)
            raise ZeroDivisionError
        # A later job runs, so the workers have looked past the uncommitted one.
        iii.wait(iii.enqueue("f", 5, queue="default"), 30)
        assert iii.job(kept) is None
    assert iii.wait(kept, 5) == "2"
    assert iii.job(lost) is None
    assert db.count("iii.job_status") == 2


def test_a_producer_waits_for_no_other_transaction(iii, db):
    db.declare(q=FIFO)
    with db.connect() as first, db.connect() as second:
        second.execute("set lock_timeout = '1ms'")
        first.execute("select from iii.queues for update")
        for connection in (first, second, first):
            iii.enqueue("f", {"g": 1}, queue="q", connection=connection)
    assert db.count("iii.job_status") == 3


def test_refusals_by_the_database_leave_the_transaction_usable(iii, db):
    db.declare(q=FIFO)
    with db.connect() as connection:
        with pytest.raises(UnknownQueue, match='"nope" is not declared'):
            iii.enqueue("f", 1, queue="nope", connection=connection)
        for payload in ({}, {"g": None}, [1], "g"):
            with pytest.raises(InvalidInput, match='field "g", which is missing or null'):
                iii.enqueue("f", payload, queue="q", connection=connection)
        with pytest.raises(InvalidInput, match="over 512 bytes"):
            iii.enqueue("f", {"g": "x" * 3000}, queue="q", connection=connection)
        iii.enqueue("f", {"g": "x" * 512}, queue="q", connection=connection)
    assert db.count("iii.job_status") == 1


@pytest.mark.parametrize("bad", [{}, {"g": {1}}], ids=["no group", "not JSON"])
@pytest.mark.parametrize("own", [False, True], ids=["ours", "the caller's"])
def test_enqueue_many_is_all_or_none(iii, db, bad, own):
    db.declare(q=FIFO)
    payloads = [{"g": n} for n in range(3500)]
    with db.connect(autocommit=True) as connection:
        options = {"queue": "q", "connection": connection if own else None}
        with pytest.raises(InvalidInput, match=r"^payloads\[2345\]: "):
            iii.enqueue_many("f", [*payloads[:2345], bad, *payloads], **options)
        assert db.count("iii.job_status") == 0
        made = iii.enqueue_many("f", iter(payloads), **options)
    assert db.rows("select id::text, payload from iii._jobs order by seq") == list(
        zip(made, payloads, strict=True)
    )


def test_a_failing_iterable_adds_nothing(iii, db):
    with pytest.raises(ZeroDivisionError):
        iii.enqueue_many("f", (1 / (3000 - n) for n in range(4000)), queue="default")
    assert iii.enqueue_many("f", [], queue="default") == []
    iii.enqueue("f", 1, queue="default")
    assert db.count("iii.job_status") == 1


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"queue": None}, "pass queue="),
        ({"delay": -1}, "delay must be from 0"),
        ({"delay": float("nan")}, "delay must be from 0"),
        ({"delay": "5"}, "seconds or a timedelta"),
        ({"run_at": datetime.fromisoformat("2030-01-01")}, "time zone"),
        ({"run_at": datetime.now(UTC), "delay": 1}, "not both"),
        ({"priority": 2**31}, "priority"),
        ({"dedupe_for": 5}, "needs a dedupe_key"),
        ({"metadata": [1]}, "metadata must be a mapping"),
        ({"connection": "postgresql://"}, "connection must be"),
    ],
)
def test_bad_options_are_refused(iii, options, cause):
    with pytest.raises(InvalidInput, match=cause):
        iii.enqueue("f", 1, **{"queue": "default"} | options)


def test_unusual_sessions_work(iii, db):
    name = db.value("select current_database()")
    db.rows(f"alter database {name} set default_transaction_isolation = 'serializable'")
    db.rows(f"alter database {name} set search_path = ''")
    db.rows(f"alter database {name} set datestyle = 'German'")
    db.rows(f"alter database {name} set timezone = 'Asia/Kathmandu'")
    db.declare(q=FIFO | {"backoff_ms": 0})
    failed = []

    @iii.function("f", queue="q")
    def count(payload):
        iii.state.update("s", "n", [{"type": "increment", "path": "", "by": 1}])
        if not failed:
            failed.append(True)
            raise ValueError

    with db.connect(row_factory=dict_row) as connection:
        made = count.enqueue_many(({"g": n % 5} for n in range(50)), connection=connection)
        assert iii.job(made[0], connection=connection).status == "queued"
    iii.run(burst=True)
    assert iii.state.get("s", "n") == 50
    assert db.count("iii.attempts where outcome <> 'completed'") == 1


def test_threads_and_event_loops_share_one_client(iii, db):
    async def many():
        jobs = (iii.enqueue_async("f", n, queue="default") for n in range(40))
        return await asyncio.gather(*jobs)

    with ThreadPoolExecutor(4) as threads:
        made = [
            each for batch in threads.map(lambda _: asyncio.run(many()), range(4)) for each in batch
        ]
    assert sorted(made) == db.column("select id::text from iii.job_status order by id")
    assert len(made) == 160


def test_cancelled_calls_give_their_connections_back(iii, db):
    async def main():
        with db.connect() as holder:
            iii.enqueue("f", 0, queue="default", dedupe_key="k", connection=holder)
            waiting = [
                iii.enqueue_async("f", 0, queue="default", dedupe_key="k") for _ in range(25)
            ]
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(asyncio.gather(*waiting), 0.5)
        return await asyncio.wait_for(iii.enqueue_async("f", 1, queue="default"), 30)

    assert iii.job(asyncio.run(main())).payload == 1


def test_the_client_outlives_its_connections(iii, db):
    iii.enqueue("f", 1, queue="default")
    db.rows(
        "select pg_terminate_backend(pid, 5000) from pg_stat_activity"
        " where datname = current_database() and pid <> pg_backend_pid()"
    )
    iii.enqueue("f", 2, queue="default")
    assert db.count("iii.job_status") == 2


def test_set_up_faults_are_named(empty_database_url, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ConfigError, match="no database is named"):
        register_worker().enqueue("f", 1, queue="default")
    with pytest.raises(SchemaError, match="run `iii-pg migrate`"):
        register_worker(empty_database_url).enqueue("f", 1, queue="default")
    with pytest.raises(DatabaseUnavailable, match="can't reach") as caught:
        register_worker(f"postgresql://u:s3cret@/d?host={tmp_path}").job(str(uuid.uuid4()))
    assert "s3cret" not in str(caught.value)
    with pytest.raises(ConfigError, match="postgresql://"):
        register_worker("ws://localhost:49134")


def test_a_trigger_enqueues_with_sql(iii, db):
    db.declare(q=FIFO)
    db.rows("""
        create table orders (g int);
        create function announce() returns trigger language plpgsql as
            $$ begin perform iii.enqueue('q', 'f', to_jsonb(new)); return null; end $$;
        create trigger announce after insert on orders for each row execute function announce();
        insert into orders values (7), (7)""")
    seen = []
    iii.function("f", queue="q")(seen.append)
    iii.run(burst=True)
    assert seen == [{"g": 7}] * 2


def test_sql_takes_the_same_options(iii, db):
    call = """select iii.enqueue('default', 'f', '1', delay => '1 hour', priority => 3,
                                 dedupe_key => 'k', metadata => '{"a": 1}')"""
    receipt = db.value(call)
    assert receipt.version == 7
    assert db.value(call) == receipt
    job = iii.job(receipt)
    assert (job.status, job.priority, job.dedupe_key, job.metadata) == (
        "scheduled",
        3,
        "k",
        {"a": 1},
    )
    assert timedelta(hours=1) <= job.run_at - job.enqueued_at < timedelta(hours=1, minutes=1)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("'nope', 'f', '1'", "is not declared"),
        ("'default', '', '1'", "function_id must have"),
        ("'default', 'f', to_jsonb(repeat('x', 1048576))", "over 1 MiB"),
        ("'default', 'f', (repeat('[', 101) || repeat(']', 101))::jsonb", "100 levels"),
        ("'default', 'f', '1', delay => '-1 s'", "delay must be"),
        ("'default', 'f', '1', run_at => 'infinity'", "run_at must be"),
    ],
)
def test_sql_refuses_what_python_does(db, arguments, cause):
    with pytest.raises(psycopg.errors.InvalidParameterValue, match=cause):
        db.rows(f"select iii.enqueue({arguments})")


def test_the_iterables_of_many_streams_may_use_the_client(iii, db):
    barrier = threading.Barrier(10, timeout=30)

    def payloads():
        yield from range(1200)
        barrier.wait()
        yield iii.state.get("s", "k")

    with ThreadPoolExecutor(10) as threads:
        list(threads.map(lambda _: iii.enqueue_many("f", payloads(), queue="default"), range(10)))
    assert db.count("iii.job_status") == 12_010
