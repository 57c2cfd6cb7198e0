"""The comparisons. Job counts are sized for one to three seconds a measurement."""

from dataclasses import dataclass, replace

from case import NAP_SECONDS, Case


@dataclass(frozen=True)
class Side:
    label: str
    case: Case
    tunings: tuple = ()  # each is tried once, and the best is kept
    needs: str | None = None  # a program, without which it is left out


@dataclass(frozen=True)
class Row:
    name: str
    work: str
    ours: list[Side]
    against: list[Side]
    unit: str = "jobs/s"
    group: str = "default"
    ideal: float | None = None  # compared with in place of `against`
    since: str = "0.1"  # the first release that can run it


def ours(work, jobs, **options):
    return [Side("def", Case("ours", work, jobs, **options))]


def both(work, jobs, labels=("def", "async def"), **options):
    return [
        Side(label, Case("ours", work, jobs, style=style, **options))
        for label, style in zip(labels, ("sync", "async"), strict=True)
    ]


def peer(label, work, jobs, tunings=(), **options):
    module = label.lower().replace(" ", "_")
    case = Case(f"peers.{module}", work, jobs, **options)
    return Side(label, case, tunings, "redis-server" if module in ("bullmq", "celery") else None)


def pgqueuer(work, jobs, concurrency=10):
    batches = {10: (3, 5), 100: (25, 50), 400: (50, 100, 200)}[concurrency]
    return [peer("PGQueuer", work, jobs, batches, concurrency=concurrency)]


def graphile(concurrency):
    case = Case("peers.graphile", "noop", 8000, concurrency)
    return [
        Side("Graphile Worker", case, needs="node"),
        Side("Graphile Worker, prefetching", replace(case, jobs=80_000, tuning=500), needs="node"),
    ]


def upsert(concurrency):
    return Row(
        f"upsert-{concurrency}",
        f"each job upserts a row of its own, concurrency {concurrency}",
        both("upsert", 8000, concurrency=concurrency),
        pgqueuer("write", 5000, concurrency),
    )


def steps(concurrency, absurd_connections):
    return Row(
        f"steps-{concurrency}",
        f"three recorded steps, concurrency {concurrency}",
        both("steps", 5000, concurrency=concurrency),
        [
            peer("Absurd", "steps", 800, absurd_connections, concurrency=concurrency),
            peer("DBOS", "steps", 500, concurrency=concurrency),
        ],
    )


def feature(name, work, case, label, plain):
    """One of our features, against the nearest thing without it."""
    return Row(name, work, [Side("def", case)], [Side(label, plain)], group="features", since="0.2")


def hardship(name, work, usual, **burden):
    """Ourselves with a burden, against ourselves without it."""
    burdened = [Side("def", replace(usual, **burden))]
    return Row(name, work, burdened, [Side("ours without it", usual)], group="scale")


CALLS = ("sync", "async")
USUAL = Case("ours", "noop", 30_000)

ROWS = [
    Row(
        "noop-10",
        "no-op drain, concurrency 10",
        both("noop", 25_000),
        pgqueuer("noop", 7000) + graphile(10),
    ),
    Row(
        "noop-400",
        "no-op drain, concurrency 400",
        both("noop", 100_000, concurrency=400),
        pgqueuer("noop", 30_000, 400) + graphile(400),
    ),
    upsert(10),
    upsert(100),
    Row(
        "state-set-10",
        "each job writes a key, concurrency 10",
        both("write", 20_000),
        pgqueuer("write", 4000),
    ),
    Row(
        "state-set-400",
        "each job writes a key, concurrency 400",
        both("write", 60_000, concurrency=400),
        pgqueuer("write", 8000, 400),
    ),
    Row(
        "state-get-set",
        "state::get then state::set (the peer only writes)",
        both("read_write", 10_000),
        pgqueuer("write", 4000),
    ),
    Row(
        "follow-up",
        "each job enqueues a follow-up",
        both("follow_up", 18_000),
        pgqueuer("follow_up", 3000),
    ),
    Row(
        "fifo-groups",
        "FIFO, 1,000 groups, concurrency 10",
        ours("noop", 20_000, groups=1000),
        [peer("Procrastinate", "noop", 2000, groups=1000)],
    ),
    Row(
        "fifo-one",
        "FIFO, one group",
        ours("noop", 4000, groups=1),
        [peer("Oban", "noop", 700, concurrency=1)],
    ),
    Row(
        "enqueue",
        "single enqueue",
        both("enqueue", 8000, CALLS),
        [peer("PGQueuer", "enqueue", 5000)],
    ),
    Row(
        "floor",
        "single enqueue, beside a bare INSERT",
        [Side("sync", Case("ours", "enqueue", 8000))],
        [peer("bare INSERT", "enqueue", 8000)],
        group="reference",
    ),
    Row(
        "producers",
        "32 producers at once",
        both("enqueue", 16_000, CALLS, producers=32),
        [peer("PGQueuer", "enqueue", 8000, producers=32)],
    ),
    Row(
        "bulk",
        "bulk enqueue",
        [Side("sync", Case("ours", "bulk", 200_000))],
        [peer("awa", "bulk", 100_000)],
    ),
    Row(
        "latency",
        "enqueue to start on an idle worker, median",
        both("latency", 100),
        [peer("Oban", "latency", 100), peer("PGQueuer", "latency", 100)],
        unit="ms",
    ),
    Row(
        "django",
        "a Django handler inserts one ORM row",
        ours("orm", 3000),
        [peer("Procrastinate Django", "orm", 1200)],
    ),
    Row(
        "flask",
        "a Flask handler inserts one ORM row",
        ours("flask_orm", 3000),
        [peer("Procrastinate Flask", "flask_orm", 1000)],
    ),
    steps(10, (2, 5, 10)),
    steps(100, (4, 10, 20)),
    Row(
        "gather",
        "a gather, from enqueue to result, in children a second",
        ours("gather", 100_000, concurrency=100),
        [peer("DBOS", "gather", 500, concurrency=100)],
        since="0.2",
    ),
    Row(
        "signal",
        "signal to resumed, median",
        ours("signal", 50),
        [peer("DBOS", "signal", 50)],
        unit="ms",
        since="0.2",
    ),
    Row(
        "calls",
        "ten child jobs in a row, median",
        ours("calls", 20),
        [
            peer("DBOS", "calls", 6),
            Side("DBOS, children not queued", Case("peers.dbos", "inline_calls", 15)),
        ],
        unit="ms",
        since="0.2",
    ),
    feature(
        "typed",
        "a task with four typed arguments, concurrency 10",
        Case("ours", "typed", 20_000),
        "a plain function",
        Case("ours", "noop", 20_000),
    ),
    feature(
        "increment",
        "`increment` on one key, concurrency 10",
        Case("ours", "increment", 20_000),
        "`set` on many keys",
        Case("ours", "write", 20_000),
    ),
    feature(
        "fair-groups",
        "1,000 groups with `group_concurrency: 2`, concurrency 100",
        Case("ours", "noop", 40_000, 100, groups=1000, group_concurrency=2),
        "no groups",
        Case("ours", "noop", 40_000, 100),
    ),
    Row(
        "redis",
        "no-op drain, concurrency 10, beside Redis queues",
        ours("noop", 25_000),
        [peer("BullMQ", "noop", 5000), peer("Celery", "noop", 2000, ("prefork", "threads"))],
    ),
    hardship(
        "snapshot",
        "2 million jobs under an old snapshot, concurrency 400",
        Case("ours", "noop", 2_000_000, concurrency=400),
        old_snapshot=True,
    ),
    hardship(
        "snapshot-fifo",
        "200,000 FIFO jobs in 1,000 groups under an old snapshot",
        Case("ours", "noop", 200_000, groups=1000),
        old_snapshot=True,
    ),
    hardship(
        "backlog",
        "a backlog of 5 million against 50,000",
        Case("ours", "noop", 50_000),
        backlog=5_000_000,
    ),
    Row(
        "workers",
        "50 workers, 100 ms jobs, concurrency 200",
        ours("nap", 10_000, concurrency=200, workers=50),
        [],
        group="scale",
        ideal=200 / NAP_SECONDS,
    ),
    hardship("scheduled", "a million jobs scheduled for next week", USUAL, scheduled=10**6),
    hardship("paused", "beside a paused queue of a million", USUAL, paused=10**6),
    hardship("priorities", "1,000 distinct priorities", USUAL, priorities=1000),
]
