"""The examples in the frameworks' pages. A Python block's first line names its file."""

import os
import sys
from pathlib import Path

import django
import pytest
from framework_support import MANAGE, copy_into, run, through, use_own_database

from support import ROOT, Database, doc_blocks


@pytest.fixture
def db(empty_database_url):
    return Database(empty_database_url)


def write_blocks(project, page):
    for block in doc_blocks(page, "python"):
        path = project.folder / block.partition("\n")[0].removeprefix("# ")
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("a" if path.name == "settings.py" else "w") as file:
            file.write(block)


def shell(project, script):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    return run(project, "sh", "-ec", script, PATH=path)


def test_django_page(project, db):
    use_own_database(project, db.url)
    copy_into(project, ROOT / "examples" / "django_shop")
    settings = project.folder / "settings.py"
    settings.write_text(settings.read_text().replace('"iii_pgqueue.contrib.django", ', ""))
    write_blocks(project, "django.md")
    write_blocks(project, "testing.md")
    jobs, tasks = doc_blocks("django.md", "sh")
    has_tasks = django.VERSION >= (6,)
    if not has_tasks:
        settings.write_text(settings.read_text() + "del TASKS\n")

    shell(project, jobs)
    assert db.column("select cents from shop_payment") == [1200]
    assert "Ran 1 test" in run(project, *MANAGE, "test", "shop")
    if has_tasks:
        shell(project, tasks)
        assert db.column("select status from shop_order") == ["refunded"]


def test_flask_page(project, db):
    use_own_database(project, through("psycopg", db.url))
    write_blocks(project, "flask.md")
    migrate, *workers = doc_blocks("flask.md", "sh")[0].splitlines()
    shell(project, migrate)
    script = (
        "from app import *\n"
        "app = create_app()\n"
        "with app.app_context(): db.create_all()\n"
        "assert app.test_client().post('/users', json={'email': 'a@example.com'}).json['receipt']"
    )
    run(project, sys.executable, "-c", script)
    shell(project, "\n".join(workers))
    assert db.rows('select email, credit from "user"') == [("a@example.com", 500)]


def test_sqlalchemy_page(project, db):
    del project.env["III_DATABASE_URL"]
    project.env["DATABASE_URL"] = through("psycopg", db.url)
    write_blocks(project, "sqlalchemy.md")
    (project.folder / "alembic.ini").write_text(
        "[alembic]\nscript_location = alembic\nprepend_sys_path = .\npath_separator = os\n"
    )
    shell(project, "alembic upgrade head; python billing.py; alembic check")
    assert db.column("select status from invoice") == ["issued"]
    shell(project, "python -c 'from reminders import *; remind.enqueue(1); iii.run(burst=True)'")
    assert db.column("select status from invoice") == ["reminded"]


def test_testing_page(project):
    write_blocks(project, "testing.md")
    project.env["III_DATABASE_URL"] = f"postgresql:///none?host={project.folder}"
    assert "4 passed" in shell(project, "pytest test_greetings.py test_refunds.py")


def test_coming_from_page(project, database_url):
    Database(database_url).declare(default={"backoff_ms": 0})
    write_blocks(project, "coming-from.md")
    shell(project, "python retries.py")
    assert Database(database_url).count("iii.dead_letters") == 1
