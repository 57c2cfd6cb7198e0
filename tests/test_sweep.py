"""Rows that are deleted, truncated or edited by hand strand nothing for good."""

import json
import random
from threading import Event

import pytest

from iii_pgqueue import JobFailed, Reject, Snooze, current_job
from iii_pgqueue.testing import drain
from support import eventually, index_entries_read

HELD = {"type": "fifo", "message_group_field": "g", "on_dead_letter": "hold"}


def sweep(db):
    """Steps until every table has been read, and returns the notes."""
    notes = []
    while True:
        db.rows("update iii._sweep_positions set swept_at = now() - interval '1 minute'")
        step = json.loads(db.value("select iii._sweep()"))
        notes += step["notes"]
        if not step["more"]:
            return notes


@pytest.fixture
def picky(iii):
    @iii.function("picky", queue="q")
    def picky(payload):
        if payload.get("bad"):
            raise Reject("bad")

    return picky


@pytest.mark.parametrize(
    "by_hand",
    ["truncate iii.dead_letters", "update iii.queues set on_dead_letter = 'continue'"],
)
def test_a_group_whose_hold_is_gone_goes_on(iii, db, picky, by_hand):
    db.declare(q=HELD)
    _, behind = picky.enqueue_many([{"g": 1, "bad": True}, {"g": 1}])
    drain(iii, raise_errors=False)
    assert sweep(db) == []
    assert db.status(behind) == "queued"
    db.rows(by_hand)
    assert sweep(db) == ["let 1 groups go on that nothing was holding"]
    drain(iii)
    assert db.status(behind) == "completed"


def test_a_worker_mends_a_group_whose_head_was_deleted(iii, db, picky, caplog):
    db.declare(q=HELD)
    head, behind = picky.enqueue({"g": 1}, delay=3600), picky.enqueue({"g": 1})
    drain(iii)
    db.rows("delete from iii._jobs where id = %s", head)
    iii.start()
    db.until(behind, "completed")
    eventually(lambda: "sweep: let 1 groups go on" in caplog.text)


def test_groups_whose_checks_were_lost_go_on_in_order(iii, db):
    db.declare(q=HELD)
    ran = []
    f = iii.function("f", queue="q")(lambda payload: ran.append(payload["n"]))
    f.enqueue_many({"g": 0, "n": n} for n in range(5))
    assert sweep(db) == []
    db.rows("truncate iii._group_checks")
    assert len(sweep(db)) == 1
    assert sweep(db) == []
    drain(iii)
    assert ran == list(range(5))


@pytest.mark.parametrize(
    "by_hand",
    [
        "delete from iii.queues",
        "truncate iii._slot_holders",
        "truncate iii._workers",
        "truncate iii._heartbeats",
    ],
)
def test_the_running_jobs_of_a_lost_worker_run_again(iii, db, by_hand):
    db.declare(q={"concurrency": 1})
    receipt = iii.function("f", queue="q")(str).enqueue(1)
    # What a worker leaves that claimed the job and was then killed.
    db.rows("""
        insert into iii._workers (id, supervisor, name, host, pid, queues, functions, schedules)
        values (7, 7, 'lost', 'h', 1, '{q}', '{f}', '{}');
        insert into iii._heartbeats (worker) values (7);
        insert into iii._slot_holders values ('q', 1, 0, '{"7": [1, null]}');
        update iii._jobs set worker = 7, attempt = 1, started_at = now()""")
    db.rows(by_hand)
    if "heartbeats" in by_hand:
        sweep(db)
    # As any worker does for one whose heartbeat has stopped.
    db.rows("select iii._remove_worker(id, null) from iii.workers")
    notes = sweep(db)
    if "queues" in by_hand:
        assert any('queue "q" has jobs but is not declared' in note for note in notes)
        assert db.column("select name from iii.queues") == ["default"]
        db.declare(q={"concurrency": 1})
    iii.start()
    assert iii.wait(receipt, 30) == "1"
    assert db.outcomes(receipt) == ["completed"]


@pytest.mark.parametrize("until", ["started", "finished"])
def test_the_key_of_a_deleted_job_is_free_at_once(iii, db, until):
    f = iii.register_function("f", str)
    first = f.enqueue(1, dedupe_key="k", dedupe_until=until)
    db.rows("truncate iii._jobs")
    second = f.enqueue(2, dedupe_key="k", dedupe_until=until)
    sweep(db)
    assert first != second == f.enqueue(3, dedupe_key="k")
    assert db.count("iii._unstarted") == 1


def test_what_belonged_to_deleted_jobs_goes_and_nothing_else(iii, db):
    @iii.function("f")
    def f(_):
        current_job().once("step", str)
        raise Reject("no")

    made = f.enqueue_many(range(20))
    drain(iii, raise_errors=False)
    made += [f.enqueue(n, dedupe_key=n) for n in range(20)]
    gone = random.Random(1).sample(made, 20)
    db.rows("delete from iii.dead_letters where id = any (%s::uuid[])", gone)
    db.rows("delete from iii._jobs where id = any (%s::uuid[])", gone)
    assert sweep(db) == []
    for tables, jobs in (
        (("_steps", "_failures"), made[:20]),
        (("_dedupe", "_unstarted"), made[20:]),
    ):
        for table in tables:
            assert set(db.column(f"select job_id::text from iii.{table}")) == set(jobs) - set(gone)


def test_every_table_with_a_job_id_is_swept(db):
    tables = db.column("""
        select relname from pg_class join pg_attribute on attrelid = oid
        where relnamespace = 'iii'::regnamespace and relkind = 'r' and attname = 'job_id'
          and relname <> all (iii._tables_of_jobs())""")
    # These outlive their jobs, or are removed in another way.
    assert set(tables) <= {
        *("state", "_audit", "_dedupe", "_unstarted", "_group_snoozes", "_wait_checks")
    }


def test_a_step_reads_a_bounded_part_and_a_lap_reads_it_all(iii, db):
    db.declare(q=HELD)
    iii.enqueue_many("f", ({"g": n} for n in range(12_000)), queue="q")
    db.rows("truncate iii._group_checks")
    iii.shutdown()
    before = index_entries_read(db, "_jobs_groups")
    assert json.loads(db.value("select iii._sweep()"))["more"]
    assert 0 < db.count("iii._group_checks") < 4000
    assert index_entries_read(db, "_jobs_groups") - before < 8000
    sweep(db)
    assert db.count("iii._group_checks") == 12_000


@pytest.mark.parametrize(
    ("by_hand", "results"),
    [
        ("delete from iii._jobs where payload = '2'", [1, "deleted", 3]),
        ("delete from iii._children where position = 1", [1, "deleted", 3]),
        ("truncate iii._wait_checks", [1, 2, 3]),
        ("truncate iii._steps", [1, 2, 3]),
    ],
)
def test_a_parent_does_not_wait_for_what_is_gone(iii, db, by_hand, results):
    db.declare(q={})
    child = iii.function("child", queue="q")(lambda n: n)

    @iii.function("parent")
    def parent(_):
        got = current_job().gather("all", map(child.bind, [1, 2, 3]), return_exceptions=True)
        return [each.error if isinstance(each, JobFailed) else each for each in got]

    receipt = parent.enqueue(None)
    db.rows("update iii.queues set paused = (name = 'q')")
    drain(iii)
    assert sweep(db) == []
    if by_hand.startswith("delete"):
        db.rows(by_hand)
    db.rows("update iii.queues set paused = (name = 'default')")
    drain(iii)
    db.rows(by_hand)
    db.rows("update iii.queues set paused = false")
    drain(iii)
    assert db.status(receipt) == "suspended"
    assert len(sweep(db)) == 1
    drain(iii)
    assert iii.wait(receipt, 0) == results


def test_a_missing_result_shifts_no_other(iii, db):
    child = iii.function("child")(lambda n: n)

    @iii.function("parent")
    def parent(_):
        got = current_job().gather("all", map(child.bind, [1, 2, 3]))
        current_job().wait_for("go")
        return got

    receipt = parent.enqueue(None)
    drain(iii)
    db.rows("delete from iii._children where position = 1")
    iii.signal(receipt, "go")
    drain(iii, raise_errors=False)
    assert db.status(receipt) == "dead"
    assert "were deleted" in iii.job(receipt).last_error


def test_a_snoozed_group_is_not_taken_for_stranded(iii, db):
    db.declare(q={"message_group_field": "g"})

    @iii.function("f", queue="q")
    def f(_):
        raise Snooze(3600, whole_group=True)

    f.enqueue_many([{"g": 1}] * 3)
    drain(iii)
    assert (db.count("iii._group_checks"), sweep(db)) == (0, [])


def test_a_signal_whose_check_was_lost_still_wakes_its_job(iii, db):
    receipt = iii.function("f")(lambda _: current_job().wait_for("go")).enqueue(None)
    drain(iii)
    iii.signal(receipt, "go", 7)
    assert sweep(db) == []
    db.rows("truncate iii._wait_checks")
    assert len(sweep(db)) == 1
    drain(iii)
    assert iii.wait(receipt, 0) == 7


@pytest.mark.parametrize("by_hand", ["truncate iii._groups", "update iii._jobs set run_at = now()"])
def test_a_group_that_lost_its_turn_gets_one(iii, db, picky, by_hand):
    db.declare(q={"message_group_field": "g"})
    receipt = picky.enqueue({"g": 1}, delay=3600)
    drain(iii)
    assert sweep(db) == []
    db.rows(by_hand)
    assert len(sweep(db)) == 1
    db.rows("update iii._jobs set run_at = now()")
    drain(iii)
    assert db.status(receipt) == "completed"


def test_a_running_job_that_was_deleted_frees_its_groups_slot(iii, db):
    db.declare(q={"message_group_field": "g", "group_concurrency": 1})
    go = Event()
    f = iii.function("f", queue="q")(lambda payload: payload["n"] or go.wait(30))
    first, second = f.enqueue_many([{"g": 1, "n": 0}, {"g": 1, "n": 1}])
    gone = f.enqueue({"g": 2, "n": 1}, delay=3600)
    iii.start()
    db.until(first, "running")
    assert sweep(db) == []
    db.rows("delete from iii._jobs where id in (%s, %s)", first, gone)
    eventually(lambda: not sweep(db) and not db.count("iii._groups"))
    assert iii.wait(second, 30) == 1
    go.set()


@pytest.mark.parametrize(
    "settings",
    [
        HELD | {"on_dead_letter": "continue"},
        HELD | {"on_dead_letter": "continue", "group_rate_limit": "40/s"},
        {"message_group_field": "g", "group_concurrency": 1, "group_rate_limit": "40/s"},
        {"message_group_field": "g"},
    ],
)
def test_the_sweep_finds_nothing_beside_busy_workers(iii, db, picky, settings):
    db.declare(q=settings)

    @iii.function("parent")
    def parent(g):
        current_job().gather("all", [picky.bind({"g": g})] * 2)

    iii.start()
    rng = random.Random(2)
    with db.connect(autocommit=True) as connection:
        for _ in range(40):
            made = picky.enqueue_many(
                {"g": rng.randrange(8), "bad": rng.random() < 0.1} for _ in range(5)
            )
            iii.cancel(rng.choice(made))
            parent.enqueue(rng.randrange(8))
            assert (
                json.loads(connection.execute("select iii._sweep()").fetchone()[0])["notes"] == []
            )
    db.until_drained()
