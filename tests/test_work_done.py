"""What keeps the queue fast, pinned by counting the work that the server does, not its time."""

import psycopg

from support import eventually, index_entries_read, rows_scanned


def test_a_drain_under_an_old_snapshot_walks_no_dead_entries(iii, db):
    """Without the cursor, each claim would read the entry of every job before it."""
    iii.register_function("f", lambda _: None)
    with db.connect() as report:
        report.isolation_level = psycopg.IsolationLevel.REPEATABLE_READ
        report.execute("select count(*) from iii.queues")
        iii.enqueue_many("f", range(3000))
        iii.run(burst=True)
    iii.shutdown()
    assert 3000 <= index_entries_read(db, "_jobs_ready") < 30_000


def test_plans_hold_when_the_statistics_say_that_the_tables_are_empty(iii, db):
    """Without their settings, the routines would scan the whole table for each batch."""
    db.rows("alter table iii._jobs set (autovacuum_enabled = off)")
    iii.register_function("f", lambda _: None)
    iii.start()
    for n in range(10):  # by then the session has planned each statement for a tiny table
        iii.wait(iii.enqueue("f", n), 30)
        db.rows("vacuum analyze iii._jobs")
    iii.wait(iii.enqueue("f", 0), 30)
    iii.wait(iii.enqueue_many("f", range(3000))[-1], 60)
    iii.shutdown()
    assert rows_scanned(db, "_jobs") < 3000


def test_only_an_idle_worker_costs_a_producer_a_notification(iii, db):
    def notifications_for_an_enqueue():
        iii.enqueue("unknown", None, queue="default")
        db.rows("notify iii, 'the end'")
        return [notice.payload for notice in listener.notifies(timeout=30, stop_after=1)][:1]

    with db.connect(autocommit=True) as listener:
        listener.execute("listen iii")
        assert notifications_for_an_enqueue() == ["the end"]
        iii.start()
        eventually(
            lambda: db.count("pg_locks where locktype = 'advisory' and mode = 'ExclusiveLock'")
        )
        eventually(lambda: notifications_for_an_enqueue() == ["default"])
