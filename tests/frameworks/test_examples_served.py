"""The example applications, under gunicorn."""

import http.client
import json
import socket
import sys

import pytest
from framework_support import FLASK, MANAGE, copy_into, run, use_own_database

from support import III_PG, ROOT, Database, eventually

EXAMPLES = {
    "django_shop": (
        "wsgi",
        [[*MANAGE, "migrate"], [*MANAGE, "makemigrations", "--check"]],
        [*MANAGE, "iii", "worker"],
    ),
    "flask_service": (
        "app:create_app()",
        [[*FLASK, "create-tables"], [*FLASK, "iii", "migrate"]],
        [*III_PG, "worker", "app:create_app()"],
    ),
}


def post(address, order):
    connection = http.client.HTTPConnection("localhost")
    with socket.socket(socket.AF_UNIX) as connection.sock:
        connection.sock.connect(str(address))
        headers = {"Content-Type": "application/json"}
        connection.request("POST", "/orders", json.dumps(order), headers)
        response = connection.getresponse()
        return response.status, json.load(response)


@pytest.mark.parametrize("example", EXAMPLES)
def test_an_order_is_paid_once_and_a_refused_one_leaves_no_job(
    example, project, empty_database_url, monkeypatch
):
    application, set_up, worker = EXAMPLES[example]
    db = Database(empty_database_url)
    copy_into(project, ROOT / "examples" / example)
    use_own_database(project, db.url)
    for command in set_up:
        run(project, *command)
    gunicorn = [sys.executable, "-m", "gunicorn", "--preload", "--workers=2", "--bind=unix:web"]
    server = project.spawn([*gunicorn, application], HOME=str(project.folder))
    eventually(lambda: "Booting worker" in server.log.read_text())
    monkeypatch.chdir(project.folder)  # a socket's path must be short

    assert post("web", {"customer": "a@example.com", "cents": 10**6})[0] == 402
    assert db.count("iii.job_status") == db.count("shop_order") == 0
    answers = [post("web", {"customer": "a@example.com", "cents": n}) for n in (1, 2, 3, 4)]
    assert [(status, db.status(body["receipt"])) for status, body in answers] == [
        (201, "queued")
    ] * 4

    output = run(project, *worker, "--burst", "--processes=2")
    assert db.column("select status from shop_order") == ["paid"] * 4
    assert db.column("select cents from shop_payment order by id") == [1, 2, 3, 4]
    assert db.column("select outcome from iii.attempts") == ["completed"] * 8
    assert output.count("Receipt sent") == 4
