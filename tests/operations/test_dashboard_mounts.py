"""The dashboard in Django and Flask, mounted as its page in the docs says."""

import subprocess
import sys

import pytest
from django.db.backends.postgresql.features import DatabaseFeatures
from flask import Flask, redirect
from operating import forms
from psycopg.conninfo import conninfo_to_dict

from iii_pgqueue import ConfigError
from iii_pgqueue.contrib.flask import init_app
from iii_pgqueue.dashboard.flask import mount
from support import ROOT, doc_blocks

IN_DJANGO, IN_FLASK = doc_blocks("dashboard.md", "python")

# Django's settings are global, so it gets a process of its own.
DJANGO_VISITS = """
import asyncio, django
from django.conf import settings

settings.configure(
    SECRET_KEY="test",
    ALLOWED_HOSTS=["testserver"],
    ROOT_URLCONF="urls",
    DATABASES={"default": DATABASE},
    INSTALLED_APPS=[
        "django.contrib.auth", "django.contrib.contenttypes", "django.contrib.sessions",
        "iii_pgqueue.contrib.django",
    ],
    MIDDLEWARE=[
        "django.contrib.sessions.middleware.SessionMiddleware",
        "django.middleware.common.CommonMiddleware",
        "django.middleware.csrf.CsrfViewMiddleware",
        "django.contrib.auth.middleware.AuthenticationMiddleware",
    ],
)
django.setup()

from django.contrib.auth.models import User
from django.core.management import call_command
from django.test import AsyncClient, Client
from django.urls import reverse
from operating import forms

call_command("migrate", verbosity=0)
web = Client(enforce_csrf_checks=True)
assert web.get(reverse("iii:dashboard")).url == "/accounts/login/?next=/iii/"
web.force_login(User.objects.create_user("customer"))
assert web.get("/iii/").status_code == web.post("/iii/pause?queue=default").status_code == 403

web.force_login(User.objects.create_user("staffer", is_staff=True))
assert web.get("/iii/style.css")["Content-Type"].startswith("text/css")
action, data = forms(web.get("/iii/").text)["Pause"]
assert web.post(action).status_code == 403
assert "The queue is paused" in web.post(action, data, follow=True).text


async def under_asgi():
    client = AsyncClient(enforce_csrf_checks=True)
    client.cookies = web.cookies
    action, data = forms((await client.get("/iii/queue?queue=default")).text)["Resume"]
    assert (await client.post(action, data)).url.startswith("/iii/queue?queue=default")


asyncio.run(under_asgi())
"""


def test_django_lets_in_only_staff(project, db):
    major = int(db.value("show server_version_num")) // 10_000
    if (major,) < DatabaseFeatures.minimum_database_version:
        pytest.skip("this Django does not support so old a PostgreSQL")
    address = conninfo_to_dict(db.url)
    database = {
        "ENGINE": "django.db.backends.postgresql",
        "NAME": address.pop("dbname"),
        **{key.upper(): value for key, value in address.items()},
    }
    (project.folder / "urls.py").write_text(IN_DJANGO)
    done = subprocess.run(
        [sys.executable, "-c", f"DATABASE = {database!r}\n{DJANGO_VISITS}"],
        cwd=project.folder,
        env=project.env | {"PYTHONPATH": f"{ROOT}/tests:{ROOT}/tests/operations"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    log = db.rows("select action, actor from iii.audit_log where action <> 'configure' order by at")
    assert log == [("pause", "staffer"), ("resume", "staffer")]


@pytest.fixture
def app(iii):
    app = Flask(__name__)
    app.secret_key = "test"
    init_app(iii, app)
    return app


def test_flask_lets_in_whom_the_host_names(app, db):
    exec(IN_FLASK, {"app": app})
    web = app.test_client()
    for path in ("/iii/", "/iii/jobs", "/iii/style.css"):
        assert web.get(path).status_code == 403
    with web.session_transaction() as session:
        session.update(user="admin", is_admin=True)
    action, data = forms(web.get("/iii", follow_redirects=True).text)["Pause"]
    assert web.post(action).status_code == 403
    assert "The queue is paused" in web.post(action, data=data, follow_redirects=True).text
    assert db.value("select actor from iii.audit_log") == "admin"
    assert 'href="/shop/iii/jobs"' in web.get("/iii/", base_url="http://localhost/shop").text


def test_flask_takes_no_other_answer_for_consent(app):
    answers = [redirect("/login"), ("denied", 401), "", False]
    mount(app, authorize=lambda: answers.pop(0))
    assert [app.test_client().get("/iii/").status_code for _ in range(4)] == [302, 403, 403, 403]


def test_flask_needs_a_check_and_a_client(app):
    with pytest.raises(ConfigError, match="authorize must be a function"):
        mount(app, authorize=None)
    with pytest.raises(ConfigError, match="init_app"):
        mount(Flask(__name__), authorize=lambda: None)
