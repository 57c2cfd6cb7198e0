"""A recorded step has its effects: never one without the other, and never twice."""

import asyncio
import uuid
from contextlib import suppress

import psycopg
import pytest

from iii_pgqueue import DatabaseError, StepFailed, current_job
from iii_pgqueue.attempt import recorded_errors
from iii_pgqueue.testing import drain
from workflows.effects import insert, insert_async


@pytest.fixture(params=["worker", "drain", "drain in a transaction", "drain on psycopg2"])
def work(request, iii, db):
    """Runs the jobs until none is left."""

    def run():
        if request.param == "worker":
            return iii.run(burst=True)
        if request.param == "drain":
            return drain(iii, raise_errors=False)
        import psycopg2

        connect = psycopg2.connect if "psycopg2" in request.param else psycopg.connect
        with connect(db.url) as connection:
            connection.cursor().execute("create table the_tests_own ()")
            return drain(iii, connection=connection, raise_errors=False)

    return run


def execute(statement, *parameters):
    cursor = current_job().connection.cursor()
    cursor.execute(statement, parameters or None)
    return cursor.fetchone()[0] if cursor.description else None


@pytest.mark.parametrize("own_transaction", [False, True])
def test_its_effects_outlive_a_failed_attempt_and_are_not_repeated(
    iii, db, rows, work, own_transaction
):
    def step():
        iii.state.set("s", uuid.uuid4(), 1)
        iii.state.increment("count", "steps")
        if own_transaction:
            execute("insert into rows values ('step')")
        return iii.enqueue("nobody's", None, queue="default")

    @iii.function("f")
    def handler(_):
        child = current_job().once("write", step)
        execute("insert into rows values (%s)", f"attempt {current_job().attempt}")
        if current_job().attempt == 1:
            raise ValueError
        return child

    receipt = handler.enqueue(None)
    work()
    assert db.column("select id::text from iii.job_status where parent_id = %s", receipt) == [
        iii.wait(receipt, 0)
    ]
    assert (iii.state.list("s"), iii.state.get("count", "steps")) == ([1], 1)
    assert rows() == ["attempt 2", "step"][: 1 + own_transaction]


def test_a_step_without_effects_leaves_pending_ones_pending(iii, rows, work):
    calls = []

    @iii.function("f")
    def handler(_):
        job = current_job()
        execute("insert into rows values (%s)", f"attempt {job.attempt}")
        iii.state.set("s", job.attempt, 1)
        job.progress(1)
        seen = job.once("read", lambda: calls.append(1) or execute("select count(*) from rows"))
        job.once("another", lambda: calls.append(2))
        if job.attempt == 1:
            raise ValueError
        return seen

    receipt = handler.enqueue(None)
    work()
    assert (iii.wait(receipt, 0), calls, rows()) == (1, [1, 2], ["attempt 2"])
    assert iii.state.list("s") == [1]


@pytest.mark.parametrize("how", ["raises", "an SQL error", "a deferred constraint"])
def test_a_step_that_fails_leaves_nothing_and_the_handler_can_go_on(iii, rows, work, how):
    def broken():
        iii.state.set("s", "broken", 1)
        execute("insert into rows values ('broken')")
        if how == "raises":
            raise KeyError("no")
        execute("select 1 / 0" if how == "an SQL error" else "insert into rows values ('broken')")

    @iii.function("f")
    def handler(_):
        job = current_job()
        job.once("first", lambda: execute("insert into rows values ('first')"))
        try:
            job.once("broken", broken)
        except Exception:
            job.once("instead", lambda: execute("insert into rows values ('instead')"))

    receipt = handler.enqueue(None)
    work()
    assert (iii.job(receipt).status, iii.job(receipt).attempt) == ("completed", 1)
    assert (rows(), iii.state.list("s")) == (["first", "instead"], [])


def test_a_hooks_writes_are_not_pending_and_survive_a_step_that_fails(iii, rows, work):
    @iii.around_job
    def audit(job):
        execute("insert into rows values (%s)", f"hook {uuid.uuid4()}")
        iii.state.increment("count", "runs")
        yield

    @iii.function("f")
    def handler(_):
        job = current_job()
        with suppress(ZeroDivisionError):
            job.once("broken", lambda: (execute("insert into rows values ('broken')"), 1 / 0))
        job.once("write", lambda: execute("insert into rows values ('step')"))
        job.sleep("nap", 0)

    receipt = handler.enqueue(None)
    work()
    assert iii.job(receipt).status == "completed"
    assert [name[:4] for name in rows()] == ["hook", "hook", "step"]
    assert iii.state.get("count", "runs") == 2


def test_a_steps_commit_keeps_set_local_and_the_role(iii, db, work):
    db.rows("""grant all on rows to pg_monitor;
        create function set_region() returns text return 'x';
        create or replace function set_region() returns text
        language sql as $$ select set_config('app.region', 'eu', true) $$""")
    settings = """select concat_ws(' ', current_user, current_setting('app.tenant', true),
        current_setting('app.user', true), current_setting('app.region', true),
        current_setting('work_mem'))"""

    @iii.function("f")
    def handler(_):
        execute("set local app.tenant = 'acme'; set local work_mem = '7MB'")
        execute("select set_config(%s, %s, true), set_region()", "app.user", "o'hara")
        execute("set local role pg_monitor")
        current_job().once("write", lambda: execute("insert into rows values ('step')"))
        with suppress(ZeroDivisionError):
            current_job().once("undone", lambda: (execute("delete from rows"), 1 / 0))
        return execute(settings)

    receipt = handler.enqueue(None)
    following = iii.function("next")(lambda _: execute(settings).split()[:1]).enqueue(None)
    work()
    assert iii.wait(receipt, 0) == "pg_monitor acme o'hara eu 7MB"
    assert (iii.wait(following, 0), db.count("rows")) == (["postgres"], 1)


def test_the_first_run_gets_the_value_that_a_replay_will(iii):
    seen = []

    @iii.function("f")
    def handler(_):
        value = current_job().once(
            "s", lambda: {"long": (1, 2.0), "é": {"b": 1, "a": 2}, "z": None}
        )
        seen.append(repr(value))
        assert len(seen) == 2

    handler.enqueue(None)
    iii.run(burst=True)
    assert seen == ["{'z': None, 'é': {'a': 2, 'b': 1}, 'long': [1, 2.0]}"] * 2


def test_large_steps_are_replayed_whole(iii):
    @iii.function("f")
    def handler(_):
        job = current_job()
        values = [
            job.once(f"s{n}", lambda n=n: f"{job.attempt}{n % 10}" * 500_000) for n in range(11)
        ]
        assert job.attempt == 2
        return [value[-2:] for value in values]

    receipt = handler.enqueue(None)
    iii.run(burst=True)
    assert iii.wait(receipt, 0) == [f"1{n % 10}" for n in range(11)]


def test_async_steps_without_effects_may_overlap(iii, rows):
    async def fetch(n):
        await asyncio.sleep(0.01)
        if n == 0 and current_job().attempt == 1:
            raise ConnectionError  # its siblings' records must not make this final
        return n

    @iii.function("f")
    async def handler(_):
        job = current_job()
        steps = (job.once_async(f"s{n}", lambda n=n: fetch(n)) for n in range(3))
        got = await asyncio.gather(*steps, return_exceptions=True)
        assert got == [0, 1, 2]
        await job.once_async("write", lambda: insert_async("twin"))
        job.once("plain", lambda: insert("plain"))

    receipt = handler.enqueue(None)
    iii.run(burst=True)
    assert (iii.job(receipt).status, iii.job(receipt).attempt) == ("completed", 2)
    assert rows() == ["plain", "twin"]


def test_a_step_waits_for_a_locked_key_without_running_again(iii, db):
    calls = []

    @iii.function("f")
    def handler(key):
        current_job().once("s", lambda: calls.append(key) or iii.state.set("s", key, 1))

    with db.connect() as holder:
        iii.state.get("s", "held", lock=True, connection=holder)
        held, free = handler.enqueue_many(["held", "free"])
        iii.start()
        iii.wait(free, 30)
        assert db.status(held) == "running"
    iii.wait(held, 30)
    assert sorted(calls) == ["free", "held"]


class Declined(Exception):
    def __init__(self, code, *, card):
        super().__init__(f"code {code}")
        self.code, self.card = code, card


class Opaque(Exception):
    def __init__(self, thing):
        self.thing = thing

    def __str__(self):
        return f"{len(self.thing)} things"


@pytest.mark.parametrize(
    "error",
    [KeyError("k"), OSError(2, "gone"), Declined(51, card="visa"), DatabaseError("no", "23505")],
)
def test_a_recorded_error_comes_back_as_it_was(error):
    again = recorded_errors.rebuild(recorded_errors.record(error))
    assert (type(again), str(again), vars(again)) == (type(error), str(error), vars(error))


def test_an_error_that_cant_be_rebuilt_is_a_step_failed():
    again = recorded_errors.rebuild(recorded_errors.record(Opaque({1, 2})))
    assert (type(again), str(again)) == (StepFailed, "Opaque: 2 things")


def test_a_setting_with_a_percent_sign_is_carried_past_it(iii, db, rows, work):
    @iii.function("f")
    def handler(_):
        execute("select set_config('app.tenant', %s, true)", "100%s")
        current_job().once("write", lambda: execute("insert into rows values ('step')"))
        return execute("select current_setting('app.tenant')")

    receipt = handler.enqueue(None)
    work()
    assert iii.job(receipt).result == "100%s"


def test_a_write_to_a_foreign_table_is_one_of_its_effects(iii, db, rows):
    if not db.count("pg_available_extensions where name = 'postgres_fdw'"):
        pytest.skip("this server lacks postgres_fdw")
    with db.connect() as connection:
        info = connection.info
        connection.execute(f"""
            create extension postgres_fdw;
            create server same foreign data wrapper postgres_fdw
                options (host '{info.host}', port '{info.port}', dbname '{info.dbname}');
            create user mapping for public server same options (user '{info.user}');
            create schema far;
            import foreign schema public limit to (rows) from server same into far""")

    @iii.function("f")
    def handler(_):
        current_job().once("write", lambda: execute("insert into far.rows values ('step')"))
        if current_job().attempt == 1:
            raise ValueError

    handler.enqueue(None)
    drain(iii, raise_errors=False)
    assert db.count("rows") == 1
