"""Absurd on uvloop. A client has one connection, so `tuning` clients share the slots."""

import asyncio

from absurd_sdk import AsyncAbsurd
from absurdctl import BUNDLED_SCHEMA_SQL

from case import STEPS, expect
from peers.driver import Peer
from product import count, query


async def one():
    return 1


class Absurd(Peer):
    async def open(self):
        query(self.url, BUNDLED_SCHEMA_SQL)
        self.clients = [AsyncAbsurd(self.url, queue_name="bench") for _ in range(self.case.tuning)]
        for client in self.clients:
            client.register_task("flow")(self.flow)
        await self.clients[0].create_queue()
        self.effect = self.steps

    async def flow(self, payload, context):
        await self.handle(context)

    async def steps(self, context):
        for n in range(STEPS):
            await context.step(f"step {n}", one)

    async def enqueue_many(self, payloads):
        for payload in payloads:
            await self.clients[0].spawn("flow", payload)

    async def work(self):
        share = self.case.concurrency // len(self.clients)
        await asyncio.gather(
            *(client.start_worker(concurrency=share, poll_interval=0.01) for client in self.clients)
        )


def measure(case, url):
    rate = Absurd.measure(case, url)
    expect("steps", count(url, "absurd.c_bench"), STEPS * case.jobs)
    return rate
