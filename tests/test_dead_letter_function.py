"""`dead_letter_function` hears of every way to die, and not of its own."""

HANDLERS = """
    iii.register_function("fail", lambda _: 1 / 0)
    iii.register_function("crash", lambda _: os._exit(1))
    iii.register_function("report", lambda job: [job["id"], job["status"], job["last_error"]])

    @iii.function("reject")
    def reject(_):
        raise Reject("no")

    @iii.function("hang", timeout=0.1)
    async def hang(_):
        await asyncio.Event().wait()
"""


def test_it_gets_the_record_of_each_dead_job(iii, db, project, kind):
    db.declare(q=kind | {"max_retries": 1, "dead_letter_function": "report"})
    project.write(HANDLERS)
    causes = {"fail": "ZeroDivision", "reject": "no", "hang": "timed out", "crash": "process died"}
    made = {iii.enqueue(name, {"g": name}, queue="q"): cause for name, cause in causes.items()}
    project.burst("--processes", "2")

    reports = db.rows("select parent_id::text, result from iii.job_status where queue = 'default'")
    assert sorted(parent for parent, _ in reports) == sorted(made)
    for parent, (receipt, status, error) in reports:
        assert (receipt, status) == (parent, "dead")
        assert made[receipt] in error


def test_it_does_not_loop_on_its_own_failure(iii, db):
    db.declare(default={"max_retries": 1, "dead_letter_function": "report"})
    iii.register_function("report", lambda _: 1 / 0)
    iii.register_function("fail", lambda _: 1 / 0).enqueue(None)
    iii.run(burst=True)
    assert db.column("select function_id from iii.dead_letters order by 1") == ["fail", "report"]
