"""PGQueuer on asyncpg and uvloop, its fastest set-up. `tuning` is its batch size."""

import json

import asyncpg
from pgqueuer import AsyncpgDriver, AsyncpgPoolDriver, Queries, QueueManager

from peers.driver import POOL_SIZE, Peer


def encode(payload):
    return json.dumps(payload).encode()


class PGQueuer(Peer):
    async def connect(self):
        return Queries(AsyncpgDriver(await asyncpg.connect(self.url)))

    async def open(self):
        self.queries = await self.connect()
        await self.queries.install()
        if self.case.work == "follow_up":
            pool = await asyncpg.create_pool(self.url, min_size=POOL_SIZE, max_size=POOL_SIZE)
            pooled = Queries(AsyncpgPoolDriver(pool))
            self.effect = lambda payload: pooled.enqueue("later", encode(payload))

    async def sender(self):
        queries = await self.connect()
        return lambda payload: queries.enqueue("bench", encode(payload))

    async def enqueue(self, payload):
        await self.queries.enqueue("bench", encode(payload))

    async def enqueue_many(self, payloads):
        size = len(payloads)
        await self.queries.enqueue(["bench"] * size, list(map(encode, payloads)), [0] * size)

    async def work(self):
        manager = QueueManager(await self.connect())

        @manager.entrypoint("bench")
        async def run(job):
            await self.handle(json.loads(job.payload))

        # It refuses a batch of more than half its concurrency.
        batch = self.case.tuning or self.case.concurrency // 2
        await manager.run(batch_size=batch, max_concurrent_tasks=self.case.concurrency)


measure = PGQueuer.measure
