"""Seeded trees of workflows on real workers, with signals, cancels and redrives, against a model.

The seed fixes the trees and the operator's choices. What they race with is up to the machine.
"""

import os
from contextlib import ExitStack
from random import Random

import pytest

from chaos import trees
from iii_pgqueue import register_worker
from support import eventually

SEEDS = range(int(os.environ.get("III_TEST_SEEDS", "2")))
_BUSY = f"""select exists (select from iii.job_status where finished_at is null)
    or exists (select from iii._wait_checks) or exists (select from {trees.REDRIVABLE})"""


@pytest.fixture
def operator(iii, db):
    """Given a seed, it starts two workers. They never poll, so a lost notification shows."""
    usual = {"backoff_ms": 0, "poll_interval_ms": 60_000}
    db.declare(**{name: settings | usual for name, settings in trees.QUEUES.items()})

    def start(seed):
        made = trees.Operator(db, iii, Random(seed))
        for _ in range(2):
            worker = register_worker(db.url)
            trees.register(worker)
            worker.start()
            stack.callback(worker.shutdown, grace=0)
        return made

    with ExitStack() as stack:
        yield start


@pytest.mark.parametrize("seed", SEEDS)
def test_every_tree_ends_as_the_model_says(db, operator, seed):
    operator = operator(seed)
    with db.connect(autocommit=True) as connection:
        for _ in range(30):
            operator.start(connection)
            operator.meddle(connection)

        def settled():
            operator.redrive_all(connection)
            return not connection.execute(_BUSY, []).fetchone()[0]

        try:
            eventually(settled, 40)
        finally:
            assert trees.check(db) == {}
    assert db.count("iii.job_status where status = 'completed'") > 30
    assert db.count("iii.attempts where outcome = 'failed' and error not like '%planned%'") == 0


def test_the_model_sees_a_lost_wake_up_even_after_the_sweep_has_mended_it(iii, db):
    db.declare(**trees.QUEUES)
    trees.Operator(db, iii, Random(0))
    trees.register(iii)
    plan = {"path": "0", "steps": [["listen", 0]], "then": "complete"}
    receipt = iii.enqueue("flow", plan, queue="flows")
    db.rows("insert into flow_plan select id, payload from iii.job_status")
    iii.run(burst=True)
    iii.signal(receipt, "outside", 0)
    db.rows("delete from iii._wait_checks")
    assert trees.check(db) == {"a job was left suspended": ["0"]}
    db.rows("select iii._sweep()")
    iii.run(burst=True)
    assert list(trees.check(db)) == ["a wake-up was lost, and only the sweep made up for it"]
