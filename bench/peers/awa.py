"""awa's COPY path, into its queue storage."""

from dataclasses import dataclass

from awa import AsyncClient

from peers.driver import Peer


@dataclass
class Payload:
    n: int
    to: str
    group: int
    at: float


class Awa(Peer):
    async def open(self):
        self.client = AsyncClient(self.url, max_connections=20)
        await self.client.migrate()
        await self.client.install_queue_storage()

    async def enqueue_many(self, payloads):
        await self.client.enqueue_many_copy([Payload(**p) for p in payloads], queue="bench")


measure = Awa.measure
