"""The FastAPI example and the FastAPI page, under uvicorn."""

import sys

import httpx
from framework_support import copy_into, run, use_own_database

from support import III_PG, ROOT, Database, doc_blocks, eventually


def serve(project, **env):
    server = project.spawn([sys.executable, "-m", "uvicorn", "app:app", "--uds=web"], **env)
    eventually(lambda: "Uvicorn running" in server.log.read_text() or server.poll() is not None)
    # By a relative path, since a socket's must be short.
    return server, httpx.Client(transport=httpx.HTTPTransport(uds="web"), base_url="http://web")


def test_the_examples_writes_commit_once_through_a_failed_attempt(
    project, empty_database_url, monkeypatch
):
    db = Database(empty_database_url)
    copy_into(project, ROOT / "examples" / "fastapi_service")
    run(project, *III_PG, "migrate", "--database-url", db.url)
    use_own_database(project, db.url)
    monkeypatch.chdir(project.folder)
    server, web = serve(project)

    with web:
        answers = [
            web.post("/orders", json={"customer": "a@example.com", "cents": cents})
            for cents in (10**6, 1, 2, 3)
        ]
    assert [answer.status_code for answer in answers] == [402, 201, 201, 201]
    db.until_drained()
    server.terminate()
    server.wait(60)

    for answer in answers[1:]:
        assert db.outcomes(answer.json()["receipt"]) == ["failed", "completed"]
    assert db.column("select status from shop_order") == ["paid"] * 3
    assert db.column("select cents from shop_payment order by cents") == [1, 2, 3]
    assert (db.count("iii.job_status"), db.count("iii.workers")) == (6, 0)
    output = server.log.read_text()
    assert (output.count("Receipt sent"), output.count("Gateway closed")) == (3, 1)
    assert f"job_id={answers[1].json()['receipt']}" in output


def test_the_pages_example_runs(project, db, monkeypatch):
    db.rows("create table users (name text, welcomed boolean)")
    # The page's mail service is a view of the same application.
    mail = """
app.post("/send")(lambda: print("mail sent"))
real, transport = httpx.AsyncClient, httpx.ASGITransport(app)
httpx.AsyncClient = lambda **options: real(transport=transport, **options)
"""
    (project.folder / "app.py").write_text("".join(doc_blocks("fastapi.md", "python")) + mail)
    use_own_database(project, db.url)
    monkeypatch.chdir(project.folder)
    server, web = serve(project, MAIL_API="http://mail", PYTHONUNBUFFERED="1")
    with web:
        db.until(web.post("/users/ada").json(), "completed")
    assert db.rows("select * from users") == [("ada", True)]
    assert server.log.read_text().count("mail sent") == 1
