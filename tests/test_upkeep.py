"""Expiry, retention and put-off jobs, and the work that they cost the server."""

import psycopg
import pytest

from iii_pgqueue import current_job
from iii_pgqueue.testing import drain
from support import eventually, index_entries_read


def test_a_job_expires_though_no_claim_reaches_it(iii, db, kind):
    db.declare(q=kind)
    db.rows("update iii.queues set paused = true")
    made = iii.enqueue_many("unknown", [{"g": 1}] * 1200, queue="q", expires_in=0.001)
    kept = iii.enqueue("unknown", {"g": 1}, queue="q", expires_in=3600)
    iii.start()
    eventually(lambda: db.count("iii.job_status where last_error = 'expired'") == len(made))
    assert (db.status(made[0]), db.status(kept)) == ("cancelled", "queued")


@pytest.mark.parametrize("ending", ["commit", "rollback"])
def test_open_duplicates_of_many_jobs_starve_no_others(iii, db, ending):
    db.declare(default={"concurrency": 2})
    f = iii.register_function("f", str)
    enqueue = """select iii.enqueue('default', 'f', '0', priority => 1, dedupe_key => n::text)
                 from generate_series(1, 300) n"""
    db.rows(enqueue)
    with db.connect() as connection:
        connection.execute(enqueue)
        others = f.enqueue_many(range(20))
        iii.start()
        iii.wait(others[-1], 30)
        # Once they have been held for an hour, each is put off for another, with no more writes.
        db.rows("update iii._unstarted set put_off_at = now() - interval '1 hour'")
        eventually(lambda: db.count("iii._jobs where run_at > now() + '50 minutes'") == 300)
        getattr(connection, ending)()
    db.until_drained(30)
    assert (db.count("iii.attempts"), db.count("iii._unstarted")) == (320, 0)


def test_retention_under_an_old_snapshot_walks_no_dead_entries(iii, db):
    rows = 40_000
    db.rows(f"""
        insert into iii._finished (id, run_at, enqueued_at, finished_at, priority, attempt, queue,
                                   function_id, status, payload)
        select gen_random_uuid(), now(), now(), now() - interval '40 days' + n * interval '1 ms',
               0, 1, 'default', 'f', 'completed', '1' from generate_series(1, {rows}) n;
        insert into iii._dedupe (queue, key, function_id, job_id, expires_at)
        select queue, id, 'f', id, finished_at from iii._finished""")
    with db.connect() as report:
        report.isolation_level = psycopg.IsolationLevel.REPEATABLE_READ
        report.execute("select count(*) from iii.queues")
        iii.start()
        eventually(lambda: not db.count("iii._finished") + db.count("iii._dedupe"), 60)
        iii.shutdown()
    # From the start each time, it would be over 10 for each row.
    assert rows <= index_entries_read(db, "_finished_order") < 4 * rows
    assert rows <= index_entries_read(db, "_dedupe_expiry") < 4 * rows


def test_retention_takes_a_workflows_rows_in_bounded_batches(iii, db):
    child = iii.function("child")(lambda n: n)

    @iii.function("parent")
    def parent(_):
        return current_job().gather("all", map(child.bind, range(120)))

    receipt = parent.enqueue(None)
    iii.signal(receipt, "never asked for")
    drain(iii)
    db.rows("""insert into iii._reruns (job_id, started_at, attempt, cause)
               select id, now(), 1, 'snoozed' from iii._finished""")
    db.rows("update iii._finished set finished_at = '2020-01-01' where parent_id is null")
    one_job = "select more from iii._purge_finished('default', 'epoch', 'yesterday', 1)"
    assert (db.value(one_job), db.count("iii._children"), db.status(receipt)) == (
        True,
        70,
        "completed",
    )
    db.rows("select iii._purge('{}')")
    for table in db.value("select iii._tables_of_jobs()"):
        assert db.count(f"iii.{table} where job_id = %s", receipt) == 0
    assert db.count("iii.job_status") == db.count("iii._reruns") == 120


def test_starts_and_snoozes_go_once_they_no_longer_count(db):
    db.declare(q={"rate_limit": "9/h", "group_rate_limit": "9/h"})
    for age in ("3 hours", "-1 minute"):
        db.rows(f"""
            insert into iii._starts values ('q', now() - interval '{age}', 1, 1);
            insert into iii._group_starts values (now() - interval '{age}', 1, 1, 'q', 'g');
            insert into iii._group_snoozes values (now() - interval '{age}', iii._uuid7(), 'q', 'g')
        """)
    db.rows("select iii._purge('{}')")
    for table in ("_starts", "_group_starts", "_group_snoozes"):
        assert db.count(f"iii.{table}") == 1
