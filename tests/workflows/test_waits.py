"""`call`, `gather`, `sleep` and `wait_for`, on real workers."""

import asyncio
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from decimal import Decimal

import pytest

from iii_pgqueue import InvalidInput, JobFailed, Reject, WaitTimeout, current_job
from iii_pgqueue.db import jobs
from iii_pgqueue.sync_async import run
from support import eventually
from workflows.effects import insert


def resolve(iii, action, *receipts):
    return run(jobs.resolve_dead(iii.internals.router.pool, action, ids=receipts))


def children_of(db, receipt):
    return db.column("select id::text from iii.job_status where parent_id = %s order by 1", receipt)


@pytest.mark.parametrize("style", ["def", "async def"])
def test_a_parent_and_its_children_share_one_slot(iii, db, rows, style):
    db.declare(default={"concurrency": 1, "max_retries": 1})

    @iii.task("price")
    def price(n: int) -> Decimal:
        insert(f"child {n}")
        return Decimal(n) / 2

    def plain() -> Decimal:
        job = current_job()
        first = job.call("first", price.bind(1))
        assert job.gather("none", []) == []
        return first + sum(job.gather("rest", (price.bind(n) for n in (2, 3, 4))))

    async def awaited() -> Decimal:
        job = current_job()
        first = await job.call_async("first", price.bind(1))
        await job.sleep_async("nap", 0)
        return first + sum(await job.gather_async("rest", [price.bind(n) for n in (2, 3, 4)]))

    receipt = iii.task("total")(plain if style == "def" else awaited).enqueue()
    iii.run(burst=True)
    assert (receipt.result(0), len(rows())) == (Decimal(5), 4)
    assert (iii.job(receipt).awaited, db.outcomes(receipt)) == ((4, 4, 0, 0), ["completed"])
    assert db.count("iii.reruns") == 0


def test_a_large_gather_keeps_its_order_across_queues(iii, db):
    db.declare(
        default={"concurrency": 200}, other={"concurrency": 200}, home={"keep_completed_days": 0}
    )
    child = iii.function("child")(lambda payload: payload["n"])
    reads = []

    def calls():
        reads.append(1)
        for n in range(3000):
            yield child.using(queue="other" if n % 7 == 0 else "default").bind(
                {"n": n, "pad": "x" * 2000}
            )

    parent = iii.function("parent", "home")(lambda _: current_job().gather("all", calls()))
    receipt = parent.enqueue(None)
    iii.run(burst=True)
    assert (iii.wait(receipt, 0), reads) == (list(range(3000)), [1])


def test_a_childs_result_outlives_the_child(iii, db):
    child = iii.function("child")(lambda n: n)

    @iii.function("parent")
    def parent(_):
        got = current_job().call("c", child.bind(7))
        current_job().wait_for("go")
        return got

    receipt = parent.enqueue(None)
    iii.run(burst=True)
    db.rows("delete from iii._finished")
    iii.signal(receipt, "go")
    iii.run(burst=True)
    assert iii.wait(receipt, 0) == 7


def test_a_suspended_job_is_counted_and_a_burst_does_not_stay_for_it(iii, db):
    tomorrow = datetime.now(UTC) + timedelta(days=1)
    sleeper = iii.function("sleeper")(lambda _: current_job().sleep("nap", tomorrow)).enqueue(None)
    waiter = iii.function("waiter")(lambda _: current_job().wait_for("go")).enqueue(None)
    iii.run(burst=True)
    assert (iii.job(sleeper).status, iii.job(sleeper).run_at) == ("suspended", tomorrow)
    assert (iii.job(waiter).status, iii.job(waiter).attempt) == ("suspended", 0)
    assert db.rows("select suspended, scheduled from iii.queue_stats") == [(2, 0)]
    assert db.rows("select kind, status, deadline from iii.steps order by 1") == [
        ("sleep", "waiting", tomorrow),
        ("wait_for", "waiting", None),
    ]


def test_signals_are_kept_and_taken_once_each_in_order(iii, db):
    receipt = iii.function("f")(lambda _: [current_job().wait_for("n") for _ in range(4)]).enqueue(
        0
    )
    assert iii.signal(receipt, "n", 1, dedupe_key="a") and iii.signal(receipt, "other", 0)
    with db.connect() as connection:
        iii.signal(receipt, "n", "rolled back", connection=connection)
        connection.rollback()
    assert db.value("select iii.signal(%s, 'n', '2')", receipt)
    iii.run(burst=True)
    assert iii.signal(receipt, "n", "a duplicate", dedupe_key="a")
    assert asyncio.run(iii.signal_async(receipt, "n")) and iii.signal(receipt, "n", {"a": 4})
    iii.run(burst=True)
    assert iii.wait(receipt, 0) == [1, 2, None, {"a": 4}]
    assert iii.signal(receipt, "n") is False
    with pytest.raises(InvalidInput, match="there is no job"):
        iii.signal("00000000-0000-0000-0000-000000000000", "n")


def test_a_late_signal_cant_rewrite_the_past(iii, db):
    @iii.function("f")
    def handler(_):
        job = current_job()
        try:
            first = job.wait_for("answer", timeout=3600)
        except WaitTimeout:
            first = "timed out"
        return [first, job.wait_for("answer")]

    receipt = handler.enqueue(None)
    iii.run(burst=True)
    db.rows("update iii._steps set deadline = now(); update iii._jobs set run_at = now()")
    iii.signal(receipt, "answer", "late")
    iii.run(burst=True)
    assert iii.wait(receipt, 0) == ["timed out", "late"]


def test_an_uncaught_timeout_is_dead_at_once_and_a_redrive_waits_again(iii, db):
    receipt = iii.function("f")(lambda _: current_job().wait_for("go", timeout=0)).enqueue(None)
    iii.run(burst=True)
    assert db.outcomes(receipt) == ["rejected"]
    assert iii.signal(receipt, "go", "kept")
    resolve(iii, "redrive", receipt)
    iii.run(burst=True)
    assert iii.wait(receipt, 0) == "kept"


def test_after_a_wait_the_job_has_a_fresh_set_of_attempts(iii, db):
    db.declare(default={"max_retries": 2, "backoff_ms": 0})

    @iii.function("f")
    def handler(_):
        job = current_job()
        for n in (1, 2, 3):
            assert job.attempt > n
            job.sleep("nap", 0)

    receipt = handler.enqueue(None)
    iii.run(burst=True)
    assert db.outcomes(receipt) == ["failed", "failed", "failed", "completed"]


def test_redriving_a_parent_redrives_the_children_that_it_died_of(iii, db):
    mended, runs = [], []

    @iii.function("leaf")
    def leaf(n):
        runs.append(n)
        if n == 2 and not mended:
            raise Reject("broken")
        return n

    middle = iii.function("middle")(lambda _: current_job().gather("g", map(leaf.bind, (1, 2, 3))))
    receipt = iii.function("top")(lambda _: current_job().call("c", middle.bind(0))).enqueue(None)
    iii.run(burst=True)
    assert (db.outcomes(receipt), db.count("iii.dead_letters")) == (["rejected"], 3)
    assert iii.job(*children_of(db, receipt)).awaited == (3, 2, 1, 0)
    mended.append(True)
    assert resolve(iii, "redrive", receipt) == 3
    iii.run(burst=True)
    assert (iii.wait(receipt, 0), sorted(runs)) == ([1, 2, 3], [1, 2, 2, 3])
    assert iii.job(*children_of(db, receipt)).awaited == (3, 3, 0, 0)


def test_return_exceptions_stands_in_for_dead_discarded_and_cancelled_children(iii, db):
    @iii.function("child")
    def child(n):
        if n in (1, 2):
            raise Reject(f"no {n}")
        return n

    @iii.function("parent")
    def parent(_):
        calls = [*map(child.bind, (0, 1, 2)), child.using(delay=3600).bind(3)]
        got = current_job().gather("all", calls, return_exceptions=True)
        return [[each.status, each.error] if isinstance(each, JobFailed) else each for each in got]

    receipt = parent.enqueue(None)
    iii.run(burst=True)
    resolve(iii, "discard", children_of(db, receipt)[2])
    iii.cancel(children_of(db, receipt)[3])
    assert iii.job(receipt).awaited == (4, 1, 1, 2)
    iii.run(burst=True)
    assert iii.wait(receipt, 0) == [0, ["dead", "no 1"], ["cancelled", "no 2"], ["cancelled", None]]


@pytest.mark.parametrize("ship_by", ["once", "call"])
def test_a_saga_that_has_refunded_never_ships(iii, db, rows, ship_by):
    db.declare(lane={"type": "fifo", "on_dead_letter": "hold"})
    tries = []

    @iii.function("ship", "lane")
    def ship(_=None):
        tries.append(1)
        if len(tries) == 1:
            raise Reject("no stock")
        insert("shipped")

    @iii.function("saga")
    def saga(_):
        job = current_job()
        try:
            job.call("ship", ship.bind(0)) if ship_by == "call" else job.once(
                "ship", lambda: ship(0)
            )
        except (JobFailed, Reject):
            job.once("refund", lambda: insert("refunded"))
            raise

    receipt = saga.enqueue(None)
    iii.run(burst=True)
    assert resolve(iii, "redrive", receipt) == 1
    iii.run(burst=True)
    assert (db.outcomes(receipt), rows(), len(tries)) == (["rejected"] * 2, ["refunded"], 1)
    assert db.rows("select status, final from iii.steps where name = 'ship'") == [("failed", True)]
    assert db.count("iii.dead_letters where holds_group") == 0
    if ship_by == "call":
        with pytest.raises(InvalidInput, match="gone on past its failure"):
            resolve(iii, "redrive", *children_of(db, receipt))


def test_a_child_that_is_redriven_as_its_parent_compensates_is_waited_for(iii, db, rows):
    tries = []

    @iii.function("ship")
    def ship(_):
        tries.append(1)
        if len(tries) == 1:
            raise Reject("no stock")

    @iii.function("saga")
    def saga(_):
        try:
            current_job().call("ship", ship.bind(0))
        except JobFailed as failure:
            resolve(iii, "redrive", failure.receipt)
            current_job().once("refund", lambda: insert("refunded"))

    receipt = saga.enqueue(None)
    iii.run(burst=True)
    assert (db.outcomes(receipt), rows(), len(tries)) == (["completed"], [], 2)
    assert "redriven" in db.value("select detail from iii.reruns")


@pytest.mark.parametrize("running", [False, True])
def test_cancelling_takes_the_whole_tree_as_one_action(iii, db, running):
    started, go = threading.Event(), threading.Event()
    dead = iii.function("on_dead")(lambda _: None)

    @iii.function("leaf", on_dead=dead)
    def leaf(_):
        started.set()
        eventually(lambda: go.is_set() or current_job().cancelled)

    calls = [leaf.bind(0), leaf.using(delay=3600).bind(1)]
    middle = iii.function("middle", on_dead=dead)(lambda _: current_job().gather("g", calls))
    top = iii.function("top", on_dead=dead)(lambda _: current_job().call("c", middle.bind(0)))
    receipt = top.enqueue(None)
    iii.start()
    assert started.wait(30)
    assert iii.cancel(receipt, running=running)
    if not running:
        go.set()
    db.until_drained()
    statuses = db.column("select status from iii.job_status order by id")
    assert statuses == [
        "cancelled",
        "cancelled",
        "cancelled" if running else "completed",
        "cancelled",
    ]
    assert db.column("select job_id::text from iii.audit_log where action = 'cancel'") == [receipt]


def test_a_job_that_has_waited_keeps_the_front_of_its_group(iii, db):
    db.declare(lane={"type": "fifo"})
    order = []

    @iii.function("f", "lane")
    def handler(name):
        if name == "first" and current_job().attempt == 1:
            raise Reject
        if name == "waits":
            current_job().wait_for("go")
        order.append(name)

    first, waits, _ = handler.enqueue_many(["first", "waits", "last"])
    iii.run(burst=True)
    resolve(iii, "redrive", first)
    iii.run(burst=True)
    assert order == []
    iii.signal(waits, "go")
    iii.run(burst=True)
    assert order == ["waits", "first", "last"]


def test_nothing_runs_or_commits_while_a_wait_unwinds(iii, db, rows):
    hook_saw, cleaned = [], []

    @iii.around_job
    def hook(job):
        yield
        hook_saw.append("a normal return")

    @iii.function("f")
    def handler(_):
        job = current_job()
        cursor = job.connection.cursor()
        try:
            with suppress(Exception):
                job.wait_for("go")
        finally:
            try:
                cursor.execute("insert into rows values ('as it unwinds')")
                iii.state.set("s", "k", 1)
            finally:
                job.once("clean up", lambda: cleaned.append(1))

    receipt = handler.enqueue(None)
    iii.run(burst=True)
    assert (db.status(receipt), hook_saw) == ("suspended", ["a normal return"])
    assert (rows(), db.count("iii.state"), cleaned) == ([], 0, [])


@pytest.mark.parametrize("wait_first", [False, True])
def test_steps_in_flight_are_recorded_before_the_job_is_suspended(iii, db, wait_first):
    async def ask():
        await asyncio.sleep(0.05)
        return "asked"

    @iii.function("f")
    async def handler(_):
        job = current_job()
        both = [job.once_async("ask", ask), job.wait_for_async("go")]
        async with asyncio.TaskGroup() as group:
            for each in reversed(both) if wait_first else both:
                group.create_task(each)

    receipt = handler.enqueue(None)
    iii.run(burst=True)
    assert db.status(receipt) == "suspended"
    assert db.value("select value from iii.steps where name = 'ask'") == "asked"


def test_a_replay_keeps_progress_and_a_deploy_can_guard_a_new_step(iii, db):
    deployed, seen = [], []

    @iii.function("f")
    def handler(_):
        job = current_job()
        job.progress(1)
        seen.append(iii.job(job.id).progress)
        if deployed and not job.has_step("second"):
            job.once("new", lambda: seen.append("the new step"))
        job.sleep("first", 0)
        job.progress(2)
        job.wait_for("second")
        job.progress(3)

    receipt = handler.enqueue(None)
    iii.run(burst=True)
    deployed.append(True)
    iii.signal(receipt, "second")
    iii.run(burst=True)
    assert (seen, iii.job(receipt).progress) == ([1, 1, 2], 3)


def test_a_signal_that_commits_after_the_suspension_has_looked_is_not_missed(iii, db):
    receipt = iii.function("f")(lambda _: current_job().wait_for("go")).enqueue(None)
    with db.connect() as connection:
        iii.signal(receipt, "go", "late", connection=connection)
        iii.start()
        db.until(receipt, "suspended")
        eventually(lambda: not db.count("iii._wait_checks"))
    assert iii.wait(receipt, 8) == "late"  # sooner than any sweep


def test_signals_and_children_that_race_with_suspensions(iii, db, project):
    db.declare(default={"concurrency": 20, "poll_interval_ms": 60_000}, other={})
    project.write("""
        child = iii.function("child", "other")(lambda n: n)

        @iii.function("parent")
        def parent(n):
            job = current_job()
            got = [job.wait_for("n"), job.call("c", child.bind(n)), job.wait_for("n")]
            return got + job.gather("g", map(child.bind, range(n % 3)))
    """)
    project.worker("--processes", "2")
    eventually(lambda: db.count("iii.workers") == 2)

    def start(n):
        rng, receipt = random.Random(n), iii.enqueue("parent", n, queue="default")
        with db.connect() as connection:
            for value in "ab":
                iii.signal(receipt, "n", value, connection=connection)
                connection.execute("select pg_sleep(%s)", [rng.uniform(0, 0.01)])
                connection.commit()
        return receipt

    with ThreadPoolExecutor(4) as threads:
        made = list(threads.map(start, range(100)))
    assert [iii.wait(each, 30) for each in made] == [
        ["a", n, "b", *range(n % 3)] for n in range(100)
    ]
