"""A task's own retry options, which hold however its attempts end."""

from datetime import timedelta

import pytest

from iii_pgqueue import InvalidInput, JobRecord, current_job, register_worker
from iii_pgqueue.testing import drain

HANDLERS = """
    @iii.task("report", queue="reports")
    def report(job: JobRecord) -> list:
        return [job.id, job.status, job.attempt, job.last_error]

    options = dict(queue="q", max_retries=2, backoff=0, retry_on=OSError, on_dead=report)

    @iii.task("fail", **options)
    def fail(g: str):
        raise ConnectionError("down")

    @iii.task("bug", **options)
    def bug(g: str):
        raise KeyError("typo")

    @iii.task("unfit", **options)
    def unfit(g: int): ...

    @iii.task("hang", timeout=0.1, **options)
    async def hang(g: str):
        await asyncio.Event().wait()

    @iii.function("crash", **options)
    def crash(_):
        os._exit(1)
"""


def test_they_hold_for_failures_timeouts_and_crashes(iii, db, project):
    # With the queue's own settings, the burst would outlast the test.
    fifo = {"type": "fifo", "message_group_field": "g", "concurrency": 1}
    db.declare(q=fifo | {"max_retries": 9, "backoff_ms": 600_000}, reports={})
    project.write(HANDLERS)
    endings = {
        "fail": (2, "down"),
        "bug": (1, "typo"),
        "unfit": (1, "stored argument g"),
        "hang": (2, "timed out"),
        "crash": (2, "process died"),
    }
    made = {iii.enqueue(name, {"g": name}, queue="q"): each for name, each in endings.items()}
    project.burst()

    reports = db.column("select result from iii.job_status where queue = 'reports'")
    assert sorted(report[0] for report in reports) == sorted(made)
    for receipt, status, _, error in reports:
        spent = [each for each in db.outcomes(receipt) if each != "interrupted"]
        assert (status, len(spent)) == ("dead", made[receipt][0]), (error, db.outcomes(receipt))
        assert made[receipt][1] in error


def test_backoff_gives_the_wait(iii, db):
    db.declare(default={"max_retries": 1})
    asked = []

    def backoff(attempt, error):
        asked.append((attempt, str(error)))
        return timedelta(hours=5)

    def fail():
        raise RuntimeError("no")

    waits = []
    for id, option in [("fixed", timedelta(minutes=10)), ("computed", backoff)]:
        receipt = iii.task(id, max_retries=2, backoff=option)(fail).enqueue()
        with pytest.raises(RuntimeError):
            drain(iii)
        job = iii.job(receipt)
        waits.append((job.run_at - job.enqueued_at).total_seconds())
    assert waits == pytest.approx([600, 18_000], rel=0.25)  # the queue adds jitter
    assert asked == [(1, "no")]


def test_on_dead_may_be_given_in_each_way(iii):
    heard = {}

    @iii.task
    def whole(job):
        heard["task"] = job["payload"]

    @iii.task
    def fields(payload: dict[str, int], last_error: str):
        heard["fields"] = payload, last_error

    @iii.function("function")
    def function(job):
        heard.setdefault("function", []).append(job["status"])

    def unregistered(job: JobRecord):
        heard["def"] = job.payload

    def fail(n: int):
        raise RuntimeError("no")

    for n, on_dead in enumerate([whole, fields, function, "function", unregistered]):
        iii.task(f"t{n}", max_retries=1, on_dead=on_dead)(fail).enqueue(n)
    drain(iii, raise_errors=False)
    assert heard == {
        "task": {"n": 0},
        "fields": ({"n": 1}, "RuntimeError: no"),
        "function": ["dead", "dead"],
        "def": {"n": 4},
    }


def test_on_dead_rebuilds_the_record_of_a_job_that_had_children(iii):
    heard = []

    @iii.task
    def report(job: JobRecord):
        heard.append(job)

    @iii.task(max_retries=1)
    def child():
        raise RuntimeError("no")

    @iii.task(on_dead=report)
    def parent():
        current_job().call("child", child.bind())

    receipt = parent.enqueue()
    drain(iii, raise_errors=False)
    assert heard == [iii.job(receipt)]
    assert heard[0].awaited.dead == 1


def test_bad_options_are_refused_when_they_are_declared():
    iii = register_worker()

    @iii.task
    def two(invoice: int, amount: int): ...

    async def later(attempt, error): ...

    for options, message in [
        ({"max_retries": -1}, "max_retries must be a whole number"),
        ({"max_retries": True}, "max_retries must be a whole number"),
        ({"backoff": "5"}, "backoff must be seconds"),
        ({"backoff": lambda attempt: 1}, r"must take \(attempt, error\)"),
        ({"backoff": later}, "not an `async def`"),
        ({"retry_on": OSError()}, "retry_on takes exception classes"),
        ({"retry_on": [OSError, "KeyError"]}, "retry_on takes exception classes"),
        ({"on_dead": lambda job: 1}, "on_dead must be"),
        ({"on_dead": two}, "give it one parameter"),
        ({"on_dead": two.using(delay=1)}, "no enqueue option but queue"),
        ({"timeout": 0}, "timeout must be above 0"),
    ]:
        for register in (iii.task, iii.function):
            with pytest.raises(InvalidInput, match=message):
                register("f", **options)
    with pytest.raises(TypeError, match=r"'autoretry_for' is not an option.*retry_on"):
        iii.task(autoretry_for=(OSError,))
