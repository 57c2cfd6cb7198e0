"""Procrastinate, with one lock for each FIFO group."""

from procrastinate import App, PsycopgConnector

from peers.driver import Peer


class Procrastinate(Peer):
    async def open(self):
        self.app = App(connector=PsycopgConnector(conninfo=self.url, min_size=4, max_size=12))
        await self.app.open_async()
        await self.app.schema_manager.apply_schema_async()

        @self.app.task(name="bench")
        async def task(**payload):
            await self.handle(payload)

        self.task = task

    async def enqueue_many(self, payloads):
        for payload in payloads:  # Its batch call gives every job the same lock.
            await self.task.configure(lock=str(payload["group"])).defer_async(**payload)

    async def work(self):
        await self.app.run_worker_async(
            concurrency=self.case.concurrency, install_signal_handlers=False
        )


measure = Procrastinate.measure
