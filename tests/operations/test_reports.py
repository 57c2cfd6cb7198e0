"""Searching, grouping errors and reading the audit log: what the CLI and the dashboard share."""

import random
import string
import uuid

import pytest
from operating import add_history

from iii_pgqueue import InvalidInput
from iii_pgqueue.db.jobs import encode_filter
from iii_pgqueue.db.pool import Pool
from iii_pgqueue.db.reports import Reports
from iii_pgqueue.operations.failures import told_apart
from support import eventually

LONG = "HTTPSConnectionPool(host='api.example.com'): " + "Max retries exceeded with url " * 12


@pytest.fixture
def reports(database_url):
    return Reports(Pool(database_url))


def patterns(db, errors):
    return db.column("select iii._error_pattern(e) from unnest(%s::text[]) e", list(errors))


def test_a_job_is_found_by_any_scrap(cli, iii, db):
    order = str(uuid.uuid4())
    nested = iii.enqueue("billing::charge", {"lines": [{"order": 48213}]}, queue="default")
    within = iii.enqueue("mail", {"subject": 'Order "A-48213" at 50%_off'}, queue="default")
    longer = iii.enqueue("mail", {"order": 9482130, "to": "Zoe@Example.com"}, queue="default")
    keyed = iii.enqueue("mail", {}, queue="default", dedupe_key="k-77", metadata={"for": order})
    iii.cancel(nested)

    def found(text):
        return cli.ids("jobs", "list", text)

    assert found("48213") == found(" 48213 ") == [within, nested]
    assert found("CHARG") == found(nested[-12:]) == found(f"…{nested[-8:]}") == [nested]
    assert found(nested[:23].upper()) == found(nested) == found('"order": 48213') == [nested]
    assert found('"A-48213"') == found("50%_") == [within]
    assert found("zoe@example") == [longer]
    assert found(order) == found("k-77") == [keyed]
    assert found("5_%") == found("4821") == []
    assert "give TEXT" in cli("jobs", "list", "--function", "charge")


def test_a_search_reads_a_bounded_stretch_of_waiting_jobs_too(reports, iii):
    receipts = iii.enqueue_many("f", [{"order": n} for n in range(2500)], queue="default")
    page = reports.search({"text": "7"}, 50, seconds=0)
    assert (page.jobs, page.next) == ([], receipts[-1001])
    assert [job["id"] for job in reports.search({"text": "7"}, 50, page.next).jobs] == [receipts[7]]


def test_a_mistyped_filter_is_refused(cli):
    with pytest.raises(InvalidInput, match="no filter queu"):
        encode_filter({"queu": "mail"})
    assert "narrows nothing" in cli("jobs", "list", "--payload", "{}", status=2)


def test_ids_of_any_kind_do_not_split_an_error(db):
    draw = random.Random(1)

    def drawn(alphabet, length):
        return "".join(draw.choices(alphabet, k=length))

    for make in (
        lambda: f"CardError: charge ch_{drawn(string.ascii_letters + string.digits, 14)} declined",
        lambda: f"LookupError: no upload {drawn('0123456789abcdef', draw.choice([8, 32]))}",
        lambda: f"KeyError: {draw.randrange(-5, 2000)}",
        lambda: f"DoesNotExist: {str(uuid.UUID(int=draw.getrandbits(128))).upper()} is gone",
        lambda: f"Timeout: took {draw.choice([3, 2.5, 1e-5])} s on 10.0.{draw.randrange(99)}.1:80",
        lambda: f"Bounce: {drawn(string.ascii_lowercase, 6)}@example.com is unknown",
        lambda: f"ValueError: no rows {draw.sample(range(999), draw.randrange(1, 5))}",
        lambda: f"UniqueViolation: duplicate key\nDETAIL:  Key (name)=({drawn('xyz', 9)}) exists.",
        lambda: f"APIError: Error code: 503 - {{'id': 'req_{drawn('0123456789abcdef', 24)}'}}",
    ):
        found = set(patterns(db, (make() for _ in range(200))))
        assert len(found) == 1, found


def test_errors_that_differ_are_told_apart(db):
    shapes = [
        *("Error code: {}", "APIError: status_code={}", "HTTP/1.1 {}", "<Response [{}]>"),
        *("HTTPError: {} Server Error: for url", "ApiError: {}", '{{"code": {}}}', "Http{}: no"),
        *("exit status {}", "upstream returned {}", "[Errno {}] failed", "HTTP Error {}: bad"),
    ]
    errors = [shape.format(code) for shape in shapes for code in (402, 503)]
    errors += [f"{LONG} {end}" for end in ("refused", "timed out")]
    errors += [f"{LONG} {middle} {LONG}" for middle in ("refused", "timed out")]
    errors += [f"ValidationError: 1 error\n{field}\n  required" for field in ("name", "email")]
    errors += ["KeyError: 'DATABASE_PASSWORD'", "KeyError: 'DATABASE_HOSTNAME'"]
    shown = told_apart(patterns(db, errors), 120)
    assert len(set(shown)) == len(errors), shown
    assert max(map(len, shown)) < 240


def test_dead_letters_have_true_totals_and_one_kind_can_be_redriven(cli, reports, db, kill):
    kill(
        *(f"charge ch_9fK{n}xQ declined" for n in range(12)),
        *(f"no upload {uuid.uuid4().hex}" for _ in range(11)),
        *["the disk is full"] * 10,
    )
    groups = cli.json("dlq", "errors")
    assert [(group["jobs"], group["error"]) for group in groups] == [
        (12, "RuntimeError: charge ch_# declined"),
        (11, "RuntimeError: no upload #"),
        (10, "RuntimeError: the disk is full"),
    ]
    assert "33 jobs with 3 errors in all" in cli("dlq", "errors", "--limit", "1")
    assert "Redrove 11 jobs" in cli("dlq", "redrive", "--cause", groups[1]["cause_id"])
    assert "Redrove 0 jobs" in cli("dlq", "redrive", "--cause", "mistyped")


def test_status_says_which_queue_is_failing_and_why(cli, iii, db, kill):
    kill("rare", "no route 1", "no route 2", queue="mail")
    db.declare(default={"backoff_ms": 3_600_000})
    retrying = iii.enqueue("fail", {"error": "gateway down"})
    iii.start()
    db.until(retrying, "retrying")
    text = cli("status")
    assert '"mail" is failing: all of its last 3 jobs failed' in text
    assert "fail: RuntimeError: no route" in text
    assert '"default" is failing: its last job failed' in text
    assert "gateway down" in text
    assert "its last job failed: RuntimeError: gateway down" in cli("doctor")

    add_history(db, 4, "mail", ago="0 s")
    assert [each["queue"] for each in cli.json("status")["failing"]] == ["default"]


def test_a_queue_that_keeps_no_history_is_not_failing_for_one_dead_job(reports, iii, db, kill):
    db.declare(mail={"max_retries": 1, "keep_completed_days": 0})
    kill("one bad address", queue="mail")
    iii.function("send")(lambda _: None).enqueue_many(range(9), queue="mail")
    iii.run(burst=True)
    eventually(lambda: db.rows("select iii._count_attempts()") and db.count("iii._counted"))
    db.rows("delete from iii._finished")  # as retention does
    assert [(each["failed"], each["ended"]) for each in reports.failures()] == [(1, 10)]


def test_one_action_is_one_entry_and_a_row_for_each_job(cli, reports, db, kill):
    receipts = [*kill("a", "b", "c"), *kill("d", queue="mail")]
    cli("dlq", "redrive", "--all")
    cli("queue", "pause", "mail")
    cli("jobs", "cancel", receipts[0])

    def entries(limit=3, **wanted):
        page = reports.audit(limit, **wanted)
        return [(e["action"], e["jobs"], e["queues"]) for e in page["entries"]]

    redrive = ("redrive", 4, ["default", "mail"])
    assert entries() == [("cancel", 1, ["default"]), ("pause", 0, ["mail"]), redrive]
    assert entries(1, before=reports.audit(2)["next"]) == entries(action="redrive") == [redrive]
    assert reports.audit(1, action="redrive")["next"] is None
    assert entries(job=receipts[3]) == [("redrive", 1, ["mail"])]
    assert entries(actor="nobody") == []
    assert db.count("iii.audit_log where action = 'redrive'") == 4
    assert "redrive by" in cli("jobs", "show", receipts[1])


def test_show_counts_every_child(cli, iii):
    child = iii.function("child")(lambda _: None)
    parent = iii.function("parent")(lambda _: len(child.enqueue_many(range(130)))).enqueue({})
    iii.run(burst=True)
    text = cli("jobs", "show", parent)
    assert "Children: 130 (130 completed)" in text
    assert f"jobs list --parent {parent}" in text
