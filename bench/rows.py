"""The comparisons. Job counts are sized for two or three seconds a measurement."""

from dataclasses import dataclass, replace

from case import NAP_SECONDS, Case


@dataclass(frozen=True)
class Side:
    label: str
    case: Case
    tunings: tuple = ()  # each is tried once, and the best is kept
    on_redis: bool = False


@dataclass(frozen=True)
class Row:
    name: str
    work: str
    ours: list[Side]
    against: list[Side]  # the best of them counts
    target: float | None = None  # None is for information
    unit: str = "jobs/s"
    group: str = "default"
    ideal: float | None = None  # compared with in place of `against`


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
    return Side(label, case, tunings, on_redis=module in ("bullmq", "celery"))


def pgqueuer(work, jobs, concurrency=10):
    batches = {10: (3, 5), 400: (50, 100, 200)}[concurrency]
    return [peer("PGQueuer", work, jobs, batches, concurrency=concurrency)]


def hardship(name, work, target, usual, **burden):
    """Ourselves with a burden, against ourselves without it."""
    burdened = [Side("def", replace(usual, **burden))]
    return Row(name, work, burdened, [Side("ours without it", usual)], target, group="scale")


CALLS = ("sync", "async")
USUAL = Case("ours", "noop", 30_000)

ROWS = [
    Row("noop-10", "no-op drain, concurrency 10", both("noop", 25_000), pgqueuer("noop", 7000), 3),
    Row(
        "noop-400",
        "no-op drain, concurrency 400",
        both("noop", 100_000, concurrency=400),
        pgqueuer("noop", 30_000, 400),
        3,
    ),
    Row(
        "state-set-10",
        "each job writes a key, concurrency 10",
        both("write", 20_000),
        pgqueuer("write", 4000),
        5,
    ),
    Row(
        "state-set-400",
        "each job writes a key, concurrency 400",
        both("write", 60_000, concurrency=400),
        pgqueuer("write", 8000, 400),
        5,
    ),
    Row(
        "state-get-set",
        "state::get then state::set (the peer only writes)",
        both("read_write", 10_000),
        pgqueuer("write", 4000),
        2,
    ),
    Row(
        "follow-up",
        "each job enqueues a follow-up",
        both("follow_up", 18_000),
        pgqueuer("follow_up", 3000),
        5,
    ),
    Row(
        "fifo-groups",
        "FIFO, 1,000 groups, concurrency 10",
        ours("noop", 20_000, groups=1000),
        [peer("Procrastinate", "noop", 2000, groups=1000)],
        10,
    ),
    Row(
        "fifo-one",
        "FIFO, one group",
        ours("noop", 4000, groups=1),
        [peer("Oban", "noop", 700, concurrency=1)],
        5,
    ),
    Row(
        "enqueue",
        "single enqueue",
        both("enqueue", 8000, CALLS),
        [peer("PGQueuer", "enqueue", 5000)],
        2,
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
        2,
    ),
    Row(
        "bulk",
        "bulk enqueue",
        [Side("sync", Case("ours", "bulk", 200_000))],
        [peer("awa", "bulk", 100_000)],
        2,
    ),
    Row(
        "latency",
        "enqueue to start on an idle worker, median",
        both("latency", 100),
        [peer("Oban", "latency", 100), peer("PGQueuer", "latency", 100)],
        1.5,
        unit="ms",
    ),
    Row(
        "django",
        "a Django handler inserts one ORM row",
        ours("orm", 3000),
        [peer("Procrastinate Django", "orm", 1200)],
        2,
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
        0.8,
        Case("ours", "noop", 2_000_000, concurrency=400),
        old_snapshot=True,
    ),
    hardship(
        "snapshot-fifo",
        "200,000 FIFO jobs in 1,000 groups under an old snapshot",
        0.8,
        Case("ours", "noop", 200_000, groups=1000),
        old_snapshot=True,
    ),
    hardship(
        "backlog",
        "a backlog of 5 million against 50,000",
        0.9,
        Case("ours", "noop", 50_000),
        backlog=5_000_000,
    ),
    Row(
        "workers",
        "50 workers, 100 ms jobs, concurrency 200",
        ours("nap", 10_000, concurrency=200, workers=50),
        [],
        0.9,
        group="scale",
        ideal=200 / NAP_SECONDS,
    ),
    hardship("scheduled", "a million jobs scheduled for next week", 0.9, USUAL, scheduled=10**6),
    hardship("paused", "beside a paused queue of a million", 0.9, USUAL, paused=10**6),
    hardship("priorities", "1,000 distinct priorities", 0.9, USUAL, priorities=1000),
]
