"""The dashboard in Django and Flask, mounted and proxied as its page in the docs says."""

import re
import subprocess
import sys

import hosts
import pytest
from django.db.backends.postgresql.features import DatabaseFeatures
from flask import Flask, redirect, render_template_string
from operating import forms, press, serve_dashboard

from iii_pgqueue import ConfigError, InvalidInput
from iii_pgqueue.contrib.flask import init_app
from iii_pgqueue.dashboard.flask import Operator, mount
from support import free_port


def check_through_the_proxy(web, db):
    """User 7 may operate."""
    page = web.get("/ops/login?user=7", follow_redirects=True)
    assert page.url.path == "/ops/iii/"
    assert re.search(r"iii_csrf=.*Path=/ops/iii/.*Secure|Secure.*Path=/ops/iii/", cookie(page))
    for link in set(re.findall(r'(?:href|src)="([^"?]*)"', page.text)):
        assert link.startswith("/ops/iii/")
        assert web.get(link).status_code == 200, link
    assert web.get("/ops/iii", follow_redirects=True).url == page.url

    action, data = forms(page.text)["Pause"]
    assert web.post(action).status_code == 403
    assert "The queue is paused" in press(web, "/ops/iii/", "Pause").text
    assert db.value("select actor from iii.audit_log order by at desc limit 1") == "7"

    read_only = web.get("/ops/ro/")
    assert (read_only.status_code, forms(read_only.text)) == (200, {})
    token = {"csrf": re.search(r"iii_csrf=(\w+)", cookie(read_only))[1]}
    assert "read-only" in web.post("/ops/ro/resume?queue=default", data=token).text

    # The session ends before a button is pressed, and the login page sends the user on.
    action, data = forms(web.get("/ops/iii/queue?queue=default").text)["Resume"]
    for name in ("session", "sessionid"):
        web.cookies.delete(name)
    login = web.post(action, data=data).headers["Location"]
    assert login.startswith("/ops/login?next=")
    page = web.get(f"{login}&user=7", follow_redirects=True)
    assert (page.url.path, page.url.params["queue"]) == ("/ops/iii/queue", "default")
    assert "Nothing was done" in page.text
    assert "The queue is resumed" in press(web, page.url, "Resume").text


def cookie(response):
    return response.headers["Set-Cookie"]


def check_on_the_wire(port, web):
    ours = (each for each in web.cookies.jar if each.path != "/ops/ro/")
    cookies = {"Cookie": "; ".join(f"{each.name}={each.value}" for each in ours)}
    form = cookies | {"Content-Type": "application/x-www-form-urlencoded"}
    token = f"csrf={web.cookies.get('iii_csrf', path='/ops/iii/')}"
    status, headers, body = hosts.on_the_wire(port, "POST /iii/resume?queue=default", form, token)
    assert (status, int(headers["content-length"])) == (303, len(body))

    status, headers, body = hosts.on_the_wire(port, "GET /iii/style.css", cookies)
    assert (status, int(headers["content-length"])) == (200, len(body))
    known = cookies | {"If-None-Match": headers["etag"]}
    status, headers, body = hosts.on_the_wire(port, "GET /iii/style.css", known)
    assert (status, headers.get("content-length", "0"), body) == (304, "0", b"")
    status, headers, _ = hosts.on_the_wire(port, "POST /iii/jobs", form, token)
    assert (status, "GET" in headers["allow"]) == (405, True)


@pytest.fixture
def django_project(project, db):
    major = int(db.value("show server_version_num")) // 10_000
    if (major,) < DatabaseFeatures.minimum_database_version:
        pytest.skip("this Django does not support so old a PostgreSQL")
    hosts.write_django(project, db.url)
    command = [sys.executable, "prepare.py"]
    done = subprocess.run(command, cwd=project.folder, env=project.env, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    return project


@pytest.mark.parametrize("server", ["gunicorn", "uvicorn"])
def test_django_behind_a_proxy(server, django_project, db, cluster):
    options = ["--root-path", "/ops"] if server == "uvicorn" else []
    process = hosts.serve(django_project, server, port := free_port(), *options)
    web = hosts.behind_nginx(django_project, port, free_port())
    check_through_the_proxy(web, db)
    check_on_the_wire(port, web)

    action, data = forms(web.get("/ops/iii/").text)["Pause"]
    for user, (sees, acts) in {1: (403, 403), 2: (200, 403), 9: (200, 303)}.items():
        page = web.get(f"/ops/login?user={user}", follow_redirects=True)
        assert (page.status_code, web.post(action, data=data).status_code) == (sees, acts)
        assert bool(forms(page.text)) == (acts == 303)
    assert "Traceback" not in process.log.read_text()

    name = db.value("select current_database()")
    admin = type(db)(cluster.url)
    admin.rows(f"alter database {name} allow_connections false")
    outage = web.get("/ops/iii/")
    assert (outage.status_code, web.get("/ops/iii/live.js").status_code) == (503, 200)
    assert "comes back by itself" in outage.text
    assert name not in outage.text
    admin.rows(f"alter database {name} allow_connections true")
    assert web.get("/ops/iii/").status_code == 200


@pytest.mark.parametrize("server", ["gunicorn", "uvicorn"])
def test_flask_behind_a_proxy(server, project, db):
    hosts.write(project, hosts.FLASK)
    process = hosts.serve(project, server, port := free_port())
    web = hosts.behind_nginx(project, port, free_port())
    for path in ("/ops/iii/", "/ops/iii/jobs", "/ops/iii/style.css"):
        assert web.get(path).status_code == 302
    check_through_the_proxy(web, db)
    check_on_the_wire(port, web)
    assert "Traceback" not in process.log.read_text()


def test_the_command_behind_a_proxy(project, db):
    port = serve_dashboard(project, III_DASHBOARD_AUTH="ops:secret")
    web = hosts.behind_nginx(project, port, free_port())
    assert web.get("/ops/").status_code == 401
    web.auth = ("ops", "secret")
    assert "Secure" in cookie(web.get("/ops/jobs"))
    done = press(web, "/ops/", "Pause")
    assert (done.url.path, "The queue is paused" in done.text) == ("/ops/", True)


@pytest.fixture
def app(iii):
    app = Flask(__name__)
    init_app(iii, app)
    return app


def test_flask_takes_nothing_that_a_view_returns_for_consent(app, caplog):
    with app.app_context():
        login_page = render_template_string("<form>{{ words }}</form>", words="Log in")
    refusals = [
        *((each, 403) for each in (login_page, "Unauthorized", b"no", {"error": 1}, ["no"])),
        *((each, 403) for each in ("", None, False, True, 401, iter(["no"]))),
        (redirect("/login"), 302),
        (("denied", 401), 401),
    ]
    answers = [answer for answer, _ in refusals]
    mount(app, authorize=lambda: answers.pop(0))
    responses = [app.test_client().get("/iii/") for _ in refusals]
    assert [each.status_code for each in responses] == [status for _, status in refusals]
    assert responses[0].text == login_page
    assert not any("iii-pgqueue" in each.text for each in responses)
    assert "to admit, Operator(name)" in caplog.text


def test_flask_may_admit_a_user_only_to_look(app):
    mount(app, authorize=lambda: Operator("support", read_only=True))
    page = app.test_client().get("/iii/")
    assert (page.status_code, forms(page.text)) == (200, {})


def test_flask_refuses_a_mistake_in_the_set_up(app):
    with pytest.raises(ConfigError, match="authorize must be a function"):
        mount(app, authorize=None)
    with pytest.raises(ConfigError, match="init_app"):
        mount(Flask(__name__), authorize=lambda: None)
    with pytest.raises(InvalidInput, match="Operator's name"):
        Operator(None)
    mount(app, authorize=lambda: None)
    with pytest.raises(ConfigError, match="already mounted"):
        mount(app, authorize=lambda: None, url_prefix="/iii/")
