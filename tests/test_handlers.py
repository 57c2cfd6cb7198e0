"""Handlers, from enqueue to result."""

import asyncio
import contextvars
import logging
import sys
import threading
from datetime import UTC, datetime

import pytest

from iii_pgqueue import (
    IIIError,
    InvalidInput,
    JobFailed,
    Logger,
    Reject,
    UnknownQueue,
    current_job,
)
from support import eventually


def test_a_job_runs_and_its_record_tells_of_it(iii, db):
    @iii.function("double")
    def double(payload):
        job = current_job()
        return [payload * 2, job.id, job.queue, job.function_id, job.attempt, job.metadata]

    receipt = double.enqueue(21, metadata={"by": "test"})
    assert iii.job(receipt).status == "queued"
    iii.run(burst=True)

    job = iii.job(receipt)
    assert job.result == [42, receipt, "default", "double", 1, {"by": "test"}]
    assert (job.status, job.payload, job.attempt) == ("completed", 21, 1)
    assert job.enqueued_at <= job.started_at <= job.finished_at <= datetime.now(UTC)
    assert db.outcomes(receipt) == ["completed"]
    assert db.count("iii.workers") == 0


def test_async_handlers_run_side_by_side(iii):
    barrier = asyncio.Barrier(10)

    @iii.function("meet")
    async def meet(n):
        await barrier.wait()
        await iii.state.set_async("met", n, True)
        return n

    async def main():
        receipts = await meet.enqueue_many_async(range(10))
        return [await iii.wait_async(receipt, 30) for receipt in receipts]

    iii.start()
    assert asyncio.run(main()) == list(range(10))
    assert iii.state.list("met") == [True] * 10


def test_the_twins_do_what_the_plain_calls_do(iii):
    async def main():
        receipt = await iii.enqueue_async("f", 1, queue="default")
        assert await iii.cancel_async(receipt)
        assert (await iii.job_async(receipt)).status == "cancelled"
        await iii.state.set_async("s", "a", 1)
        await iii.state.set_async("gone", "a", 1)
        await iii.state.delete_async("gone", "a")
        return await iii.state.list_async("s"), await iii.state.scopes_async()

    assert asyncio.run(main()) == ([1], ["s"])


def test_sync_handlers_run_side_by_side(iii):
    barrier = threading.Barrier(10, timeout=30)
    meet = iii.register_function("meet", lambda _: barrier.wait())
    receipts = meet.enqueue_many([None] * 10)
    iii.run(burst=True)
    assert sorted(map(iii.wait, receipts)) == list(range(10))


def test_a_function_stays_callable(iii):
    @iii.function("add")
    def add(pair):
        """Adds."""
        return sum(pair)

    assert (add([1, 2]), add.__name__, add.__doc__) == (3, "add", "Adds.")


def test_a_plain_wrapper_of_an_async_function_is_awaited(iii):
    async def inner(payload):
        await asyncio.sleep(0)
        await iii.state.set_async("s", "k", payload)
        return current_job().attempt

    receipt = iii.register_function("wrapped", lambda payload: inner(payload)).enqueue(5)
    iii.run(burst=True)
    assert (iii.wait(receipt), iii.state.get("s", "k")) == (1, 5)


def test_retries_back_off_and_end_in_the_dead_letters(iii, db):
    db.declare(q={"max_retries": 3, "backoff_ms": 50, "backoff_multiplier": 3})

    @iii.function("fail", queue="q")
    def fail(_):
        raise ValueError(f"attempt {current_job().attempt}")

    receipt = fail.enqueue({"n": 1})
    iii.run(burst=True)

    with pytest.raises(JobFailed, match="is dead: ValueError: attempt 3"):
        iii.wait(receipt)
    assert db.rows("select id::text, attempt, payload from iii.dead_letters") == [
        (receipt, 3, {"n": 1})
    ]
    waits = db.column(
        "select extract(epoch from started_at - lag(finished_at) over (order by attempt))"
        " from iii.attempts order by attempt"
    )
    assert waits[1] >= 0.05 and waits[2] >= 0.15
    assert "in fail\n" in db.value("select error from iii.attempts where attempt = 1")


@pytest.mark.parametrize("max_retries", [0, 1])
def test_a_job_runs_at_least_once(iii, db, max_retries):
    db.declare(default={"max_retries": max_retries})
    receipt = iii.register_function("fail", lambda _: 1 / 0).enqueue(None)
    iii.run(burst=True)
    assert db.outcomes(receipt) == ["failed"]


def test_the_wait_is_capped_after_1100_attempts(iii, db):
    year = 365 * 86_400_000
    db.declare(default={"max_retries": 2000, "max_backoff_ms": 60_000, "timeout_ms": year})
    receipt = iii.register_function("fail", lambda _: 1 / 0).enqueue(None)
    db.rows("update iii._jobs set attempt = 1099")
    iii.start()
    eventually(lambda: iii.job(receipt).last_error)
    job = iii.job(receipt)
    assert job.attempt == 1100
    assert 50 < (job.run_at - job.started_at).total_seconds() < 70


def test_reject_skips_the_retries(iii, db):
    @iii.function("picky")
    def picky(_):
        raise Reject("no such account")

    receipt = picky.enqueue(None)
    iii.run(burst=True)
    assert db.outcomes(receipt) == ["rejected"]
    assert iii.job(receipt).last_error == "no such account"


class Unprintable(Exception):
    def __str__(self):
        raise RuntimeError


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (ValueError("a\0b"), "ValueError: a\\x00b"),
        (ValueError("a\ud800b"), "ValueError: a\\ud800b"),
        (ValueError("x" * 10_000_000), "characters cut"),
        (Unprintable(), "Unprintable: <its __str__ raised>"),
        (SystemExit(3), "SystemExit: 3"),
        (KeyboardInterrupt(), "KeyboardInterrupt"),
        (asyncio.CancelledError(), "CancelledError"),
        (StopIteration("early"), "StopIteration"),
    ],
    ids=lambda value: type(value).__name__,
)
@pytest.mark.parametrize("style", ["sync", "async"])
def test_any_error_is_recorded_and_retried(iii, db, error, expected, style):
    db.declare(default={"backoff_ms": 0})

    def once(_):
        if current_job().attempt == 1:
            raise error

    async def once_async(payload):
        once(payload)

    receipt = iii.register_function("f", once if style == "sync" else once_async).enqueue(None)
    iii.run(burst=True)
    assert db.outcomes(receipt) == ["failed", "completed"]
    assert expected in iii.job(receipt).last_error
    assert db.value("select max(length(error)) from iii.attempts") < 25_000


@pytest.mark.parametrize(("bad", "cause"), [({1}, "type set"), (float("nan"), "NaN")])
def test_a_result_that_is_not_json_fails_only_its_own_job(iii, db, bad, cause):
    db.declare(default={"max_retries": 1})
    receipts = iii.register_function("f", lambda n: bad if n == 3 else n).enqueue_many(range(8))
    iii.run(burst=True)
    job = iii.job(receipts.pop(3))
    assert job.status == "dead"
    assert "the handler's result is not JSON" in job.last_error and cause in job.last_error
    assert list(map(iii.wait, receipts)) == [0, 1, 2, 4, 5, 6, 7]


def test_a_payload_that_python_cannot_read_fails_only_its_own_job(iii, db):
    db.declare(default={"max_retries": 1})
    echo = iii.register_function("echo", lambda payload: payload)
    before = echo.enqueue(1)
    bad = db.value("""select iii.enqueue('default', 'echo', '{"n": 1e5000}')""")
    after = echo.enqueue(2)
    iii.run(burst=True)
    assert (iii.wait(before), db.status(bad), iii.wait(after)) == (1, "dead", 2)
    assert "payload can't be read" in db.value("select last_error from iii.dead_letters")


def test_everything_works_with_sequences_past_32_bits(iii, db):
    for name in db.column("select sequencename from pg_sequences where schemaname = 'iii'"):
        db.rows(f"alter sequence iii.{name} restart 3000000000")
    db.declare(q={"type": "fifo"})
    seen = []
    iii.function("f", queue="q")(seen.append).enqueue_many(range(20))
    iii.run(burst=True)
    assert seen == list(range(20))


@pytest.mark.parametrize("name", ["q" * 200, 'it\'s "100%" :a $1 {b} \\ \t\n 🎉', "é" * 256])
def test_any_name_works_up_to_the_limit(iii, db, name):
    db.declare(**{name: {"type": "fifo", "message_group_field": name}})

    @iii.function(name, queue=name)
    def handler(payload):
        iii.state.set(name, name, payload)
        if payload.pop("again", False):
            return handler.enqueue(payload)
        return None

    iii.start()
    child = iii.wait(handler.enqueue({name: name, "again": True}, dedupe_key=name), 30)
    iii.wait(child, 30)
    assert iii.job(child).group_key == name
    assert iii.state.get(name, name) == {name: name}


def test_a_function_registered_after_the_start_is_taken_up(iii):
    receipt = iii.enqueue("late", 1, queue="default")
    iii.start()
    iii.wait(iii.register_function("other", str).enqueue(2), 30)
    assert iii.job(receipt).attempt == 0
    iii.register_function("late", str)
    assert iii.wait(receipt, 30) == "1"


def test_a_queue_added_after_the_start_is_served(iii, db):
    iii.register_function("f", str)
    iii.start()
    db.declare(new={})
    assert iii.wait(iii.enqueue("f", 1, queue="new"), 30) == "1"


def test_a_worker_for_an_undeclared_queue_does_not_start(iii, db):
    with pytest.raises(UnknownQueue, match='"emial" is not declared'):
        iii.run(["emial"])
    assert db.count("iii.workers") == 0


def test_one_id_cannot_name_two_functions(iii):
    iii.register_function("f", str)
    with pytest.raises(InvalidInput, match="already registered"):
        iii.register_function("f", repr)


def test_wait_times_out_and_refuses_an_uncommitted_child(iii, db):
    db.declare(default={"max_retries": 1})

    @iii.function("parent")
    def parent(_):
        iii.wait(iii.enqueue("nobody", None, queue="default"))

    receipt = parent.enqueue(None)
    with pytest.raises(TimeoutError, match="still queued"):
        iii.wait(receipt, 0.05)
    iii.run(burst=True)
    assert "can't be awaited by the handler" in iii.job(receipt).last_error


def test_there_is_no_current_job_outside_a_handler():
    with pytest.raises(IIIError, match="no current job"):
        current_job()


def test_the_logger_names_the_job(iii, caplog):
    caplog.set_level(logging.INFO)
    receipt = iii.register_function("f", lambda _: Logger().info("100% done", {"a": 1})).enqueue(0)
    iii.run(burst=True)
    (record,) = (each for each in caplog.records if each.name == "iii_pgqueue.job")
    assert record.getMessage() == f"100% done job_id={receipt} function_id=f"
    assert record.data == {"a": 1}
    assert (record.job_id, record.queue, record.function_id) == (receipt, "default", "f")
    assert record.attempt == 1


@pytest.mark.parametrize("style", ["sync", "async"])
def test_no_context_variable_leaks_between_jobs(iii, db, style):
    db.declare(default={"concurrency": 1})
    variable = contextvars.ContextVar("tenant", default=None)
    variable.set("the worker's")

    def swap(value):
        before = variable.get()
        variable.set(value)
        return before

    async def swap_async(value):
        return swap(value)

    handler = iii.register_function("f", swap if style == "sync" else swap_async)
    receipts = handler.enqueue_many("abc" for _ in range(5))
    iii.run(burst=True)
    assert list(map(iii.wait, receipts)) == [None] * 5


def test_hooks_carry_metadata_and_cannot_swallow_an_error(iii, db):
    db.declare(default={"max_retries": 1})
    events = []

    @iii.on_enqueue
    def stamp(request):
        request.metadata["from"] = f"{request.queue} {request.function_id} {request.payload}"

    @iii.around_job
    def outer(job):
        events.append(job.metadata["from"])
        try:
            yield
        except ZeroDivisionError:
            events.append("outer saw it")
        else:
            events.append("outer done")

    @iii.around_job
    def inner(job):
        try:
            yield
        except ZeroDivisionError:
            events.append("inner saw it")

    divide = iii.register_function("divide", lambda n: 1 / n)
    for n, status, ending in [(1, "completed", []), (0, "dead", ["inner saw it"])]:
        events.clear()
        receipt = divide.enqueue(n)
        iii.run(burst=True)
        assert db.status(receipt) == status
        assert events == [f"default divide {n}", *ending, "outer done" if n else "outer saw it"]


def test_importing_the_package_loads_no_framework(project):
    code = "import sys, iii_pgqueue; print(*sys.modules)"
    process = project.spawn([sys.executable, "-c", code])
    process.wait()
    loaded = {name.partition(".")[0] for name in process.log.read_text().split()}
    assert "psycopg" in loaded
    assert not loaded & {"sqlalchemy", "alembic", "django", "flask", "click", "rich"}
