"""BullMQ for Python, on Redis."""

from bullmq import Queue, Worker

from peers.driver import Peer


class BullMQ(Peer):
    async def open(self):
        self.queue = Queue("bench", {"connection": self.url})

    async def enqueue_many(self, payloads):
        await self.queue.addBulk([{"name": "bench", "data": payload} for payload in payloads])

    async def work(self):
        async def run(job, token):
            await self.handle(job.data)

        options = {"connection": self.url, "concurrency": self.case.concurrency}
        self.worker = Worker("bench", run, options)


measure = BullMQ.measure
