"""The dedupe keys of release 0.1, which belonged to no function."""

import uuid
from contextlib import closing

from iii_pgqueue import register_worker
from iii_pgqueue.db.migrate import migrate
from iii_pgqueue.testing import drain
from support import Database, Project
from upgrade.releases import extract_released, project_on


def test_keys_keep_their_hold(empty_database_url, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    db = Database(empty_database_url)
    with closing(Project(tmp_path, db.url)) as project:
        old = project_on(extract_released(tmp_path / "released"), project)
        assert old.run("migrate").returncode == 0
    enqueue = "select iii.enqueue('default', 'f', '1', dedupe_key => %s, dedupe_for => %s)::text"
    waiting = db.value(enqueue, "waiting", None)
    purged = db.value(enqueue, "purged", "1 day")
    db.rows("delete from iii._jobs where id = %s", purged)
    migrate(db.url)

    iii = register_worker(db.url)
    try:
        f, other = iii.function("f")(lambda _: 1), iii.function("other")(lambda _: 2)
        assert f.enqueue(0, dedupe_key="purged") == other.enqueue(0, dedupe_key="purged") == purged
        assert f.enqueue(0, dedupe_key="waiting") == waiting

        # What that release's enqueue calls, if it was waiting for the migration.
        take, job = "select iii._take_key('default', %s, %s, %s)::text", str(uuid.uuid4())
        assert db.value(take, "waiting", job, None) == waiting
        assert db.value(take, "new", job, 3600) == job == other.enqueue(0, dedupe_key="new")

        assert other.enqueue(0, dedupe_key="waiting") != waiting
        drain(iii)
        assert f.enqueue(0, dedupe_key="waiting") != waiting
        db.rows("update iii._dedupe set expires_at = now() where key = 'purged'")
        made = {purged, f.enqueue(0, dedupe_key="purged"), other.enqueue(0, dedupe_key="purged")}
        assert len(made) == 3
    finally:
        iii.shutdown()
