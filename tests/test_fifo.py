"""Guarantee 4: a job starts only after its predecessor's end is committed."""

import threading

import pytest

from iii_pgqueue import current_job
from support import eventually

FIFO = {"type": "fifo", "message_group_field": "g", "backoff_ms": 20}
OVERLAPS = """(
    select started_at < lag(finished_at) over (partition by group_key order by started_at) as early
    from (select group_key, a.started_at, a.finished_at
          from iii.attempts a join iii.job_status j on j.id = a.job_id) attempts
) ordered where early"""


@pytest.fixture
def seen(iii, db):
    """What the handler `f` has completed. It fails while `payload["fails"]` attempts are left."""
    db.declare(q=FIFO)
    done = []

    @iii.function("f", queue="q")
    def handler(payload):
        if current_job().attempt <= payload.get("fails", 0):
            raise ValueError
        done.append(payload["n"])

    return done


def add(iii, n, g="a", fails=0, **options):
    return iii.enqueue("f", {"g": g, "n": n, "fails": fails}, **options)


def redrive(iii, receipt):
    payload = {"queue": "q", "message_id": receipt}
    iii.trigger({"function_id": "iii::queue::redrive_message", "payload": payload})


def test_groups_keep_their_order_across_workers(iii, db, project):
    db.declare(q=FIFO)
    project.write("""
        @iii.function("f", queue="q")
        def append(payload):
            if payload["n"] % 5 == 0 and current_job().attempt == 1:
                raise ValueError
            # No lock: only the order keeps this from losing an update.
            log = iii.state.get("log", payload["g"]) or []
            if payload["n"] % 4 == 0:
                current_job().connection.execute("select 1")
            time.sleep(0.002)
            iii.state.set("log", payload["g"], [*log, payload["n"]])
    """)
    project.worker("--processes", "3", "--max-running", "3")
    eventually(lambda: db.count("iii.workers") == 3)
    with db.connect() as connection:
        for n in range(12):
            for g in range(20):
                add(iii, n, g, queue="q", connection=connection)
    db.until_drained()
    assert iii.state.list("log") == [list(range(12))] * 20
    assert db.count(OVERLAPS) == 0
    assert db.value("select count(distinct worker) from iii.attempts") > 1


@pytest.mark.parametrize("head", [{"fails": 2}, {"delay": 0.3}, {"priority": -5}], ids=str)
def test_the_head_is_not_overtaken(iii, db, seen, head):
    add(iii, 1, **head)
    add(iii, 2, priority=9)
    iii.start()
    db.until_drained()
    assert seen == [1, 2]


def test_a_number_and_its_text_are_one_group(iii, db, seen):
    for n, g in enumerate([7, "7", 7.0]):
        add(iii, n, g)
    assert db.column("select distinct group_key from iii.job_status") == ["7"]


def test_a_job_that_commits_late_never_overlaps_the_one_that_started(iii, db):
    db.declare(q=FIFO)
    release = threading.Event()
    iii.function("f", queue="q")(lambda payload: payload["n"] != "B" or release.wait(30))
    iii.start()
    with db.connect() as connection:
        a = add(iii, "A", connection=connection)
        b = add(iii, "B")
        db.until(b, "running")
    iii.wait(add(iii, "a probe that passes A", g="other"), 30)
    assert db.status(a) == "queued"
    release.set()
    db.until_drained()
    assert db.count(OVERLAPS) == 0


def test_a_job_that_commits_after_its_successors_have_ended_still_runs(iii, db, seen):
    iii.start()
    with db.connect() as connection:
        add(iii, "late", connection=connection)
        for n in range(5):
            iii.wait(add(iii, n), 30)
        add(iii, "blocker", fails=1)
    db.until_drained(timeout=8)
    assert set(seen[5:]) == {"late", "blocker"}


def test_a_blocked_group_costs_another_nothing(iii, db, seen):
    add(iii, "blocked", delay=3600)
    db.rows("""
        insert into iii._jobs (id, run_at, enqueued_at, stage, priority, queue, function_id,
                               group_key, payload)
        select lpad(to_hex(n), 32, '0')::uuid, now(), now(), 'parked', 0, 'q', 'f', 'a', '{}'
        from generate_series(1, 500000) n""")
    add(iii, "free", g="b")
    with db.connect() as connection:
        # Keeps the sweep out, which reads some of every table and would give group a its head.
        connection.execute("select pg_advisory_xact_lock(iii._key('upkeep', 'sweep'))")
        iii.run(burst=True)
    assert seen == ["free"]
    # Counted, not timed: the backlog's rows were never read.
    reads = "select idx_tup_fetch + seq_tup_read from pg_stat_user_tables where relname = '_jobs'"
    eventually(
        lambda: db.value("select n_tup_del from pg_stat_user_tables where relname = '_jobs'")
    )
    assert db.value(reads) < 1000


def test_ended_groups_leave_nothing_behind(iii, db, seen):
    iii.enqueue_many("f", ({"g": n, "n": n} for n in range(4500)))
    iii.run(burst=True)
    assert len(seen) == 4500
    assert [db.count(f"iii.{table}") for table in ("_jobs", "_group_checks", "_unstarted")] == [
        0,
        0,
        0,
    ]
    assert db.count("iii._slot_holders") == 1


def test_a_group_goes_on_past_a_dead_job(iii, db, seen):
    first, second = add(iii, 1, fails=9), add(iii, 2, fails=9)
    add(iii, 3)
    iii.run(burst=True)
    assert seen == [3]
    redrive(iii, second)
    iii.run(burst=True)
    assert (db.status(first), db.status(second)) == ("dead", "dead")
    attempts = "select attempt from iii.attempts where job_id = %s order by 1"
    assert db.column(attempts, second) == [1, 2, 3, 4, 5, 6]
    assert db.column(attempts, first) == [1, 2, 3]


def test_a_redriven_job_goes_ahead_of_those_still_waiting(iii, db, seen):
    dead = add(iii, 1, fails=3)
    waiting = add(iii, 2, delay=3600)
    add(iii, 3)
    iii.run(burst=True)
    redrive(iii, dead)
    iii.run(burst=True)
    assert seen == [1]
    assert iii.cancel(waiting)
    iii.run(burst=True)
    assert seen == [1, 3]


@pytest.mark.parametrize(("way_out", "expected"), [("redrive", [1, 2]), ("discard", [2])])
def test_hold_stops_only_its_group_until_the_dead_job_is_dealt_with(
    iii, db, seen, way_out, expected
):
    db.declare(q=FIFO | {"on_dead_letter": "hold"})
    dead = add(iii, 1, fails=3)
    iii.run(burst=True)
    add(iii, 2)
    add(iii, "other", g="b")
    iii.run(burst=True)
    assert seen == ["other"]
    assert db.column("select id::text from iii.dead_letters where holds_group") == [dead]
    payload = {"queue": "q", "message_id": dead}
    iii.trigger({"function_id": f"iii::queue::{way_out}_message", "payload": payload})
    iii.run(burst=True)
    assert seen[1:] == expected


def test_a_function_that_nobody_has_delays_only_its_group(iii, db, seen):
    unknown = iii.enqueue("unknown", {"g": "a"}, queue="q")
    add(iii, 1)
    add(iii, 2, g="b")
    iii.run(burst=True)
    assert (seen, iii.job(unknown).attempt) == ([2], 0)
    iii.register_function("unknown", str)
    iii.run(burst=True)
    assert seen == [2, 1]


def test_with_no_group_field_the_queue_is_one_group(iii, db):
    db.declare(q={"type": "fifo"})
    done = []
    iii.function("f", queue="q")(done.append).enqueue_many(range(300))
    iii.run(burst=True)
    assert done == list(range(300))
    assert db.count(OVERLAPS) == 0


@pytest.mark.parametrize(("ending", "expected"), [("commit", [3]), ("rollback", [2, 3])])
def test_an_uncommitted_cancel_stalls_only_its_own_group(iii, db, seen, ending, expected):
    head, second, _ = add(iii, 1), add(iii, 2), add(iii, 3)
    with db.connect() as connection:
        assert iii.cancel(second, connection=connection)
        iii.start()
        iii.wait(head, 30)
        iii.wait(add(iii, "other", g="b"), 30)
        getattr(connection, ending)()
    db.until_drained()
    assert seen == [1, "other", *expected]


def test_an_uncommitted_redrive_stalls_no_other_group(iii, db, seen):
    dead = add(iii, 1, fails=3)
    iii.start()
    db.until(dead, "dead")
    with db.connect() as connection:
        iii.trigger({"function_id": "iii::queue::redrive", "payload": {"queue": "q"}}, connection)
        iii.wait(add(iii, "other", g="b"), 30)
    iii.wait(dead, 30)
    assert seen == ["other", 1]
