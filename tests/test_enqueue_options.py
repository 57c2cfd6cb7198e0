"""`dedupe_until`, `debounce` and `expires_in`, and whose a dedupe key is."""

from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from threading import Event

import psycopg
import pytest

from iii_pgqueue import InvalidInput, current_job
from iii_pgqueue.testing import drain
from support import eventually


@pytest.fixture
def echo(iii):
    return iii.register_function("echo", lambda payload: payload)


def make_overdue(db, receipt):
    db.rows("update iii._jobs set expires_at = now() where id = %s and expires_at > now()", receipt)


def test_a_key_belongs_to_a_function(iii, echo):
    other = iii.register_function("other", lambda payload: -payload)
    first, second = echo.enqueue(1, dedupe_key="k"), other.enqueue(2, dedupe_key="k")
    assert (echo.enqueue(3, dedupe_key="k"), other.enqueue(4, dedupe_key="k")) == (first, second)
    drain(iii)
    assert (iii.wait(first), iii.wait(second)) == (1, -2)


@pytest.mark.parametrize("ending", ["completed", "dead", "cancelled"])
def test_a_key_can_be_held_until_its_job_ends(iii, db, kind, ending):
    db.declare(q=kind | {"max_retries": 2, "backoff_ms": 3_600_000})
    started, go = Event(), Event()

    @iii.function("f", queue="q")
    def f(_):
        if not started.is_set() or ending == "dead":
            started.set()
            go.wait(30)
            raise ValueError

    def add(**options):
        return f.enqueue({"g": 1}, dedupe_key="k", **options)

    first = add()
    assert add(dedupe_until="finished") == first
    iii.start()
    assert started.wait(30)
    assert add() == first
    go.set()
    db.until(first, "retrying")
    assert add() == first
    if ending == "cancelled":
        iii.cancel(first)
    else:
        db.rows("update iii._jobs set run_at = clock_timestamp()")
    db.until(first, ending)
    assert db.count("iii._dedupe") == db.count("iii._unstarted") == 0
    assert add(delay=3600) != first


def test_a_debounce_replaces_the_payload_and_starts_the_wait_again(iii, db, echo):
    options = {"dedupe_key": "k", "debounce": 600, "debounce_max": timedelta(hours=1)}
    first = echo.enqueue(1, expires_in=60, **options)
    due = iii.job(first).run_at
    assert echo.enqueue(2, metadata={"n": 2}, **options) == first
    job = iii.job(first)
    assert (job.status, job.payload, job.metadata) == ("scheduled", 2, {"n": 2})
    assert job.run_at > due
    assert db.value("select expires_at - run_at from iii._jobs") == timedelta(seconds=60)

    db.rows("update iii._jobs set enqueued_at = enqueued_at - interval '55 minutes'")
    assert echo.enqueue(3, **options) == first
    assert iii.job(first).run_at - iii.job(first).enqueued_at == timedelta(hours=1)
    db.rows("update iii._jobs set enqueued_at = enqueued_at - interval '10 minutes'")
    assert echo.enqueue(4, **options) == first
    due = iii.job(first).run_at
    assert echo.enqueue(5, **options) == first
    assert iii.job(first).run_at == due
    drain(iii)
    assert iii.wait(first, 0) == 5
    assert echo.enqueue(6, **options) != first


def test_overlapping_duplicates_cannot_hold_a_job_past_debounce_max(iii, db, echo):
    options = {"dedupe_key": "k", "debounce": 0, "debounce_max": 0}
    first = echo.enqueue(1, **options)
    with db.connect() as early, db.connect() as late:
        assert echo.enqueue(2, connection=early, **options) == first
        second = echo.enqueue(3, connection=late, **options)
        early.commit()
        late.commit()
        assert echo.enqueue(4, connection=early, **options) == second
        drain(iii)
        assert iii.wait(first, 0) == 2
    drain(iii)
    assert iii.wait(second, 0) == 4


def test_the_last_debounced_payload_always_runs(iii, db, echo):
    iii.start()

    def produce(key):
        made = [echo.enqueue(n, dedupe_key=key, debounce=0.002) for n in range(60)]
        return iii.wait(made[-1], 30)

    with ThreadPoolExecutor(3) as threads:
        assert list(threads.map(produce, "abc")) == [59] * 3


def test_a_fifo_queue_refuses_a_debounce(db, echo):
    db.declare(q={"type": "fifo", "message_group_field": "g"})
    with pytest.raises(InvalidInput, match="FIFO, and debounce would reorder"):
        echo.enqueue({"g": 1}, queue="q", dedupe_key="k", debounce=1)
    assert db.count("iii._dedupe") == 0


def test_an_expired_job_never_starts_and_its_group_goes_on(iii, db, kind):
    db.declare(q=kind)
    ran = []
    f = iii.function("f", queue="q")(lambda payload: ran.append(payload["n"]))
    made = [f.enqueue({"g": 1, "n": n}, expires_in=3600) for n in range(4)]
    make_overdue(db, made[0])
    make_overdue(db, made[2])
    iii.run(burst=True)
    assert sorted(ran) == [1, 3]
    job = iii.job(made[0])
    assert (job.status, job.last_error, job.attempt) == ("cancelled", "expired", 0)


def test_expiry_counts_from_when_the_job_is_due(db, echo):
    echo.enqueue_many([1], delay=3600, expires_in=5)
    assert db.value("select expires_at - run_at from iii._jobs") == timedelta(seconds=5)


def test_a_job_that_has_started_does_not_expire(iii, db):
    db.declare(default={"backoff_ms": 0})

    @iii.function("f")
    def f(_):
        make_overdue(db, receipt)
        return 1 / (iii.job(receipt).attempt - 1)

    receipt = f.enqueue(None, expires_in=3600)
    iii.start()
    eventually(lambda: iii.job(receipt).finished_at)
    assert db.outcomes(receipt) == ["failed", "completed"]


def test_an_expired_job_swallows_no_duplicate(iii, db, echo):
    first = echo.enqueue(1, dedupe_key="k", expires_in=3600)
    make_overdue(db, first)
    second = echo.enqueue(2, dedupe_key="k")
    drain(iii)
    assert (db.status(first), iii.wait(second, 0)) == ("cancelled", 2)


def test_an_expired_child_fails_its_parent_and_a_waiting_parent_keeps_its_key(iii, db):
    child = iii.function("child", queue="q")(lambda payload: payload)
    db.declare(q={})
    db.rows("update iii.queues set paused = true where name = 'q'")

    @iii.function("parent")
    def parent(_):
        current_job().call("c", child.using(expires_in=3600).bind(1))

    receipt = parent.enqueue(None, dedupe_key="k", dedupe_until="finished", expires_in=3600)
    drain(iii)
    assert (db.status(receipt), parent.enqueue(None, dedupe_key="k")) == ("suspended", receipt)
    db.rows("update iii._jobs set expires_at = now() where expires_at is not null")
    db.rows("select iii._run_timers('{}')")
    drain(iii, raise_errors=False)
    assert db.status(receipt) == "dead"
    assert "expired" in iii.job(receipt).last_error


def test_a_job_ends_without_waiting_for_an_open_duplicate(iii, db):
    started, go = Event(), Event()
    f = iii.function("f")(lambda _: started.set() or go.wait(30))
    first = f.enqueue(None, dedupe_key="k", dedupe_until="finished")
    iii.start()
    assert started.wait(30)
    with db.connect() as connection:
        assert f.enqueue(None, dedupe_key="k", connection=connection) == first
        connection.execute("select from iii._dedupe for update")
        go.set()
        iii.wait(first, 30)
    assert f.enqueue(None, dedupe_key="k") != first


def test_a_debounce_works_on_a_queue_with_groups(iii, db):
    db.declare(q={"message_group_field": "g", "group_concurrency": 1})
    f = iii.function("f", queue="q")(lambda payload: payload["n"])
    first = f.enqueue({"g": 1, "n": 1}, dedupe_key="k", debounce=3600)
    other = f.enqueue({"g": 1, "n": 0})
    iii.start()
    assert (iii.wait(other, 30), db.status(first)) == (0, "scheduled")
    assert f.enqueue({"g": 1, "n": 2}, dedupe_key="k", debounce=0.01) == first
    assert iii.wait(first, 30) == 2


KEY, SECOND = {"dedupe_key": "k"}, timedelta(seconds=1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dedupe_until": "finished"}, "dedupe_until needs a dedupe_key"),
        (KEY | {"dedupe_until": "done"}, "must be 'started' or 'finished'"),
        (KEY | {"dedupe_until": "finished", "dedupe_for": SECOND}, "not both"),
        ({"debounce": SECOND}, "debounce needs a dedupe_key"),
        (KEY | {"debounce": -SECOND}, "debounce must be from 0"),
        (KEY | {"debounce": SECOND, "delay": SECOND}, "can't be combined"),
        (KEY | {"debounce": SECOND, "dedupe_for": SECOND}, "can't be combined"),
        (KEY | {"debounce_max": SECOND}, "debounce_max needs a debounce"),
        (KEY | {"debounce": 2 * SECOND, "debounce_max": SECOND}, "debounce_max must be"),
        ({"expires_in": 0 * SECOND}, "expires_in must be over 0"),
    ],
)
def test_python_and_sql_refuse_the_same_options(db, echo, options, message):
    with pytest.raises(InvalidInput, match=message):
        echo.enqueue(1, **options)
    named = ", ".join(f"{name} => %s" for name in options)
    with pytest.raises(psycopg.errors.InvalidParameterValue, match=message):
        db.rows(f"select iii.enqueue('default', 'echo', '1', {named})", *options.values())


def test_sql_and_the_command_take_the_options(db, project):
    flags = "--dedupe-until finished --debounce 60 --debounce-max 90 --expires-in 5 --dedupe-key k"
    first = project.run("enqueue", "default", "f", "1", *flags.split()).stdout.strip()
    stored = "select payload, j.expires_at - run_at, until_finished from iii._jobs j, iii._dedupe"
    assert db.rows(stored) == [(1, 5 * SECOND, True)]
    again = db.value(
        """select iii.enqueue('default', 'f', '2', dedupe_key => 'k', dedupe_until => 'finished',
                              debounce => '1 min', debounce_max => '90 s', expires_in => '7 s')"""
    )
    assert (str(again), db.rows(stored)) == (first, [(2, 7 * SECOND, True)])


def test_a_file_of_indented_json_is_refused_with_its_cause(db, project):
    done = project.run("enqueue", "default", "f", "--file", "-", input='[\n  {"a": 1}\n]\n')
    assert "one whole payload on each line" in done.stderr
    assert (done.returncode, db.count("iii.job_status")) == (1, 0)
