"""`keep_completed_days`."""

from iii_pgqueue import current_job
from support import eventually


def test_old_history_goes_and_dead_letters_and_the_audit_log_stay(iii, db):
    quick = {"backoff_ms": 0, "max_retries": 2, "concurrency": 200}
    db.declare(q=quick | {"keep_completed_days": 7}, all=quick | {"keep_completed_days": None})

    @iii.function("f", queue="q")
    def handler(failures):
        if current_job().attempt <= failures:
            current_job().once("step", str)
            raise ValueError

    handler.enqueue_many([0] * 4500 + [1] * 5)
    iii.cancel(handler.enqueue(0, dedupe_key="k", dedupe_for=0))
    dead, forever, recent = handler.enqueue(2), handler.enqueue(0, queue="all"), handler.enqueue(1)
    iii.run(burst=True)
    audited = db.count("iii.audit_log")
    db.rows("update iii._finished set finished_at = now() - interval '8 days'")
    db.rows(
        "update iii._finished set finished_at = now() - interval '6 days' where id = %s", recent
    )
    db.rows("update iii.dead_letters set failed_at = now() - interval '8 years'")

    iii.start()
    eventually(lambda: db.count("iii.job_status") == 3)
    assert set(db.column("select id::text from iii.job_status")) == {dead, forever, recent}
    assert (db.count("iii.attempts"), db.count("iii._steps"), db.count("iii._dedupe")) == (5, 2, 0)
    assert db.count("iii.audit_log") == audited
