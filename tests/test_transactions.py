"""Guarantee 3: a job's database effects and its completion are one commit."""

import asyncio
import contextlib
import threading

import psycopg
import pytest

from iii_pgqueue import IIIError, InvalidInput, Snooze, UnknownQueue, current_job, register_worker
from support import eventually


@pytest.fixture(autouse=True)
def _table(db):
    db.rows("create table rows (n int unique deferrable initially deferred)")
    db.declare(default={"backoff_ms": 0, "max_retries": 2}, later={})


def effects(db):
    return db.count("rows"), db.count("iii.state"), db.count("iii.job_status where queue = 'later'")


def test_effects_commit_once_across_workers_and_failed_attempts(iii, db, project):
    project.write("""
        def work(n):
            job = current_job()
            iii.state.set("seen", f"{n} {job.attempt}", n)
            iii.enqueue("child", n, queue="later")
            if n % 2:
                job.connection.execute("insert into rows values (%s)", [n])
                iii.state.update("count", n % 5, [{"type": "increment", "path": "", "by": 1}])
            if n % 3 == 0 and job.attempt == 1:
                raise ValueError

        async def work_async(n):
            work(n)
            await asyncio.sleep(0)

        iii.register_function("sync", work)
        iii.register_function("async", work_async)
    """)
    made = iii.enqueue_many("sync", range(540), queue="default")
    made += iii.enqueue_many("async", range(540, 600), queue="default")
    project.burst("--processes", "3", "-q", "default")

    assert sorted(iii.state.list("seen")) == list(range(600))
    assert sum(iii.state.list("count")) == 300
    assert db.column("select n from rows order by n") == list(range(1, 600, 2))
    children = "select parent_id::text from iii.job_status where queue = 'later' order by payload"
    assert db.column(children) == made
    assert db.count("iii.attempts where outcome = 'failed'") == 200


@pytest.mark.parametrize("own_transaction", [False, True])
@pytest.mark.parametrize("ending", [ValueError(), Snooze(3600)], ids=["fails", "snoozes"])
def test_an_attempt_that_does_not_complete_leaves_nothing(iii, db, own_transaction, ending):
    ran = threading.Event()

    def handler(_):
        iii.state.set("s", "k", 1)
        iii.enqueue_many("child", [1, 2], queue="later")
        if own_transaction:
            current_job().connection.execute("insert into rows values (1)")
        ran.set()
        raise ending

    iii.register_function("f", handler).enqueue(None)
    iii.run(burst=True)
    assert ran.is_set()
    assert effects(db) == (0, 0, 0)


def test_a_handler_sees_its_own_writes_and_nobody_else_does(iii, db):
    iii.state.set("s", "old", 0)

    @iii.function("f")
    def handler(_):
        iii.state.set("s", "a", 1)
        iii.state.delete("s", "old")
        seen = [iii.state.get("s", "a"), iii.state.get("s", "old"), iii.state.list("s")]
        iii.state.set("s", "b", 2)
        inside = current_job().connection.execute("select key from iii.state order by key")
        return [*seen, inside.fetchall(), db.column("select key from iii.state")]

    receipt = handler.enqueue(None)
    iii.run(burst=True)
    assert iii.wait(receipt) == [1, None, [1], [["a"], ["b"]], ["old"]]
    assert db.column("select job_id::text from iii.state") == [receipt] * 2


def swallow(action):
    def handler(connection):
        with contextlib.suppress(Exception):
            action(connection)

    return handler


def with_block(connection):
    with connection:
        pass


def roll_back_and_go_on(connection):
    connection.execute("rollback")
    connection.execute("insert into rows values (2)")


@pytest.mark.parametrize(
    ("misuse", "cause"),
    [
        (swallow(lambda c: c.execute("select 1 / 0")), "went on after an SQL error"),
        (swallow(lambda c: c.commit()), "may not commit"),
        (swallow(lambda c: c.rollback()), "may not roll back"),
        (swallow(lambda c: c.close()), "may not close"),
        (with_block, "may not use `with` on"),
        (lambda c: c.execute("commit"), "may not commit"),
        (swallow(lambda c: c.execute("commit")), "ended the job's transaction"),
        (roll_back_and_go_on, "ended the job's transaction"),
        (lambda c: c.execute("insert into rows values (1)"), "duplicate key"),
    ],
)
def test_a_broken_transaction_fails_the_attempt_whole(iii, db, misuse, cause):
    @iii.function("f")
    def handler(_):
        iii.state.set("s", "k", 1)
        iii.enqueue("child", 1, queue="later")
        current_job().connection.execute("insert into rows values (1)")
        misuse(current_job().connection)

    receipt = handler.enqueue(None)
    iii.run(burst=True)
    assert db.outcomes(receipt) == ["failed", "failed"]
    assert cause in iii.job(receipt).last_error
    assert effects(db) == (0, 0, 0)


def test_a_savepoint_undoes_only_its_own_part(iii, db):
    @iii.function("f")
    def handler(_):
        iii.enqueue("child", "kept", queue="later")
        connection = current_job().connection
        with contextlib.suppress(psycopg.DataError), connection.transaction():
            iii.enqueue("child", "undone", queue="later")
            iii.state.set("s", "k", 1)
            connection.execute("select 1 / 0")
        connection.execute("insert into rows values (1)")

    handler.enqueue(None)
    iii.run(["default"], burst=True)
    assert effects(db) == (1, 0, 1)


def test_the_connection_is_useless_after_its_attempt(iii):
    leaked = []
    iii.register_function("f", lambda _: leaked.append(current_job().connection.cursor())).enqueue(
        0
    )
    iii.run(burst=True)
    with pytest.raises(IIIError, match="has ended"):
        leaked[0].execute("insert into rows values (1)")


def test_an_async_handlers_tasks_share_its_transaction(iii, db):
    @iii.function("f")
    async def handler(_):
        async def insert(n):
            connection = await current_job().connection_async()
            await connection.execute("insert into rows values (%s)", [n])
            await iii.state.update_async("s", "n", [{"type": "increment", "path": "", "by": 1}])

        await asyncio.gather(*map(insert, range(10)))
        current_job().connection.execute("insert into rows values (10)")
        if current_job().attempt == 1:
            raise ValueError

    handler.enqueue(None)
    iii.run(burst=True)
    assert (db.count("rows"), iii.state.get("s", "n")) == (11, 10)


def test_a_task_left_by_a_failed_attempt_commits_nothing(iii, db):
    errors, tasks = [], []

    async def straggler(job):
        while not (await asyncio.to_thread(db.outcomes, job.id)):
            await asyncio.sleep(0.01)
        try:
            await iii.state.set_async("s", "k", 1)
        except IIIError as error:
            errors.append(error)

    @iii.function("f")
    async def handler(_):
        tasks.append(asyncio.create_task(straggler(current_job())))
        raise ValueError

    handler.enqueue(None)
    iii.start()
    eventually(lambda: len(errors) == 2)
    assert effects(db) == (0, 0, 0)


def test_a_second_client_of_the_database_joins_the_job(iii, db):
    other = register_worker(db.url)

    @iii.function("f")
    def handler(_):
        other.enqueue("child", 1, queue="later")
        raise ValueError

    handler.enqueue(None)
    iii.run(burst=True)
    assert effects(db) == (0, 0, 0)


def test_a_handler_hears_of_a_refused_enqueue_and_may_go_on(iii, db):
    db.declare(fifo={"type": "fifo", "message_group_field": "g"})

    @iii.function("f")
    def handler(_):
        with pytest.raises(UnknownQueue):
            iii.enqueue("child", 1, queue="nope")
        with pytest.raises(InvalidInput, match="missing or null"):
            iii.enqueue("child", {}, queue="fifo")
        iii.enqueue("child", 1, queue="later")

    receipt = handler.enqueue(None)
    iii.run(["default"], burst=True)
    assert (db.status(receipt), effects(db)) == ("completed", (0, 0, 1))


def test_large_effects_keep_their_order(iii, db):
    @iii.function("f")
    def handler(_):
        iii.enqueue("child", 0, queue="later")
        for n in range(8):
            iii.state.set("s", n, "x" * 900_000)
        iii.enqueue_many("child", range(1, 3000), queue="later")

    handler.enqueue(None)
    iii.run(["default"], burst=True)
    assert db.column("select payload from iii._jobs order by seq") == list(range(3000))
    assert db.count("iii.state") == 8


@pytest.mark.parametrize("present", [False, True])
def test_a_held_key_stalls_only_the_jobs_that_write_it(iii, db, present):
    if present:
        iii.state.set("s", "hot", 0)
    held, release = threading.Event(), threading.Event()

    @iii.function("hold")
    def hold(_):
        iii.state.get("s", "hot", lock=True)
        held.set()
        release.wait(60)

    write = iii.register_function("write", lambda key: iii.state.set("s", key, 1))
    hold.enqueue(None)
    iii.start()
    assert held.wait(30)
    made = write.enqueue_many(["hot" if n in (3, 50, 51) else n for n in range(200)])
    eventually(lambda: db.count("iii.attempts") == 197)
    assert [db.status(made[n]) for n in (3, 50, 51)] == ["running"] * 3
    release.set()
    db.until_drained()
    assert db.column("select distinct outcome from iii.attempts") == ["completed"]
    assert iii.state.get("s", "hot") == 1


def test_locks_make_check_then_act_safe_and_deadlocks_spend_attempts(iii, db, project):
    db.declare(
        default={"max_retries": 100, "backoff_ms": 10, "max_backoff_ms": 50, "concurrency": 6}
    )
    db.rows(f"alter database {db.value('select current_database()')} set deadlock_timeout = 20")
    project.write("""
        def move(keys):
            balances = [iii.state.get("account", key, lock=True) or 0 for key in keys]
            iii.state.set("account", keys[0], balances[0] - 1)
            iii.state.set("account", keys[1], balances[1] + 1)

        async def move_async(keys):
            first = await iii.state.get_async("account", keys[0], lock=True) or 0
            second = await iii.state.get_async("account", keys[1], lock=True) or 0
            await iii.state.set_async("account", keys[0], first - 1)
            await iii.state.set_async("account", keys[1], second + 1)

        iii.register_function("sync", move)
        iii.register_function("async", move_async)
    """)
    for style in ("sync", "async"):
        iii.enqueue_many(style, [["a", "b"], ["b", "a"], ["a", "c"]] * 8, queue="default")
    project.burst("--processes", "2")
    assert iii.state.list("account") == [-16, 0, 16]
    assert (
        db.count("iii.attempts where outcome <> 'completed' and error not like '%deadlock%'") == 0
    )
    assert db.count("iii.reruns") == 0


def test_waiting_for_a_connection_is_not_timed(iii, db):
    db.declare(default={"concurrency": 50, "max_retries": 1})
    full, release = threading.Barrier(33), threading.Event()

    @iii.function("hog")
    def hog(_):
        current_job().connection.execute("select 1")
        full.wait(30)
        release.wait(30)

    @iii.function("brief", timeout=1)
    def brief(_):
        current_job().connection.execute("insert into rows values (1)")

    hog.enqueue_many(range(32))
    iii.start()
    full.wait(30)
    receipt = brief.enqueue(None)
    waited = "iii.job_status where id = %s and started_at < now() - interval '1.5 s'"
    eventually(lambda: db.count(waited, receipt))
    release.set()
    iii.wait(receipt, 30)
