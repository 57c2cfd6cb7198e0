"""Each connection is made as the framework makes it. The role's name stands in for a password."""

import json
import uuid

import pytest
from framework_support import FLASK, HERE, MANAGE, copy_into, run, through, use_own_database

from pooler import NEEDS_PGBOUNCER, start_pgbouncer
from support import III_PG, Database, eventually

BACKEND = """
from django.db.backends.postgresql import base

class DatabaseWrapper(base.DatabaseWrapper):
    def {method}
"""
METHODS = {
    "get_connection_params": """get_connection_params(self):
        return super().get_connection_params() | {"user": open("role").read()}""",
    "get_new_connection": """get_new_connection(self, params):
        return super().get_new_connection(params | {"user": open("role").read()})""",
}
DJANGO_JOBS = """
@job
def who(_):
    current_job().once("commits", lambda: ask("pg_advisory_xact_lock(8)"))
    with suppress(ZeroDivisionError):
        current_job().once("fails", lambda: (ask("pg_advisory_xact_lock(8)"), 1 / 0))
    return ask("current_user")

@job(timeout=1)
def slow(_):
    ask("pg_advisory_xact_lock(7), pg_sleep(60)")
"""
FLASK_APP = """
import os, psycopg2
from flask import Flask
from flask_sqlalchemy import SQLAlchemy
from sqlalchemy import event, text
from iii_pgqueue import register_worker
from iii_pgqueue.contrib.flask import init_app

db, iii, app = SQLAlchemy(), register_worker(), Flask(__name__)
app.config["SQLALCHEMY_DATABASE_URI"] = os.environ["URI"]
options = app.config["SQLALCHEMY_ENGINE_OPTIONS"] = {"pool_pre_ping": True}
if os.environ["HOW"] == "creator":
    options["creator"] = lambda: psycopg2.connect(os.environ["REAL"], user=open("role").read())
db.init_app(app)
with app.app_context():
    if os.environ["HOW"] == "do_connect":
        event.listen(db.engine, "do_connect", lambda *a: a[3].update(user=open("role").read()))
init_app(iii, app, db)

@iii.function("who", queue="default")
def who(_):
    return db.session.scalar(text("select current_user"))
"""


def new_role(db, options):
    role = f"role_{uuid.uuid4().hex}"
    db.rows(f"create role {role} {options}")
    return role


def django_site(project, url):
    copy_into(project, HERE / "django_project")
    use_own_database(project, url)
    with (project.folder / "store/jobs.py").open("a") as jobs:
        jobs.write(DJANGO_JOBS)


def survives_rotation(project, db, iii, command, queue, **env):
    first, second = new_role(db, "login superuser"), new_role(db, "login superuser")
    (project.folder / "role").write_text(first)
    project.spawn(command, **env)
    assert iii.wait(iii.enqueue("who", None, queue=queue), 60) == first

    (project.folder / "role").write_text(second)
    db.rows(f"alter role {first} nologin")
    db.rows(
        "select pg_terminate_backend(pid, 5000) from pg_stat_activity where usename = %s", first
    )
    assert iii.wait(iii.enqueue("who", None, queue=queue), 60) == second
    beats = "pg_stat_activity where usename = %s and query like '%%heartbeat%%'"
    eventually(lambda: db.count(beats, second))


@pytest.mark.parametrize("method", METHODS)
def test_a_django_backend_makes_each_connection(project, db, iii, method):
    django_site(project, db.url.replace("postgres@", "nobody@"))
    db.declare(once={})
    (project.folder / "rotating").mkdir()
    (project.folder / "rotating/base.py").write_text(BACKEND.format(method=METHODS[method]))
    with (project.folder / "settings.py").open("a") as settings:
        settings.write('DATABASES["default"]["ENGINE"] = "rotating"\n')
    survives_rotation(project, db, iii, [*MANAGE, "iii", "worker"], "once")


@pytest.mark.parametrize(
    ("how", "driver", "command"),
    [
        ("do_connect", "psycopg", [*III_PG, "worker", "app"]),
        ("creator", "psycopg2", [*FLASK, "iii", "worker"]),
    ],
)
def test_an_engine_makes_each_connection(project, db, iii, how, driver, command):
    (project.folder / "app.py").write_text(FLASK_APP)
    uri = through(driver, db.url.replace("postgres@", "nobody@"))
    env = {"HOW": how, "URI": uri, "REAL": db.url}
    survives_rotation(project, db, iii, command, "default", **env)
    assert "up to date" in run(project, *FLASK, "iii", "migrate", "--check", **env)


@pytest.mark.parametrize("pooled", [False, pytest.param(True, marks=NEEDS_PGBOUNCER)])
def test_the_role_that_django_assumes(project, empty_database_url, pooled):
    db = Database(empty_database_url)
    owner = new_role(db, "nologin")
    login = new_role(db, f"login noinherit in role {owner}")
    db.rows(f"alter database {db.value('select current_database()')} owner to {owner}")
    url = db.url.replace("postgres@", f"{login}@")
    django_site(project, start_pgbouncer(project, url) if pooled else url)
    project.env["OPTIONS"] = json.dumps({"assume_role": owner})
    run(project, *MANAGE, "iii", "migrate")
    project.spawn([*MANAGE, "iii", "worker"])
    for _ in range(2):  # the second has the connection that the first gave back
        receipt = db.value("select iii.enqueue('once', 'who', 'null')")
        db.until(receipt, "completed")
        assert db.value("select result from iii.job_status where id = %s", receipt) == owner

    db.rows("select iii.enqueue('once', 'slow', 'null')")
    held = "pg_locks where locktype = 'advisory' and objid = 7 and classid = 0"
    eventually(lambda: db.count(held))
    eventually(lambda: not db.count(held))
    if pooled:  # the pooler's other clients don't find themselves in our role
        others = Database(project.env["DATABASE_URL"])
        assert {others.value("select current_user") for _ in range(10)} == {login}
