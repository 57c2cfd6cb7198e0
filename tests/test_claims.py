"""What one claim takes, and what it must come back for."""

import threading

import psycopg
import pytest

from iii_pgqueue import ConfigError, DatabaseError, current_job
from iii_pgqueue.config import load_config
from iii_pgqueue.db.migrate import migrate
from support import index_entries_read

FIFO = {"type": "fifo", "message_group_field": "g"}


@pytest.mark.parametrize("keys", [{}, {"message_group_field": "g"}, FIFO])
def test_a_claim_takes_a_bounded_number_of_bytes(iii, db, keys):
    """The small jobs teach the worker to ask for many at once. The large ones compress well."""
    db.declare(q={"concurrency": 400, **keys})
    iii.function("f", queue="q")(lambda _: None)
    iii.start()
    iii.wait(iii.enqueue("f", {"g": 0}), 30)
    db.rows("""select iii.enqueue('q', 'f', jsonb_build_object('g', n, 'x', x))
               from generate_series(1, 11) n, repeat('abcdefgh', 131000) x""")
    db.until_drained()
    assert max(db.column("select count(*) from iii.job_status group by started_at")) <= 8


def test_a_job_that_was_locked_as_a_claim_passed_is_found_without_a_sweep(iii, db, monkeypatch):
    monkeypatch.setattr("iii_pgqueue.worker.queue._SWEEP_SECONDS", 3600)
    db.declare(q={"concurrency": 1, "poll_interval_ms": 3_600_000})
    iii.function("f", queue="q")(lambda _: None)
    locked = iii.enqueue("f", 0, priority=3), iii.enqueue("f", 0)
    last = iii.enqueue("f", 0)
    db.rows("update iii.queues set paused = true")
    iii.start()
    with db.connect() as connection:
        assert all(iii.cancel(receipt, connection=connection) for receipt in locked)
        db.rows("select iii._set_paused('q', false, 'test')")
        iii.wait(last, 30)
        connection.rollback()
    db.until_drained(30)


def test_a_queue_does_not_become_fifo_under_an_open_producer(iii, db):
    db.declare(q={})
    config = load_config({"queue_configs": {"q": FIFO}})
    with db.connect() as connection:
        iii.enqueue("f", {"g": 1}, queue="q", connection=connection)
        with pytest.raises(DatabaseError, match="nothing was changed"):
            migrate(db.url, config, wait=0)
    with pytest.raises(ConfigError, match="holds jobs"):
        migrate(db.url, config)


@pytest.mark.parametrize(
    ("before", "after"), [({}, FIFO), (FIFO, {}), (FIFO, {"group_concurrency": 1})]
)
def test_a_producer_whose_snapshot_has_the_old_type(iii, db, before, after):
    db.declare(q=before)
    iii.function("f", queue="q")(lambda _: None)
    with db.connect() as connection:
        connection.isolation_level = psycopg.IsolationLevel.REPEATABLE_READ
        connection.execute("select 1")
        db.declare(q=after)
        iii.enqueue_many("f", [{"g": 1}] * 3, connection=connection)
    iii.run(burst=True)
    times = db.rows("select started_at, finished_at from iii.job_status order by id")
    assert all(finished for _, finished in times)
    if after:
        assert times[0][1] <= times[1][0] <= times[1][1] <= times[2][0]


@pytest.mark.parametrize("own_transaction", [False, True])
def test_a_fifo_group_beside_an_open_producer_walks_no_dead_entries(iii, db, own_transaction):
    """The open transaction's job has the lowest number, so it goes next once that commits."""
    db.declare(q=FIFO)
    ran, reached, committed = [], threading.Event(), threading.Event()

    @iii.function("f", queue="q")
    def record(payload):
        ran.append(payload["n"])
        if own_transaction:
            current_job().connection.execute("select 1")
        if payload["n"] == 597:
            reached.set()
            committed.wait(30)

    with db.connect() as connection:
        iii.enqueue("f", {"g": 1, "n": "late"}, connection=connection)
        iii.enqueue_many("f", [{"g": 1, "n": n} for n in range(600)])
        iii.start()
        assert reached.wait(60)
    committed.set()
    db.until_drained()
    iii.shutdown()
    assert ran == [*range(598), "late", 598, 599]
    assert index_entries_read(db, "_jobs_groups") < 30 * 600  # the walks would read 300 each
