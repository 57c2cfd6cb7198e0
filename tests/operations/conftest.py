import threading
import uuid

import pytest
from operating import Cli, visitor


@pytest.fixture
def cli(database_url, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Cli(database_url)


@pytest.fixture
def web(database_url):
    return visitor(database_url)


@pytest.fixture
def kill(iii, db):
    """Makes dead letters, one for each error, and returns their receipts."""
    db.declare(default={"max_retries": 1}, mail={"max_retries": 1})

    @iii.function("fail")
    def fail(payload):
        raise RuntimeError(payload["error"])

    def kill(*errors, queue="default", **payload):
        receipts = [fail.enqueue({"error": error, **payload}, queue=queue) for error in errors]
        iii.run(burst=True)
        return receipts

    return kill


@pytest.fixture
def reader_url(db):
    """The URL of a role that may only select."""
    role = f"reader_{uuid.uuid4().hex}"
    db.rows(f"create role {role} login")
    db.rows(f"grant usage on schema iii to {role}")
    db.rows(f"grant select on all tables in schema iii to {role}")
    return db.url.replace("postgres@", f"{role}@")


@pytest.fixture
def gate(iii):
    """The function `block` runs until this is set."""
    gate = threading.Event()
    iii.function("block")(lambda _: gate.wait(60))
    yield gate
    gate.set()
