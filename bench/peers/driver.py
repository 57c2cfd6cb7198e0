"""The workloads, written once for every asyncio peer."""

import asyncio
import json
import logging
import statistics
import time

import asyncpg
import uvloop

import clock
from case import LATENCY_GAP_SECONDS, RESULTS_TABLE, expect

UPSERT = "insert into results values ($1, $2) on conflict (k) do update set v = excluded.v"
POOL_SIZE = 10
TIME_LIMIT_SECONDS = 120


class Peer:
    """A subclass gives `open`, `enqueue`, `enqueue_many`, and a `work` that calls `handle`."""

    def __init__(self, case, url):
        self.case, self.url = case, url
        self.handled = 0
        self.first_start = self.last_return = None
        self.finished = asyncio.Event()
        self.effect = None
        self.waits = []

    @classmethod
    def measure(cls, case, url):
        logging.disable(logging.WARNING)
        peer = cls(case, url)
        workloads = {"enqueue": peer.time_enqueue, "bulk": peer.time_bulk, "latency": peer.latency}
        # The loop stays open: some workers ignore cancellation, and the process is about to end.
        loop = uvloop.new_event_loop()
        asyncio.set_event_loop(loop)
        loop.run_until_complete(peer.open())
        return loop.run_until_complete(workloads.get(case.work, peer.time_drain)())

    async def sender(self):
        """The enqueue call of one more producer."""
        return self.enqueue

    async def handle(self, payload):
        if self.first_start is None:
            self.first_start = time.perf_counter()
        if self.effect:
            await self.effect(payload)
        self.handled += 1
        if self.handled == self.case.jobs:
            self.last_return = time.perf_counter()
            self.finished.set()

    async def until_finished(self, worker):
        try:
            await asyncio.wait_for(self.finished.wait(), TIME_LIMIT_SECONDS)
        finally:
            if worker.done():
                worker.result()

    async def time_enqueue(self):
        senders = [await self.sender() for _ in range(self.case.producers)]
        return await clock.enqueue_rate_async(self.case, senders)

    async def time_bulk(self):
        batches = list(self.case.batches())
        await self.enqueue_many([self.case.payload(0)])
        start = time.perf_counter()
        for batch in batches:
            await self.enqueue_many(batch)
        return self.case.jobs / (time.perf_counter() - start)

    async def time_drain(self):
        for batch in self.case.batches():
            await self.enqueue_many(batch)
        if self.url.startswith("postgres"):
            conn = await asyncpg.connect(self.url)
            await conn.execute(f"{RESULTS_TABLE}; analyze")
        if self.case.work == "write":
            pool = await asyncpg.create_pool(self.url, min_size=POOL_SIZE, max_size=POOL_SIZE)
            self.effect = lambda p: pool.execute(UPSERT, str(p["n"]), json.dumps({"ok": True}))
        await self.until_finished(asyncio.create_task(self.work()))
        if self.case.work == "write":
            expect("rows", await conn.fetchval("select count(*) from results"), self.case.jobs)
        return self.case.jobs / (self.last_return - self.first_start)

    async def latency(self):
        async def record(payload):
            self.waits.append(time.time() - payload["at"])

        self.effect = record
        worker = asyncio.create_task(self.work())
        await asyncio.sleep(2)  # Long enough for every peer to be listening.
        for n in range(self.case.jobs):
            await self.enqueue(self.case.payload(n))
            await asyncio.sleep(LATENCY_GAP_SECONDS)
        await self.until_finished(worker)
        return 1000 * statistics.median(self.waits)
