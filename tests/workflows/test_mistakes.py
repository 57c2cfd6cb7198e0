"""A mistake in a workflow is loud the first time that the code runs."""

import asyncio
from contextlib import suppress
from datetime import datetime

import pytest

from iii_pgqueue import InitOptions, current_job, register_worker
from iii_pgqueue.attempt import waits
from workflows.effects import insert

PENDING = {
    "a state write": lambda iii: iii.state.set("s", "k", 1),
    "an increment": lambda iii: iii.state.increment("s", "k"),
    "an enqueue": lambda iii: iii.enqueue("email", None, queue="default"),
    "a row": lambda iii: insert("pending"),
    "a key's lock": lambda iii: iii.state.get("s", "k", lock=True),
    "an advisory lock": lambda iii: current_job().connection.execute(
        "select pg_advisory_xact_lock(1)"
    ),
    "a table's lock": lambda iii: current_job().connection.execute("lock rows in share mode"),
}


@pytest.mark.parametrize("effect", PENDING)
def test_a_wait_with_effects_pending(iii, db, rows, dies_at_once, effect):
    def handler(_):
        PENDING[effect](iii)
        current_job().sleep("nap", 0)

    assert "make them in a job.once(...) step" in dies_at_once(handler)
    assert (rows(), db.count("iii.state"), db.count("iii.job_status")) == ([], 0, 1)


def test_even_if_the_job_would_not_have_had_to_wait(iii, db):
    @iii.function("f")
    def handler(_):
        iii.state.set("s", "k", 1)
        current_job().wait_for("go")

    receipt = handler.enqueue(None)
    iii.signal(receipt, "go")
    iii.run(burst=True)
    assert db.outcomes(receipt) == ["rejected"]


def test_reads_and_progress_are_not_pending(iii):
    @iii.function("f")
    def handler(_):
        job = current_job()
        job.connection.execute("select * from rows")
        iii.state.get("s", "k")
        job.progress(1)
        job.sleep("nap", 0)
        return "done"

    receipt = handler.enqueue(None)
    iii.run(burst=True)
    assert iii.wait(receipt, 0) == "done"


@pytest.mark.parametrize("own", ["a state write", "a row"])
@pytest.mark.parametrize("earlier", ["an enqueue", "a key's lock", "an advisory lock"])
def test_a_step_with_effects_after_pending_ones(iii, rows, dies_at_once, earlier, own):
    def handler(_):
        PENDING[earlier](iii)
        with suppress(Exception):
            current_job().once("s", lambda: PENDING[own](iii))

    error = dies_at_once(handler)
    assert "earlier ones are pending" in error and "had begun" in error
    assert rows() == []


def test_nested_steps_with_effects(dies_at_once):
    def handler(_):
        job = current_job()
        job.once("outer", lambda: job.once("inner", lambda: insert("a")))

    assert "nests with step 'outer'" in dies_at_once(handler)


def test_overlapping_steps_with_effects(iii, dies_at_once):
    async def write():
        await asyncio.sleep(0.01)
        iii.state.set("s", "k", 1)

    async def handler(_):
        job = current_job()
        await asyncio.gather(job.once_async("a", write), job.once_async("b", write))

    assert "overlaps" in dies_at_once(handler)


@pytest.mark.parametrize("inside", ["step", "wait"])
def test_inside_a_savepoint_block(dies_at_once, inside):
    def handler(_):
        job = current_job()
        with job.connection.transaction():
            job.once("s", lambda: insert("a")) if inside == "step" else job.sleep("s", 0)

    assert "inside a `connection.transaction()` block" in dies_at_once(handler)


def test_one_name_twice(dies_at_once):
    def handler(_):
        return [current_job().once("charge", lambda n=n: n) for n in (1, 2, 3)]

    assert "'charge' is used twice" in dies_at_once(handler)


def test_a_wait_inside_a_step(dies_at_once):
    def handler(_):
        current_job().once("s", lambda: current_job().sleep("nap", 0))

    assert "inside step 's'" in dies_at_once(handler)


@pytest.mark.parametrize("second", ["sleep_async", "wait_for_async"])
def test_two_waits_at_once(dies_at_once, second):
    async def handler(_):
        job = current_job()
        await asyncio.gather(job.sleep_async("a", 1), getattr(job, second)("b", 1))

    assert "use job.gather" in dies_at_once(handler)


def test_a_swallowed_wait(dies_at_once):
    def handler(_):
        with suppress(BaseException):
            current_job().sleep("nap", 0)

    assert "caught the exception that suspends it" in dies_at_once(handler)


def test_a_run_that_takes_another_branch_until_it_is_redriven(iii, db, dies_at_once):
    runs = []

    def handler(_):
        runs.append(1)
        if len(runs) == 1:
            current_job().sleep("nap", 0)

    assert "without reaching the wait 'nap'" in dies_at_once(handler)
    iii.trigger({"function_id": "iii::queue::redrive", "payload": {"queue": "default"}})
    iii.run(burst=True)
    assert db.column("select status from iii.job_status") == ["completed"]


def test_a_child_in_the_fifo_group_of_an_ancestor(iii, db):
    db.declare(lane={"type": "fifo", "message_group_field": "g"})
    leaf = iii.function("leaf", "lane")(lambda _: None)
    middle = iii.function("middle")(lambda g: current_job().call("c", leaf.bind({"g": g})))
    top = iii.function("top", "lane")(lambda p: current_job().call("c", middle.bind(p["child"])))
    stuck, fine = top.enqueue_many([{"g": 1, "child": 1}, {"g": 2, "child": 3}])
    iii.run(burst=True)
    assert (db.status(stuck), db.status(fine)) == ("dead", "completed")
    error = db.value("select last_error from iii.dead_letters where function_id = 'middle'")
    assert f"which job {stuck} holds" in error


@pytest.mark.parametrize("option", ["dedupe_key", "connection"])
def test_a_child_with_a_dedupe_key_or_a_connection(iii, dies_at_once, option):
    child = iii.function("child")(lambda _: None)
    error = dies_at_once(lambda _: current_job().call("c", child.using(**{option: "x"}).bind(1)))
    assert option.replace("_", " ") in error.replace("_", " ")


def test_a_wait_under_immediate_state(db):
    iii = register_worker(db.url, InitOptions(state="immediate", config={}))
    receipt = iii.function("f")(lambda _: current_job().sleep("nap", 0)).enqueue(None)
    iii.run(burst=True)
    assert (db.outcomes(receipt), 'state="immediate"' in iii.job(receipt).last_error) == (
        ["rejected"],
        True,
    )


def test_an_endless_gather_is_refused(iii, dies_at_once, monkeypatch):
    monkeypatch.setattr(waits, "MAX_CHILDREN", 1000)
    child = iii.function("child")(lambda _: None)
    endless = (child.bind(n) for n in range(10**12))
    assert "takes 1,000 calls" in dies_at_once(lambda _: current_job().gather("all", endless))


def test_too_many_steps(dies_at_once, monkeypatch):
    monkeypatch.setattr(waits, "MAX_STEPS", 5)

    def handler(_):
        while True:
            current_job().sleep("again", 0)

    assert "may have 5 steps" in dies_at_once(handler)


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (lambda job: job.once("charge", object), "the result of step 'charge'"),
        (lambda job: job.once("charge", 7), "put `lambda:` before the call"),
        (
            lambda job: job.sleep("nap", datetime.fromisoformat("2030-01-01")),
            "must have a time zone",
        ),
        (lambda job: job.gather("all", range(1_000_001)), "1,000,000 calls"),
    ],
)
def test_what_no_retry_could_mend(dies_at_once, mistake, words):
    assert words in dies_at_once(lambda _: mistake(current_job()))
