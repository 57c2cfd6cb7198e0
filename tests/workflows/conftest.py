import pytest


@pytest.fixture(autouse=True)
def _quick_retries_and_a_table(db):
    db.declare(default={"backoff_ms": 0})
    db.rows("create table rows (name text unique deferrable initially deferred)")


@pytest.fixture
def rows(db):
    return lambda: db.column("select name from rows order by name")


@pytest.fixture
def dies_at_once(iii, db):
    """Runs a handler, and returns the error that sent it to the dead letters with no retry."""

    def run(handler):
        receipt = iii.function("mistaken")(handler).enqueue(None)
        iii.run(burst=True)
        assert (db.status(receipt), db.outcomes(receipt)) == ("dead", ["rejected"])
        return iii.job(receipt).last_error

    return run
