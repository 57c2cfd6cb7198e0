"""Oban for Python."""

import oban
from oban.schema import install

from peers.driver import Peer


class Oban(Peer):
    async def open(self):
        pool = await oban.Oban.create_pool(dsn=self.url, max_size=12)
        await install(pool)
        handle = self.handle

        @oban.worker(queue="bench")
        class Task:
            async def process(self, job):
                await handle(job.args)

        self.new_job = Task.new
        self.app = oban.Oban(pool=pool, queues={"bench": self.case.concurrency})

    async def enqueue(self, payload):
        await self.app.enqueue(self.new_job(payload))

    async def enqueue_many(self, payloads):
        await self.app.enqueue_many(list(map(self.new_job, payloads)))

    async def work(self):
        await self.app.start()


measure = Oban.measure
