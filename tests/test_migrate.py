import io
import subprocess
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import alembic.command
import alembic.config
import psycopg
import pytest
import sqlalchemy
from click.testing import CliRunner

from iii_pgqueue.cli import main
from iii_pgqueue.cli.common import Target
from iii_pgqueue.config import load_config
from iii_pgqueue.db.migrate import check, migrate, script, upgrade
from iii_pgqueue.errors import ConfigError, SchemaError

ODD_NAME = "50% o'clock :x \\ $$ 🙂"
CONFIG = load_config({"queue_configs": {ODD_NAME: {"type": "fifo", "rate_limit": "5/s"}}})


def run(url, statement):
    with psycopg.connect(url, autocommit=True) as connection:
        cursor = connection.execute(statement)
        return cursor.fetchall() if cursor.description else None


def installed(url):
    return bool(run(url, "select 1 from pg_namespace where nspname = 'iii'"))


def engine(url, driver="psycopg"):
    url = url.replace("postgresql:", f"postgresql+{driver}:")
    return sqlalchemy.create_engine(url, poolclass=sqlalchemy.NullPool)


def test_it_installs_once_and_check_changes_nothing(empty_database_url):
    url = empty_database_url
    assert check(url, CONFIG).revisions[0] == "0001"
    assert not installed(url)
    assert migrate(url, CONFIG).revisions[0] == "0001"
    assert set(run(url, "select name from iii.queues")) == {("default",), (ODD_NAME,)}
    assert not migrate(url, CONFIG).changed
    assert not check(url, CONFIG).changed


def test_several_at_once_under_awkward_defaults(empty_database_url):
    url = empty_database_url
    [(name,)] = run(url, "select current_database()")
    run(url, f"alter database {name} set default_transaction_isolation = serializable")
    run(url, f"alter database {name} set search_path = ''")
    with ThreadPoolExecutor(4) as pool:
        reports = list(pool.map(lambda _: migrate(url, CONFIG), range(4)))
    assert sum(report.changed for report in reports) == 1


def test_a_role_that_owns_only_the_schema(empty_database_url):
    role = f"role_{uuid.uuid4().hex}"
    run(empty_database_url, f"create role {role} login; create schema iii authorization {role}")
    url = empty_database_url.replace("postgres@", f"{role}@")
    assert migrate(url, CONFIG).changed
    assert not check(url, CONFIG).changed


def test_a_newer_database_is_left_alone(database_url):
    run(database_url, "update iii.alembic_version set version_num = '9999'")
    with pytest.raises(SchemaError, match=r"9999.*upgrade iii-pgqueue"):
        migrate(database_url)
    assert run(database_url, "table iii.alembic_version") == [("9999",)]


def test_stale_definitions_wait_for_a_reader_without_blocking_it(database_url):
    url = database_url
    run(url, "comment on table iii.alembic_version is 'an older checksum'")
    waiting = "select 1 from pg_locks where not granted and relation = 'iii._all_jobs'::regclass"
    with ThreadPoolExecutor(1) as pool, psycopg.connect(url) as reader:
        reader.execute("table iii.job_status")
        migration = pool.submit(migrate, url)
        while not run(url, waiting):
            assert not migration.done()
            time.sleep(0.005)
        # Each of these would deadlock with a migration that kept its locks while it waited.
        for (view,) in run(url, "select viewname from pg_views where schemaname = 'iii'"):
            reader.execute(f"table iii.{view}")
        assert run(url, "select count(*) from iii.job_status") == [(0,)]
    assert migration.result().definitions
    assert not check(url).changed


def test_a_refused_change_undoes_the_whole_migration(database_url):
    migrate(database_url, load_config({"queue_configs": {"q": {}}}))
    run(database_url, "select iii.enqueue('q', 'f', '{}')")
    with pytest.raises(ConfigError, match="q"):
        migrate(database_url, load_config({"queue_configs": {"a": {}, "q": {"type": "fifo"}}}))
    assert set(run(database_url, "select name from iii.queues")) == {("default",), ("q",)}


def test_psql_can_apply_the_script(cluster, empty_database_url):
    psql = [cluster.bindir / "psql", "-Xq", "-v", "ON_ERROR_STOP=1", empty_database_url]
    subprocess.run(psql, input=script(CONFIG).encode(), check=True)
    assert not check(empty_database_url, CONFIG).changed


@pytest.mark.parametrize("driver", ["psycopg", "psycopg2"])
def test_upgrade_joins_the_callers_transaction(empty_database_url, driver):
    with engine(empty_database_url, driver).connect() as connection:
        upgrade(connection, CONFIG)
        assert connection.exec_driver_sql("show lock_timeout").scalar() == "0"
        assert connection.exec_driver_sql("show check_function_bodies").scalar() == "on"
        connection.rollback()
        assert not installed(empty_database_url)
        upgrade(connection, CONFIG)
        connection.commit()
    assert not check(empty_database_url, CONFIG).changed


def test_upgrade_inside_a_hosts_revision(empty_database_url, tmp_path):
    (tmp_path / "versions").mkdir()
    (tmp_path / "env.py").write_text(
        "from alembic import context\n"
        "context.configure(context.config.attributes['connection'])\n"
        "context.run_migrations()\n"
    )
    (tmp_path / "versions" / "host.py").write_text(
        "from alembic import context, op\n"
        "from iii_pgqueue.db import migrate\n"
        "revision, down_revision = 'host', None\n"
        "def upgrade():\n"
        "    migrate.upgrade(op.get_bind())\n"
        "    assert not context.is_offline_mode()\n"
        "    op.execute('create table afterwards as select 1')\n"
    )
    host = alembic.config.Config()
    host.set_main_option("script_location", str(tmp_path))
    with engine(empty_database_url).begin() as host.attributes["connection"]:
        alembic.command.upgrade(host, "head")
    assert run(empty_database_url, "table public.alembic_version") == [("host",)]
    assert run(empty_database_url, "table afterwards") == [(1,)]
    assert not check(empty_database_url).changed


def test_alembics_own_command_line_finds_our_revisions(database_url, monkeypatch):
    monkeypatch.setenv("III_DATABASE_URL", database_url)
    project = alembic.config.Config(stdout=io.StringIO())
    project.set_main_option("script_location", str(Path(__file__).parent.parent / "migrations"))
    alembic.command.current(project)
    assert "(head)" in project.stdout.getvalue()


def test_the_command_reports_differences(database_url):
    def invoke(concurrency, *options):
        host = Target(database_url, {"queue_configs": {"q\x1b": {"concurrency": concurrency}}})
        result = CliRunner().invoke(main, ["migrate", *options], obj=host)
        return result.exit_code, result.stdout.splitlines()[0]

    assert invoke(1, "--check") == (1, r"queue q\x1b: missing")
    assert invoke(1) == (0, r"queue q\x1b: added")
    assert invoke(2, "--check") == (1, r"queue q\x1b: concurrency 1 -> 2")
    assert invoke(1, "--check") == (0, "The database is up to date.")


def test_a_failure_is_one_line_without_the_password(cluster):
    url = cluster.url_for("absent").replace("postgres@", "postgres:hunter2@")
    result = CliRunner().invoke(main, ["migrate", "--database-url", url], obj=Target(None, {}))
    [line] = result.output.splitlines()
    assert result.exit_code == 1
    assert '"absent" does not exist' in line
    assert "hunter2" not in line
