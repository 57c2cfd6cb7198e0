"""Erasure leaves no copy, and takes no more than it was asked for."""

import asyncio
import shlex
import subprocess
import threading

import pytest

from iii_pgqueue import InvalidInput, JobFailed, Snooze, UnknownQueue, current_job
from iii_pgqueue.testing import drain
from support import doc_blocks, eventually

ANN, BOB = "ann@example.com", "bob@example.com"
# A new table must join one of these. If it can hold a job's values, erase.sql must clear them.
ERASED = """_jobs _finished dead_letters _failures _reruns _steps _children _signals _wait_checks
    _dedupe _audit _groups _group_checks _group_starts _group_snoozes"""
THE_APPLICATIONS_OWN = "state _schedules _subscriptions queues"
HOLD_NO_VALUES = """_unstarted _slot_holders _starts _workers _heartbeats _command_probe
    _sweep_positions _deleted_queues _figures _counted _count_horizon"""


@pytest.fixture
def copies(cluster, db):
    """The tables in which a dump has this text."""

    def copies(text):
        dump = subprocess.check_output([cluster.bindir / "pg_dump", "-a", db.url], text=True)
        tables = (part for part in dump.split("\nCOPY iii.")[1:] if text in part)
        return {table.split()[0] for table in tables}

    return copies


def test_erase_knows_every_table(db):
    tables = db.column("select tablename from pg_tables where schemaname = 'iii'")
    known = f"{ERASED} {THE_APPLICATIONS_OWN} {HOLD_NO_VALUES}".split()
    assert {name for name in tables if "version" not in name} <= set(known)


def test_a_dump_has_no_copy(iii, db, cli, copies):
    limits = {"message_group_field": "user", "group_rate_limit": "100/h"}
    db.declare(default={"max_retries": 1, "dead_letter_function": "told"}, fair=limits)
    iii.function("told")(lambda record: record["last_error"])
    mourn = iii.function("mourn")(lambda record: record["payload"])
    echo = iii.function("echo")(lambda payload: payload)

    @iii.function("fail", on_dead=mourn)
    def fail(payload):
        current_job().progress(payload)
        raise ValueError(f"no such user {payload['user']}")

    @iii.function("snooze", queue="fair")
    def snooze(payload):
        raise Snooze(3600, whole_group=True)

    @iii.function("flow")
    def flow(payload):
        job = current_job()
        job.once(payload["user"], lambda: payload)
        job.call("child", echo.bind(f"to {payload['user']}"))
        job.wait_for("never")

    @iii.function("parent")
    def parent(given):
        user = given[::-1]
        got = current_job().call("child", echo.bind({"user": user}))
        current_job().once("copy", lambda: got)
        return got

    @iii.function("bereaved", on_dead=mourn)
    def bereaved(given):
        current_job().call("child", fail.bind({"user": given[::-1]}))

    for user in ANN, BOB:
        payload = {"user": user}
        echo.enqueue(payload, dedupe_key=user, dedupe_for=3600, metadata=payload, group=user)
        snooze.enqueue(payload), parent.enqueue(user[::-1]), bereaved.enqueue(user[::-1])
        iii.signal(flow.enqueue(payload), "other", payload, dedupe_key=user)
        redriven, discarded = fail.enqueue(payload), fail.enqueue(payload)
        iii.run(burst=True)
        cli("dlq", "redrive", redriven), cli("dlq", "discard", discarded)
        iii.run(burst=True)
        db.rows("update iii._reruns set detail = %s where detail is distinct from %s", user, ANN)
    snooze.enqueue_many([{"user": ANN}, {"user": BOB}])
    db.rows("delete from iii._finished where id = %s", discarded)  # as retention does
    db.rows("delete from iii._failures where job_id = %s", discarded)
    before = copies(BOB)
    assert before == copies(ANN) == set(ERASED.split()) - {"_wait_checks"}

    assert iii.erase(payload={"user": ANN}) == 8
    assert (copies(ANN), copies(BOB)) == (set(), before)
    assert "Erased 8 jobs" in cli("jobs", "erase", "--payload", f'{{"user": "{BOB}"}}', input="y")
    assert copies(BOB) == set()
    assert db.count("iii.job_status where status not in ('completed', 'cancelled')") == 0
    logged = db.column("select detail from iii.audit_log where action = 'erase'")
    assert [(each["jobs"], each["parents_cancelled"]) for each in logged] == [(8, 1), (8, 1)]


def test_a_running_job_writes_nothing_back(iii, db, copies):
    db.declare(q={"type": "fifo", "message_group_field": "user"})
    started, erased = threading.Event(), threading.Event()

    @iii.function("slow", queue="q")
    def slow(payload):
        started.set()
        erased.wait()
        for write in (current_job().progress, lambda it: current_job().once("s", lambda: it)):
            with pytest.raises(BaseException):  # noqa: B017
                write(payload)
        raise ValueError(payload)

    receipt, behind = slow.enqueue_many([{"user": ANN}] * 2)
    iii.start()
    assert started.wait(30)
    assert iii.erase(group=ANN) == 2
    erased.set()
    db.until(receipt, "cancelled")
    assert db.status(behind) == "cancelled"
    eventually(lambda: not db.count("iii._group_checks"))
    assert copies(ANN) == set()


def test_only_a_parent_that_needs_the_result_is_cancelled(iii, db):
    db.declare(default={"max_retries": 1})
    child = iii.function("child")(lambda n: 1000 // n)

    @iii.function("parent")
    def parent(how):
        try:
            current_job().call("child", child.bind(0 if how == "saga" else 8))
        except JobFailed:
            current_job().once("refund", lambda: "refunded")
        if how != "done":
            current_job().wait_for("go")
        return "fine"

    done, needy, saga = parent.enqueue_many(["done", "needy", "saga"])
    iii.run(burst=True)
    children = db.column("select id from iii.job_status where function_id = 'child'")
    assert iii.erase(children) == 3
    assert [db.status(job) for job in (done, needy, saga)] == [
        "completed",
        "cancelled",
        "suspended",
    ]
    iii.signal(saga, "go")
    drain(iii)
    assert iii.wait(done) == iii.wait(saga) == "fine"
    with pytest.raises(InvalidInput, match="its result was erased"):
        iii.wait(db.value("select id from iii.job_status where parent_id = %s", done))


def test_it_joins_a_transaction_and_spares_the_job_that_asks(iii, db):
    old = iii.enqueue("old", {"user": 7}, metadata={"by": "x"}, queue="default")
    with db.connect() as connection:
        assert iii.erase(metadata={"by": "x"}, connection=connection) == 1
        connection.rollback()
    assert iii.job(old).payload == {"user": 7}
    forget = iii.function("forget")(lambda payload: iii.erase(payload=payload)).enqueue({"user": 7})
    iii.run(burst=True)
    assert iii.wait(forget) == 1
    assert (iii.job(old).status, iii.job(old).payload) == ("cancelled", None)
    assert asyncio.run(iii.erase_async(forget)) == 1


def test_a_slip_erases_and_cancels_nothing(iii, db, cli):
    receipt = iii.enqueue("f", {"user": {"id": 7}, "note": None}, group="g", queue="default")
    hollow = None, {}, [], "", {"user": {}}, {"note": None}
    slips = [{"payload": each} for each in hollow] + [{}, {"queue": "default"}, {"group": ""}]
    slips += [{"group": "g", key: None} for key in ("receipts", "metadata", "queue")]
    for slip in slips:
        with pytest.raises(InvalidInput):
            iii.erase(**slip)
    with pytest.raises(UnknownQueue):
        iii.erase(group="g", queue="defualt")
    assert iii.erase([], group="g") == iii.erase(receipt, group="other") == 0
    for action in "erase", "cancel":
        twice = ["--group", "other", "--group", "g"]
        for slip in [], [""], [receipt[:-1]], ["--group", ""], ["--payload", "{}"], twice:
            cli("jobs", action, "--yes", *slip, status=2)
        cli("jobs", action, "--yes", "--payload", '{"user": {}}', status=1)
        assert "1 job" in cli("jobs", action, "--group", "g", input="n", status=1)
    assert db.status(receipt) == "queued"
    assert db.count("iii.audit_log where action = 'cancel'") == 0


def test_the_pages_examples_run(iii, db, cli):
    db.declare(emails={})
    receipt = iii.enqueue("f", 1, queue="emails")
    iii.enqueue("f", {"campaign": 12}, queue="emails")
    exec(*doc_blocks("erasure.md", "python"), {"iii": iii, "receipt": receipt})
    for command in doc_blocks("erasure.md", "sh"):
        cli(*shlex.split(command)[1:], input="y")
    assert db.column("select status from iii.job_status") == ["cancelled"] * 2
    assert db.column("select name from iii.queues") == ["default"]
