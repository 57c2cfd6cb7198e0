"""`state.increment`, which holds no lock until the job commits."""

import random
import threading
from contextlib import suppress

import pytest

from iii_pgqueue import InvalidInput, current_job
from iii_pgqueue.testing import run_job


@pytest.mark.parametrize("own_transaction", [False, True])
def test_jobs_count_on_one_key_at_the_same_time(iii, db, own_transaction):
    db.declare(default={"backoff_ms": 0})
    together = threading.Barrier(5)

    @iii.function("f")
    def handler(_):
        if own_transaction:
            current_job().connection.execute("select 1")
        iii.state.increment("s", "k", 0.1, ["today", "total"])
        assert current_job().attempt == 2
        together.wait(30)

    handler.enqueue_many(range(20))
    iii.run(burst=True)
    assert iii.state.get("s", "k") == {"today": {"total": 2}}


@pytest.mark.parametrize("seed", range(8))
def test_a_handler_sees_its_own_increments_among_its_other_writes(iii, seed):
    rng = random.Random(seed)
    iii.state.increment("s", "k", 5)

    @iii.function("f")
    def handler(_):
        value = 5
        for _ in range(12):
            action, n = (
                rng.choice(["increment"] * 3 + ["set", "delete", "update", "open"]),
                rng.randrange(9),
            )
            if action == "increment":
                iii.state.increment("s", "k", n)
            elif action == "update":
                iii.state.update("s", "k", [{"type": "increment", "by": n}])
            elif action == "open":
                assert iii.state.list("s") == [value] * (value is not None)
                continue
            else:
                iii.state.set("s", "k", n) if action == "set" else iii.state.delete("s", "k")
            value = {"set": n, "delete": None}.get(action, (value or 0) + n)
            assert iii.state.get("s", "k") == value
        return value

    assert run_job(iii, handler.bind(0)) == iii.state.get("s", "k")


def test_a_block_that_rolls_back_takes_only_its_own_increments(iii):
    @iii.function("f")
    def handler(_):
        iii.state.increment("s", "k", 1)
        with suppress(InvalidInput), current_job().connection.transaction():
            iii.state.increment("s", "k", 10)
            iii.state.set("s", "k", 100)

    run_job(iii, handler.bind(0))
    assert iii.state.get("s", "k") == 1


def test_what_is_not_a_number_fails_only_its_own_job(iii, db):
    db.declare(default={"max_retries": 1})
    iii.state.set("s", "text", "seven")
    bad, good = iii.function("f")(lambda key: iii.state.increment("s", key)).enqueue_many(
        ["text", "n"]
    )
    iii.run(burst=True)
    assert 'can\'t increment state key "s" "text"' in iii.job(bad).last_error
    assert (db.status(good), iii.state.list("s")) == ("completed", [1, "seven"])
    for by in ("1", True, float("nan")):
        with pytest.raises(InvalidInput, match="by must be"):
            iii.state.increment("s", "n", by)
