"""The examples of docs/workflows.md run, and do what the page says."""

import threading
from types import SimpleNamespace

from iii_pgqueue.config import load_config
from iii_pgqueue.db.migrate import migrate
from support import doc_blocks, eventually


def test_the_import_the_saga_and_the_approval(db, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("III_DATABASE_URL", db.url)
    (tmp_path / "iii-config.yaml").write_text("".join(doc_blocks("workflows.md", "yaml")))
    migrate(db.url, load_config())
    db.rows("create table contacts (upload integer, email text)")
    money, mail, go_on = [], [], threading.Event()

    def read_rows(upload, first, count):
        if upload == 2 and first >= 50_000:
            go_on.wait(30)
        return (f"user{n}@example.com" for n in range(first, first + count))

    names = {
        "count_rows": lambda upload: 100_000,
        "read_rows": read_rows,
        "warehouse": SimpleNamespace(has_stock=lambda n: n == 1, ship=lambda n: f"parcel {n}"),
        "gateway": SimpleNamespace(
            charge=lambda order, idempotency_key: money.append(f"charge {order}") or order,
            refund=lambda charge: money.append(f"refund {charge}"),
        ),
        "mailer": SimpleNamespace(send=mail.append),
    }
    for block in doc_blocks("workflows.md", "python"):
        exec(block, names)
    assert db.rows("select count(*), count(distinct email) from contacts") == [(100_000, 100_000)]
    assert sorted(money) == ["charge 1", "charge 2", "refund 2"]
    assert mail == [f"Please look at expense 7 (day {day})" for day in (1, 2, 3)]

    iii, receipt = names["iii"], names["run_import"].enqueue(2)
    iii.start()
    try:
        eventually(lambda: names["percent_done"](receipt) == 50)
        eventually(lambda: db.count("iii.job_status where status = 'running'") == 20)
        assert iii.cancel(receipt)
        go_on.set()
        db.until_drained()
    finally:
        iii.shutdown(0)
    assert (db.status(receipt), iii.job(receipt).awaited) == ("cancelled", (200, 120, 0, 80))
    assert db.count("contacts where upload = 2") == 60_000
