"""Everything that reads works for a role that may only select, and on a replica."""

import pytest
from operating import Cli, forms
from psycopg.conninfo import conninfo_to_dict, make_conninfo
from werkzeug.test import Client

from iii_pgqueue.dashboard import Dashboard, Standalone
from iii_pgqueue.db.pool import Pool


@pytest.fixture
def replica_url(cluster, db, history):
    folder = cluster.data_dir.parent / "replica"
    source = ["--dbname", cluster.url, "--checkpoint=fast", "--no-sync"]
    cluster.run("pg_basebackup", *source, "--write-recovery-conf", "-D", folder)
    port = int(conninfo_to_dict(db.url)["port"]) + 1  # only the name of a socket in that folder
    cluster.run("pg_ctl", "start", "--wait", "-D", folder, "-l", folder / "log", "-o", f"-p {port}")
    yield make_conninfo(db.url, port=port)
    cluster.run("pg_ctl", "stop", "--wait", "-D", folder, "-m", "immediate")


@pytest.fixture
def history(iii, db, kill):
    db.declare(slow={"type": "fifo", "rate_limit": "1/h"})
    iii.state.set("scope", "key", 1)
    return [*kill("boom"), iii.enqueue("fail", {}, queue="slow")]


@pytest.mark.parametrize("reader", ["reader_url", "replica_url"])
def test_a_reader_sees_everything_and_changes_nothing(reader, request, history, db, tmp_path):
    url = request.getfixturevalue(reader)
    cli = Cli(url)
    dead, waiting = history
    assert cli.json("status")["queues"][0]["dead"] == 1
    assert set(cli.ids("jobs", "list")) == {dead, waiting}
    assert "No worker serves" in cli("jobs", "show", waiting)
    assert "boom" in cli("dlq", "errors")
    assert cli("state", "get", "scope", "key") == "1\n"
    (tmp_path / "iii-config.yaml").write_text("queue_configs: {slow: {type: fifo}}")
    findings = cli("doctor", status=1)
    assert 'rate_limit is "1/h" in the database' in findings
    assert "vacuum is keeping up" in findings

    pool = Pool(url)
    web = Client(Standalone(Dashboard(lambda: pool)))
    for page in ("", "jobs", f"jobs/{dead}", "dead", "workers", "schedules", "topics", "audit"):
        response = web.get(f"/{page}")
        assert (response.status_code, forms(response.text)) == (200, {})
        assert "read-only" in response.text

    refusal = cli("dlq", "redrive", dead, status=1)
    assert ("permission denied" if reader == "reader_url" else "read-only") in refusal
    assert db.status(dead) == "dead"
