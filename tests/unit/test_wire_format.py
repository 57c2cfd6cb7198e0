"""What an exchange sends, and how its answer is read."""

import json

from iii_pgqueue.db import effects, exchange, testing, workers
from iii_pgqueue.db.enqueue import Kind, NewJob
from iii_pgqueue.db.pool import Pool
from iii_pgqueue.sync_async import run

AWKWARD = {"text": 'a\ttab, a\nnewline, a "quote" and 🙂'}


def want(queue):
    return exchange.Want(queue, 0, 5, 0, [(0, 0, 0)], -(2**31), False)


def test_claims_of_several_queues_come_back_whole(iii, db):
    db.declare(a={"timeout_ms": 7}, b={}, c={})
    first = iii.enqueue("g", AWKWARD, queue="a", metadata=AWKWARD)
    others = iii.enqueue_many("f", [1, None], queue="c")
    pool = Pool(db.url)
    run(
        workers.declare(pool, workers.Declaration("1", "1", "w", ["a", "b", "c"], ["f", "g"]), True)
    )
    answer = run(exchange.exchange(pool, "1", 0, exchange.Report(), [*map(want, "abc")], 0))

    a, b, c = answer.claims
    assert (a.queue, a.timeout_ms, b.jobs, answer.fates) == ("a", 7, [], [])
    (job,) = a.jobs
    assert (job.id, job.function, job.attempt) == (first, "2", "1")
    assert json.loads(job.payload) == job.details()["metadata"] == AWKWARD
    assert [(job.id, job.payload, job.details()) for job in c.jobs] == [
        (others[0], "1", {}),
        (others[1], "null", {}),
    ]

    report = exchange.Report([first], {first: json.dumps(AWKWARD)})
    run(exchange.exchange(pool, "1", 0, report, [want("a")], 0))
    assert iii.wait(first, 0) == AWKWARD
    assert run(testing.claim(pool, "1", want("b"))).jobs == []


def test_effects_sort_their_keys_and_keep_each_queues_order():
    assert effects.encode(None) is effects.encode(effects.Effects()) is None
    first, later = effects.Effects(), effects.Effects()
    first.write(("s", "b"), "j1", "1")
    first.write(("s", "a"), "j1", None)
    later.write(("s", "b"), "j2", "2")
    later.add_jobs(
        [NewJob(Kind(q, "f", None), f"id{n}", "{}", "", "") for n, q in enumerate("zaz")]
    )
    first.extend(later)
    sent = json.loads(effects.encode(first))
    assert sent["writes"] == [["s", "a", "j1"], ["s", "b", "j2", 2]]
    assert [call[:3] for call in sent["jobs"]] == [["a", "f", "id1"], ["z", "f", "id0\nid2"]]
