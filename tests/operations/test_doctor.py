"""`iii-pg doctor`."""

import json
from pathlib import Path

from click.testing import CliRunner
from operating import Cli

from iii_pgqueue import Reject
from iii_pgqueue.cli import main
from iii_pgqueue.operations import doctor
from pooler import NEEDS_PGBOUNCER, start_pgbouncer
from support import eventually


def faults(url, check):
    done = CliRunner().invoke(main, ["doctor", "--json", "--database-url", url])
    findings = json.loads(done.stdout)
    assert done.exit_code == any(each["level"] == "problem" for each in findings)
    return [
        f"{each['level']}: {each['message']} / {each['advice']}"
        for each in findings
        if each["check"] == check and each["level"] != "ok"
    ]


def test_a_sound_set_up_passes(cli, iii, db):
    iii.function("f")(lambda _: None)
    iii.start()
    eventually(lambda: db.count("iii.workers"))
    unwell = [each["message"] for each in cli.json("doctor") if each["level"] != "ok"]
    assert unwell == ["fsync is off: a power failure can corrupt the database"]
    assert "every queue has one" in cli("doctor")


def test_an_unreachable_database_shows_no_password(tmp_path):
    text = Cli(f"postgresql://me:hunter2@/db?host={tmp_path}")("doctor", status=1)
    assert "can't reach the database" in text
    assert "hunter2" not in text


def test_a_missing_or_stale_schema_is_a_problem(empty_database_url, db):
    assert "0001 is not applied / Run `iii-pg migrate`" in faults(empty_database_url, "schema")[0]
    db.rows("comment on table iii.alembic_version is 'older'")
    assert "another release" in faults(db.url, "schema")[0]


def test_settings_are_compared_with_the_file(cli, db):
    Path("iii-config.yaml").write_text("queue_configs: {default: {concurrency: 4}, new: {}}")
    changed, added = faults(db.url, "settings")
    assert "concurrency is 10 in the database and 4 in the file" in changed
    assert '"new" is in the file only' in added
    assert db.count("iii.queues") == 1
    Path("iii-config.yaml").write_text("queue_configs: {default: {concurency: 4}}")
    assert "did you mean 'concurrency'" in faults(db.url, "settings")[0]


def test_stuck_jobs_are_problems(cli, iii, db):
    db.declare(fifo={"type": "fifo", "on_dead_letter": "hold"}, idle={}, unserved={})

    @iii.function("refuse", queue="fifo")
    def refuse(payload):
        raise Reject

    dead = refuse.enqueue({})
    iii.enqueue("missing", {}, queue="default")
    iii.enqueue("refuse", {}, queue="unserved")
    iii.start(["default", "fifo"])
    db.until(dead, "dead")
    cli("queue", "pause", "idle")

    idle, unserved = faults(db.url, "workers")
    assert idle.startswith('warning: queue "idle" has no worker')
    assert unserved.startswith('problem: queue "unserved" has no worker')
    assert '"missing" (1 job)' in faults(db.url, "functions")[0]
    assert "1 group held by a dead job / See `iii-pg dlq list" in faults(db.url, "groups")[0]
    assert "iii-pg queue resume idle" in faults(db.url, "queues")[1]


def test_an_old_snapshot_is_named(cli, db, monkeypatch):
    monkeypatch.setattr(doctor, "_OLD_TRANSACTIONS", 5000)
    with db.connect(autocommit=True) as report:
        report.execute("begin isolation level repeatable read; select from iii.queues")
        assert faults(db.url, "snapshots") == []
        db.rows(
            "do $$ begin for i in 1..5000 loop perform txid_current(); commit; end loop; end $$"
        )
        (found,) = faults(db.url, "snapshots")
        assert f"pg_terminate_backend({report.info.backend_pid})" in found


def test_bloat_is_named(cli, db):
    db.rows("alter table iii._group_checks set (autovacuum_enabled = off)")
    db.rows("insert into iii._group_checks select now(), 'q', '' from generate_series(0, 100000)")
    db.rows("delete from iii._group_checks")
    (found,) = eventually(lambda: faults(db.url, "bloat"))
    assert "vacuum iii._group_checks" in found


@NEEDS_PGBOUNCER
def test_a_pooler_is_noticed(project, db):
    assert "workers poll" in faults(start_pgbouncer(project, db.url), "pooler")[0]
