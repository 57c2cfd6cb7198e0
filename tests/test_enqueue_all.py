"""`enqueue_all`: calls of any tasks and options, all or none."""

import asyncio
import random
import tracemalloc
from contextlib import nullcontext

import pytest

from iii_pgqueue import InvalidInput, UnknownQueue
from iii_pgqueue.testing import drain


@pytest.fixture
def tasks(iii, db):
    db.declare(ordered={"type": "fifo", "message_group_field": "g"})

    @iii.task("double")
    def double(n: int, text: str = "") -> int:
        return n * 2

    @iii.function("echo", queue="ordered")
    def echo(payload):
        return payload

    return double, echo


@pytest.fixture(params=["its own", "the caller's", "autocommit"])
def connection(request, db):
    own = request.param == "its own"
    with nullcontext() if own else db.connect(autocommit=request.param == "autocommit") as made:
        yield made


def test_mixed_calls_get_their_receipts_in_order(iii, db, tasks, connection):
    double, echo = tasks
    rng, holders = random.Random(3), {"k0": double.using(dedupe_key="k0").enqueue(-1)}
    choices = [
        lambda n: double.bind(n),
        lambda n: double.using(priority=n % 3, metadata={"n": n}).bind(n),
        lambda n: double.using(dedupe_key=f"k{n % 7}").bind(n),
        lambda n: double.using(queue="ordered").using(queue="default", delay=60).bind(n),
        lambda n: echo.bind({"g": 1, "n": n, "text": 'a\n"\\'}),
    ]
    calls = [rng.choice(choices)(n) for n in range(1100)]
    receipts = iii.enqueue_all(iter(calls), connection=connection)
    if connection:
        connection.commit()
    query = "select id::text, function_id, payload, priority, metadata from iii.job_status"
    stored = {id: rest for id, *rest in db.rows(query)}
    assert stored.keys() == set(receipts)
    for call, receipt in zip(calls, receipts, strict=True):
        key = call.options.get("dedupe_key")
        if key in holders:
            assert receipt == holders[key]
            continue
        holders |= {key: receipt} if key else {}
        options = call.options.get("priority", 0), call.options.get("metadata")
        assert stored[receipt] == [call.function_id, call.payload, *options]


@pytest.mark.parametrize("before", [2, 700])
def test_one_refusal_adds_nothing(iii, db, tasks, connection, before):
    double, echo = tasks

    def calls(last):
        yield from (echo.bind({"g": n}) if n % 2 else double.bind(n) for n in range(before - 1))
        yield double.using(dedupe_key="k").bind(0)
        yield last()

    for last, kind, message in [
        (lambda: echo.bind({}), InvalidInput, "FIFO queue"),
        (lambda: double.using(queue="zzz").bind(1), UnknownQueue, "queue"),
        (lambda: double.bind("1"), InvalidInput, "task 'double': argument n"),
        (lambda: double, InvalidInput, "expected what `bind` returns, not Task"),
        (lambda: double.using(connection=object()).bind(1), InvalidInput, "all the calls must"),
    ]:
        with pytest.raises(kind, match=rf"^calls\[{before}\]: {message}"):
            iii.enqueue_all(calls(last), connection=connection)
    with pytest.raises(ZeroDivisionError):
        iii.enqueue_all(calls(lambda: 1 / 0), connection=connection)
    (kept,) = iii.enqueue_all([double.using(dedupe_key="k").bind(1)], connection=connection)
    if connection:
        connection.commit()
    assert db.column("select id::text from iii.job_status") == [kept]


def test_the_calls_own_connection_is_used(iii, db, tasks):
    with db.connect() as connection:
        ours = tasks[0].using(connection=connection)
        assert len(iii.enqueue_all(ours.bind(n) for n in range(3))) == 3
        connection.rollback()
    assert db.count("iii.job_status") == 0
    assert iii.enqueue_all([]) == []


def test_a_fifo_group_keeps_the_order_of_calls_of_different_tasks(iii, tasks):
    double, echo = tasks
    other = iii.function("other", queue="ordered")(lambda payload: payload)
    calls = [[echo, other][n % 2].bind({"g": 1, "n": n}) for n in range(6)]
    calls.insert(3, double.bind(4))
    receipts = asyncio.run(iii.enqueue_all_async(calls))
    assert [job.result["n"] for job in drain(iii) if job.queue == "ordered"] == list(range(6))
    assert receipts[3].result() == 8


@pytest.mark.parametrize("mixed", [False, True])
def test_in_a_job_the_calls_commit_with_it(iii, db, tasks, mixed):
    double, echo = tasks

    @iii.task("fan", max_retries=1)
    def fan(fail: bool) -> list[str]:
        more = [echo.bind({"g": 1}), *[double.using(dedupe_key="k").bind(2)] * 2]
        receipts = iii.enqueue_all([double.bind(1), double.bind(2), *(more if mixed else [])])
        assert not fail
        return receipts

    fan.enqueue(True)
    parent = fan.enqueue(False)
    iii.run(burst=True)
    children = db.rows(
        "select id::text, parent_id::text from iii.job_status where parent_id is not null"
    )
    assert set(children) == {(receipt, parent) for receipt in parent.result()}
    assert len(children) == (4 if mixed else 2)


def test_the_calls_are_not_all_in_memory_at_once(iii, tasks):
    calls = (tasks[0].using(priority=n % 2).bind(n, "x" * 200_000) for n in range(400))
    tracemalloc.start()
    try:
        assert len(iii.enqueue_all(calls)) == 400
        assert tracemalloc.get_traced_memory()[1] < 50 * 2**20  # they have 80 MB in all
    finally:
        tracemalloc.stop()
