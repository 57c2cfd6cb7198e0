"""Release 0.1's schedules keep their missed tick and their true history."""

from contextlib import closing
from datetime import UTC, datetime

import pytest

from iii_pgqueue import InvalidInput, register_worker
from iii_pgqueue.db.migrate import migrate
from support import PREAMBLE, Database, Project
from upgrade.releases import extract_released, project_on, python

SCHEDULES = """
iii.register_function("f", str)
iii.schedule("fired", "@yearly", "f", 1)
iii.schedule("changed", {changed!r}, "f", 2)
config = dict(expression="0 0 9 * * 1")
iii.register_trigger(dict(type="cron", function_id="f", config=config))
"""
NEW_YEAR = datetime(datetime.now(UTC).year, 1, 1, tzinfo=UTC)


def test_schedules_go_on_where_they_were(empty_database_url, tmp_path):
    db = Database(empty_database_url)
    released = extract_released(tmp_path / "released")
    with (
        closing(Project(tmp_path, db.url)) as project,
        closing(project_on(released, project)) as old,
    ):
        old.run("migrate", check=True)
        rewind = "update iii._schedules set last_tick = now() - interval '2 years' where name "
        for changed, rewound in [
            ("@yearly", "in ('fired', 'changed')"),
            ("@yearly", "is null"),
            ("0 0 2 1 *", "like 'f %'"),
        ]:
            python(old, PREAMBLE + SCHEDULES.format(changed=changed) + "iii.run(burst=True)")
            db.rows(rewind + rewound)

    migrate(db.url)
    assert db.rows("select name, last_tick, iii_trigger from iii.schedules order by name") == [
        ("changed", None, False),
        ("f 0 0 9 * * 1", None, True),
        ("fired", NEW_YEAR, False),
    ]
    iii = register_worker(db.url)
    with pytest.raises(InvalidInput, match="until a worker of this release declares it"):
        iii.schedules.run_now("fired")
    exec(SCHEDULES.format(changed="0 0 2 1 *"), {"iii": iii})
    iii.run(burst=True)
    fired = db.column("select metadata ->> 'schedule' from iii.job_status order by 1")
    assert fired == ["changed", "f 0 0 9 * * 1", "fired"]
    assert f"{iii.schedules.get('f 0 0 9 * * 1').last_tick:%a}" == "Sun"
    assert iii.schedules.get("fired").payload == 1
    iii.shutdown()
