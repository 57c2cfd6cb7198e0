"""The examples in docs/audit.md and docs/operating.md."""

import shlex
import uuid
from datetime import timedelta
from string import Template

import psycopg
import pytest
from operating import Cli

from iii_pgqueue import Reject, current_job
from iii_pgqueue.db.call import os_user
from support import Database, doc_blocks

GRANT, WIDER_GRANT, *QUERIES = doc_blocks("audit.md", "sql")


@pytest.fixture
def shop(iii, db, cli):
    """Order o-1042 is declined at first, and orders o-9 and o-10 always are."""
    payment = {"type": "fifo", "message_group_field": "account_id"}
    db.declare(payment=payment, email={})
    db.declare(payment=payment | {"concurrency": 4})
    send = iii.function("emails::send", queue="email")(lambda _: None)

    @iii.function("payments::process", queue="payment")
    def process(payload):
        if payload["order"] != "o-1041" and current_job().attempt == 1:
            raise Reject("declined")
        iii.state.set("payments", payload["order"], "paid")
        send.enqueue({"to": "customer@example.com"})

    accounts = {"o-1041": 7, "o-1042": 7, "o-9": 8, "o-10": 8}
    receipts = {o: process.enqueue({"order": o, "account_id": n}) for o, n in accounts.items()}
    iii.run(burst=True)
    cli("dlq", "redrive", receipts["o-1042"])
    iii.run(burst=True)
    cli("dlq", "discard", receipts["o-9"])
    cli("queue", "pause", "payment")
    receipts["waiting"] = process.enqueue({"order": "o-11", "account_id": 9})
    return receipts


def test_an_auditor_gets_ten_answers(shop, db):
    role = f"auditor_{uuid.uuid4().hex}"
    db.rows(GRANT.replace("auditor", role))
    auditor = Database(db.url.replace("postgres@", f"{role}@"))
    me, pay, send = os_user(), "payments::process", "emails::send"
    expected = [
        [(pay, "completed", 1, "rejected"), (pay, "completed", 2, "completed")],
        [("paid", pay, {"order": "o-1042", "account_id": 7}, uuid.UUID(shop["o-1042"]))],
        [
            ("redrive", me, "postgres", "declined", "completed"),
            ("discard", me, "postgres", "declined", "cancelled"),
        ],
        [("email", 2), ("payment", 2)],
        [(pay, 5, 3), (send, 2, 0)],
        [(0, pay, "completed"), (1, send, "completed")],
        [("o-1041", 1, "completed"), ("o-1042", 1, "rejected"), ("o-1042", 2, "completed")],
        [("payment", pay, "declined", 1)],
        [("configure",), ("configure",), ("pause",)],
        [("payment", 1, True)],
    ]
    for query, rows in zip(QUERIES, expected, strict=True):
        assert [row[: len(rows[0])] for row in auditor.rows(query)] == rows, query
    assert auditor.rows(QUERIES[3])[0][2] > timedelta(0)
    assert auditor.rows(QUERIES[8])[1][1] == {"concurrency": [10, 4]}

    db.rows(WIDER_GRANT.replace("auditor", role))
    assert "payment" in Cli(auditor.url)("status")
    for write in ("delete from iii.audit_log", "select iii.enqueue('default', 'f', '{}')"):
        with pytest.raises(psycopg.errors.InsufficientPrivilege):
            auditor.rows(write)


def test_every_public_relation_and_column_has_a_comment(db):
    comments = db.rows(
        """select relname, attname, obj_description(c.oid, 'pg_class'),
                  col_description(c.oid, attnum)
           from pg_class c join pg_attribute on attrelid = c.oid and attnum > 0
           where relnamespace = 'iii'::regnamespace and relkind in ('r', 'v')
             and relname !~ '^_|^alembic'"""
    )
    assert len({row[0] for row in comments}) == 14
    assert [row[:2] for row in comments if not all(row)] == []


def test_the_operators_commands_run(shop, cli, db):
    lines = "".join(doc_blocks("operating.md", "sh")).splitlines()
    for line in lines:
        line = Template(line).substitute(RECEIPT=shop["waiting"], DEAD=shop["o-10"])
        # No worker is running, which `doctor` finds.
        assert cli(*shlex.split(line)[1:], status=int("doctor" in line))
    assert (db.status(shop["waiting"]), db.status(shop["o-10"])) == ("cancelled", "queued")
