"""What operators, timeouts and other workers do at the worst moment."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import pytest

from iii_pgqueue import InvalidInput, JobFailed, Reject, StepFailed, current_job
from support import eventually, index_entries_read
from workflows.effects import insert, insert_async
from workflows.test_waits import children_of, resolve


@contextmanager
def stopped_at(db, event):
    """Whoever fires this trigger event waits there until the block ends."""
    db.rows(f"""
        create function stop() returns trigger language plpgsql set lock_timeout = 0
            as 'begin perform pg_advisory_xact_lock_shared(1); return null; end';
        create trigger stop {event} execute function stop()""")
    with ThreadPoolExecutor() as threads, db.connect() as gate:
        gate.execute("select pg_advisory_xact_lock(1)")
        yield threads


def until_blocked(db, sessions):
    blocked = "pg_stat_activity where datname = current_database() and wait_event_type = 'Lock'"
    eventually(lambda: db.count(blocked) >= sessions)


def saga_that_refunds(iii, depth=1):
    @iii.function("ship", "lane")
    def ship(_):
        raise Reject("no stock")

    middle = iii.function("middle")(lambda _: current_job().call("ship", ship.bind(0)))

    @iii.function("saga")
    def saga(_):
        try:
            current_job().call("ship", (ship if depth == 1 else middle).bind(0))
        except JobFailed:
            current_job().once("refund", lambda: insert("refunded"))

    return saga.enqueue(None)


@pytest.mark.parametrize("hold", ["hold", "continue"])
def test_a_redrive_that_meets_the_refunds_commit_is_refused(iii, db, rows, hold):
    db.declare(lane={"type": "fifo", "on_dead_letter": hold})
    receipt = saga_that_refunds(iii)
    with stopped_at(db, "after update of final on iii._children for each row") as threads:
        iii.start()
        until_blocked(db, 1)
        redrive = threads.submit(resolve, iii, "redrive", *children_of(db, receipt))
        until_blocked(db, 2)
    with pytest.raises(InvalidInput, match="gone on past its failure"):
        redrive.result()
    db.until(receipt, "completed")
    assert (rows(), db.outcomes(*children_of(db, receipt))) == (["refunded"], ["rejected"])


@pytest.mark.parametrize("depth", [1, 2])
@pytest.mark.parametrize("purged", [False, True])
def test_nothing_that_a_final_failure_came_from_can_be_redriven(iii, db, depth, purged):
    db.declare(default={"keep_completed_days": 0 if purged else 1})
    db.declare(lane={"type": "fifo", "on_dead_letter": "hold"})
    receipt = saga_that_refunds(iii, depth)
    iii.run(burst=True)
    db.rows("select iii._purge('{}')")
    assert db.count("iii.job_status where id = %s", receipt) == (not purged)
    dead = db.column("select id::text from iii.dead_letters where not holds_group")
    assert len(dead) == depth
    for each in dead:
        with pytest.raises(InvalidInput, match="gone on past its failure"):
            resolve(iii, "redrive", each)
    assert resolve(iii, "discard", *dead) == depth


@pytest.mark.parametrize("in_transaction", [False, True])
@pytest.mark.parametrize("then", ["sleep", "wait_for", "call", "large gather", "empty gather"])
def test_a_redrive_just_before_any_later_step_costs_no_attempt(iii, db, then, in_transaction):
    tries = []

    @iii.function("ship")
    def ship(_):
        tries.append(1)
        if len(tries) == 1:
            raise Reject("no stock")

    @iii.function("saga")
    def saga(_):
        job = current_job()
        try:
            return job.call("ship", ship.bind(0))
        except JobFailed as failure:
            resolve(iii, "redrive", failure.receipt)
        if in_transaction:
            job.connection.execute("select 1")
        with suppress(Exception):
            if then == "call":
                job.call("later", ship.bind(0))
            elif "gather" in then:
                job.gather("later", [ship.bind("x" * 900_000)] * (5 if "large" in then else 0))
            else:
                getattr(job, then)("later", 0)
        return "gave up"

    receipt = saga.enqueue(None)
    iii.run(burst=True)
    assert (db.outcomes(receipt), iii.job(receipt).result, len(tries)) == (["completed"], None, 2)
    assert db.column("select cause from iii.reruns") == ["released"]


def test_a_count_is_not_lost_to_a_change_of_its_step(iii, db):
    child = iii.function("child")(lambda _: None).using(delay=3600)
    receipt = iii.function("f")(lambda _: current_job().call("c", child.bind(0))).enqueue(None)
    iii.run(burst=True)
    iii.cancel(*children_of(db, receipt))
    with stopped_at(db, "before delete on iii._wait_checks for each statement") as threads:
        threads.submit(db.rows, "select iii._run_wait_checks('default', 'epoch')")
        until_blocked(db, 1)
        db.rows("update iii._steps set suspensions = suspensions + 1")  # as a suspension does
    assert (db.status(receipt), iii.job(receipt).awaited) == ("queued", (1, 0, 0, 1))


def test_a_child_that_suspends_during_a_cancel_is_cancelled_with_its_children(iii, db):
    """Otherwise it would wake to their failure, and compensate."""
    leaf = iii.function("leaf")(lambda _: None).using(delay=3600)
    middle = iii.function("middle")(lambda _: current_job().call("c", leaf.bind(0)))
    calls = [leaf.bind(0), middle.bind(0)]
    receipt = iii.function("top")(lambda _: current_job().gather("g", calls)).enqueue(None)
    iii.run(burst=True)
    waiting, running = children_of(db, receipt)
    # It is running when the cancel comes to it, and has suspended a moment later.
    db.rows("update iii._jobs set worker = 0, started_at = now() where id = %s", running)
    event = f"after delete on iii._jobs for each row when (old.id = '{waiting}')"
    with stopped_at(db, event) as threads:
        threads.submit(iii.cancel, receipt)
        until_blocked(db, 1)
        db.rows("update iii._jobs set worker = null, started_at = null where id = %s", running)
    statuses = map(db.status, [receipt, waiting, running, *children_of(db, running)])
    assert list(statuses) == ["cancelled"] * 4


@pytest.mark.parametrize("by", ["timeout", "wait_for", "sibling", "nothing, in the replay"])
def test_a_step_that_was_cancelled_stays_so_once_the_handler_has_gone_on(iii, db, rows, by):
    tries = []

    async def ship():
        tries.append(1)
        await asyncio.sleep(60 if len(tries) == 1 else 0)

    async def fail():
        while not tries:
            await asyncio.sleep(0)
        raise TimeoutError

    @iii.function("saga")
    async def saga(_):
        job = current_job()
        try:
            if by == "wait_for":
                await asyncio.wait_for(job.once_async("ship", ship), 0.2)
            elif by == "sibling":
                async with asyncio.TaskGroup() as group:
                    group.create_task(job.once_async("ship", ship))
                    group.create_task(fail())
            else:
                async with asyncio.timeout(0.2 if by == "timeout" or not tries else None):
                    await job.once_async("ship", ship)
        except (TimeoutError, ExceptionGroup, StepFailed) as error:
            await job.once_async("refund", lambda: insert_async("refunded"))
            await job.sleep_async("nap", 0)
            return type(error).__name__
        return "shipped"

    receipt = saga.enqueue(None)
    iii.run(burst=True)
    caught = {"sibling": "ExceptionGroup", "nothing, in the replay": "StepFailed"}
    assert iii.wait(receipt, 0) == caught.get(by, "TimeoutError")
    assert (rows(), len(tries)) == (["refunded"], 1)


def test_a_chain_of_calls_costs_no_more_for_each_link_as_it_grows(iii, db):
    @iii.function("link")
    def link(n):
        return n and 1 + current_job().call("next", link.bind(n - 1))

    receipt = link.enqueue(100)
    iii.run(burst=True)
    assert iii.wait(receipt, 0) == 100
    assert index_entries_read(db, "_children_pkey") < 100 * 10


def test_taking_a_signal_reads_no_other_step(iii, db):
    handler = iii.function("f")(lambda _: sum(current_job().wait_for("n") for _ in range(100)))
    receipt = handler.enqueue(None)
    db.rows("select iii.signal(%s, 'n', '1') from generate_series(1, 100)", receipt)
    iii.run(burst=True)
    assert iii.wait(receipt, 0) == 100
    assert index_entries_read(db, "_steps_pkey") < 100 * 15


def test_a_redriven_wait_takes_the_codes_new_timeout_and_keeps_its_count_of_runs(iii, db):
    timeouts = [3600]
    receipt = iii.function("f")(lambda _: current_job().wait_for("go", timeouts[-1])).enqueue(None)
    iii.run(burst=True)
    db.rows("update iii._steps set deadline = now(); update iii._jobs set run_at = now()")
    iii.run(burst=True)
    timeouts.append(None)
    resolve(iii, "redrive", receipt)
    iii.run(burst=True)
    assert db.rows("select status, deadline, suspensions from iii.steps") == [("waiting", None, 2)]
    iii.signal(receipt, "go", 7)
    iii.run(burst=True)
    assert iii.wait(receipt, 0) == 7


def test_a_gather_that_raises_keeps_no_result_past_its_first_failure(iii, db, monkeypatch):
    monkeypatch.setattr("iii_pgqueue.attempt.waits.MAX_GATHER_BYTES", 2000)

    @iii.function("child")
    def child(n):
        raise Reject(str(n) * 1000)

    @iii.function("parent")
    def parent(keep):
        current_job().gather("all", map(child.bind, range(3)), return_exceptions=keep)

    raises, keeps = parent.enqueue_many([False, True])
    iii.run(burst=True)
    assert "is dead: 000" in iii.job(raises).last_error
    assert "over 256 MiB" in iii.job(keeps).last_error
