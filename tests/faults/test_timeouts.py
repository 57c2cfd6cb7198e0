"""Handlers that run too long, from the polite to those that never let go."""

from faults.rig import NEVER, is_alive, until_logged
from support import eventually


def test_a_timeout_stops_a_handler_and_keeps_none_of_its_effects(rig, project, db):
    db.declare(default={"timeout_ms": 300, "max_retries": 2, "backoff_ms": 0})
    rig.write("""
        @iii.function("awaited")
        async def awaited(_):
            await iii.state.set_async("late", "awaited", True)
            await asyncio.sleep(600)

        @iii.function("polite")
        def polite(_):
            iii.state.set("late", "polite", True)
            while not current_job().cancelled:
                time.sleep(0.01)

        @iii.function("in_a_query")
        def in_a_query(_):
            current_job().connection.execute("insert into effects values ('late')")
            current_job().connection.execute("select pg_sleep(600)")

        @iii.function("hasty", queue="patient", timeout=0.3)
        def hasty(_):
            polite(_)

        @iii.function("unlimited", timeout=None)
        def unlimited(_):
            pause_until("go")
    """)
    db.declare(patient={"max_retries": 2, "backoff_ms": 0})
    unlimited = rig.enqueue("unlimited")
    late = [rig.enqueue(name) for name in ("awaited", "polite", "in_a_query")]
    late.append(rig.enqueue("hasty", queue="patient"))
    rig.worker()
    for receipt in late:
        db.until(receipt, "dead")
        assert db.outcomes(receipt) == ["timed_out"] * 2
    project.mark("go")
    db.until(unlimited, "completed")
    assert db.count("iii.state") == db.count("effects") == 0


def test_a_handler_that_never_returns_gets_its_process_replaced(rig, project, db):
    db.declare(default={"max_retries": 1}, lane={"type": "fifo", "max_retries": 1})
    rig.write("""
        @iii.function("deaf", timeout=2)
        def deaf(name):
            started(name)
            iii.state.get("locks", "key", lock=True)
            time.sleep(600)
    """)
    deaf, behind = rig.enqueue("deaf", "deaf", "lane"), rig.enqueue("quick", queue="lane")
    neighbour, worker = rig.enqueue("buffered"), rig.worker(**NEVER)
    stuck = rig.until_run(name="deaf")

    until_logged(worker, "will be replaced")
    rig.until_working()
    db.rows("set lock_timeout = '10s'; insert into iii.state values ('locks', 'key', '1')")
    assert (db.status(deaf), db.status(behind)) == ("running", "queued")

    project.mark("go")
    assert rig.committed_once(neighbour) == 1
    db.until(behind, "completed")
    assert db.outcomes(deaf) == ["timed_out"]
    assert not is_alive(stuck)


def test_a_handler_that_holds_the_gil_past_its_timeout_is_killed(rig, db):
    db.declare(at_once={"max_retries": 1}, later={"max_retries": 1})
    rig.write("""
        @iii.function("hog", timeout=1)
        def hog(when):
            while when == "later" and not current_job().cancelled:
                time.sleep(0.01)
            hold_the_gil()
    """)
    receipts = [rig.enqueue("hog", queue, queue) for queue in ("at_once", "later")]
    for queue in ("at_once", "later"):
        rig.worker("-q", queue, **NEVER)
    db.until_drained()
    assert [db.outcomes(receipt) for receipt in receipts] == [["timed_out"]] * 2


def test_the_timeout_of_a_finished_job_does_not_kill_the_next(rig, project, db):
    db.declare(default={"type": "fifo", "max_retries": 1})
    rig.write("""
        iii.function("brief", timeout=1)(lambda _: None)
        iii.function("hog", timeout=None)(lambda _: hold_the_gil())
    """)
    rig.enqueue("brief")
    receipt = rig.enqueue("hog")
    rig.worker()
    project.until("holding")
    outlasted = "iii.job_status where id = %s and now() > started_at + '7.5 s'"
    eventually(lambda: db.count(outlasted, receipt))
    assert db.status(receipt) == "running"
    (project.folder / "gil").write_text(".")
    db.until(receipt, "completed")
    assert db.outcomes(receipt) == ["completed"]


def test_ending_a_transaction_needs_no_superuser(rig, project, db):
    role = db.value("select current_database()")
    db.rows(f"""
        create role {role} login;
        grant usage on schema iii to {role};
        grant all on all tables in schema iii to {role};
        grant all on all sequences in schema iii to {role}""")
    db.declare(default={"timeout_ms": 1000, "max_retries": 1})
    rig.write("""
        @iii.function("in_a_query")
        def in_a_query(_):
            current_job().connection.execute("select pg_sleep(600)")
    """)
    receipt = rig.enqueue("in_a_query")
    worker = rig.worker(III_DATABASE_URL=f"{db.url}&user={role}")
    db.until(receipt, "dead")
    assert "will be replaced" not in worker.log.read_text()
    assert db.count("pg_stat_activity where usename = %s and wait_event = 'PgSleep'", role) == 0
