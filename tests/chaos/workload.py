"""The producer and the operator. What they ask for goes in the table `plan`, for the checker."""

import json

import psycopg

from chaos import trees
from chaos.havoc import ROLE
from iii_pgqueue import register_worker
from iii_pgqueue.db import jobs, queues
from iii_pgqueue.db.drivers import Borrowed
from iii_pgqueue.sync_async import run

# A solo process that is killed spends an attempt, so there are plenty.
_RETRIES = {"max_retries": 20, "backoff_ms": 10, "backoff_multiplier": 1}
_FIFO = {"type": "fifo", "message_group_field": "g"}
QUEUES = {
    "default": {"concurrency": 20, **_RETRIES},
    "standard": {"concurrency": 40, "dead_letter_function": "obituary", **_RETRIES},
    "fifo": {"concurrency": 30, **_FIFO, **_RETRIES},
    "held": {"on_dead_letter": "hold", "dead_letter_function": "obituary", **_FIFO, **_RETRIES},
    "fair": {
        "concurrency": 30,
        "message_group_field": "tenant",
        "group_concurrency": 2,
        "group_rate_limit": "15/s",
        **_RETRIES,
    },
    "limited": {"rate_limit": "25/s", **_RETRIES},
    **{
        name: {"dead_letter_function": "obituary", **settings, **_RETRIES}
        for name, settings in trees.QUEUES.items()
    },
}
_SHARES = {"standard": 45, "fair": 15, "fifo": 37, "held": 2, "limited": 1}
_GROUPS = {"fifo": 200, "held": 20}
_TABLES = f"""
    create table overlooked (job_id uuid);
    create table effects (job_id uuid);
    create table step_effects (job_id uuid);
    create table plan (
        id uuid primary key, n integer, payload jsonb, not_before timestamptz,
        cancelled boolean default false);
    create role {ROLE} login in role pg_read_all_data, pg_write_all_data;
    -- As for change data capture. A table with no replica identity then can't be changed.
    create publication everything for all tables"""
# Due jobs whose group is out of the line with no limit in force, and with nothing to bring it back.
_OVERLOOKED = """
    insert into overlooked select id from iii._jobs j
    where takes_turns and stage = 'parked' and run_at < now()
      and (queue, group_key) not in (select queue, group_key from iii._group_checks)
      and (queue, group_key) not in (
          select queue, group_key from iii._groups
          where turn_at is not null or wake_at < clock_timestamp() + '1025 ms')
      and (queue, group_key) not in (
          select queue, group_key from iii._jobs where stage = 'ready' group by 1, 2
          having count(*) >= (select group_concurrency from iii.queues where name = queue))"""
_RECORD = """
    insert into plan select id, (payload -> 'n')::integer, payload, now() + %s * interval '1 s'
    from unnest(%s::uuid[], %s::jsonb[]) u (id, payload)"""


class Workload:
    def __init__(self, db, random):
        self.db, self.random = db, random
        self.acknowledged = 0
        """Jobs whose enqueue was committed. Kept here, since a crash could lose the plan too."""
        self._client = register_worker(db.url)
        self._rounds = 0
        self._paused = None
        db.declare(**QUEUES)
        db.rows(_TABLES)
        self._flows = trees.Operator(db, self._client, random)

    def produce(self, count):
        """One round: `count` jobs, and whatever an operator might do meanwhile."""
        self._rounds += 1
        with self.db.connect(autocommit=True) as connection:
            connection.execute(_OVERLOOKED)
            self._operate(connection)
            with connection.transaction():
                self._client.enqueue("work", {"n": -1}, queue="standard", connection=connection)
                raise psycopg.Rollback
            # Each webhook comes twice, a fault apart.
            for key in (self._rounds, self._rounds - 1):
                once = {"dedupe_key": f"webhook {key}", "dedupe_for": 86_400}
                self._client.enqueue("webhook", key, queue="default", connection=connection, **once)
            with connection.transaction():
                receipts = self._enqueue(connection, count)
            self.acknowledged += count
            for receipt in self.random.sample(receipts, count // 200):
                self._cancel(connection, receipt)
            for _ in range(max(count // 100, 3)):
                self._flows.start(connection)
            for _ in range(3):
                self._flows.meddle(connection)

    def settle(self):
        """Undo whatever keeps jobs from running."""
        with self.db.connect(autocommit=True) as connection:
            self._operate(connection, may_pause=False)

    def _operate(self, connection, may_pause=True):
        target = Borrowed(connection)
        run(jobs.resolve_dead(target, "redrive", queue="held"))
        self._flows.redrive_all(connection)
        if self._paused:
            run(queues.set_paused(target, self._paused, False))
            self._paused = None
        elif may_pause and self.random.random() < 0.2:
            self._paused = self.random.choice(list(QUEUES))
            run(queues.set_paused(target, self._paused, True))

    def _cancel(self, connection, receipt):
        with connection.transaction():
            if self._client.cancel(receipt, running=True, connection=connection):
                connection.execute("update plan set cancelled = true where id = %s", [receipt])

    def _enqueue(self, connection, count):
        """In small batches, each with options of its own."""
        random, made = self.random, []
        while len(made) < count:
            (queue,) = random.choices(list(_SHARES), list(_SHARES.values()))
            first, size = self.acknowledged + len(made), min(20, count - len(made))
            orders = [self._order(queue, first + n) for n in range(size)]
            delay = random.choice([0] * 9 + [0.3])
            receipts = self._client.enqueue_many(
                random.choice(["work", "work_async"]),
                orders,
                queue=queue,
                connection=connection,
                delay=delay or None,
                priority=random.choice([0, 0, 0, 0, -1, 5]),
            )
            connection.execute(_RECORD, [delay, receipts, list(map(json.dumps, orders))])
            made += receipts
        return made

    def _order(self, queue, n):
        random, order = self.random, {"n": n}
        if queue in _GROUPS:
            order["g"] = f"{queue} {random.randrange(_GROUPS[queue])}"
        elif queue == "fair":
            order["tenant"] = int(200 * random.random() ** 2)  # a few have many jobs
        odd = {"standard": ["reject"], "held": ["hold"]}.get(queue, [])
        for key, chance, value in [
            ("sleep", 0.05, random.uniform(0, 0.2)),
            ("follow", 0.1, True),
            ("insert", 0.05, True),
            ("step", 0.04, random.choice(["enqueue", "insert"])),
            ("count", 0.03, random.randrange(100)),
            ("then", 0.1 if queue == "held" else 0.02, random.choice(["snooze", "fail", *odd])),
        ]:
            if random.random() < chance:
                order[key] = value
        if order.get("count", 100) < 20:
            order["mirror"] = True
        return order
