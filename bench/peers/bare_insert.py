"""No queue at all: one prepared INSERT and its commit, which no durable enqueue can beat."""

import json

import asyncpg

from peers.driver import Peer


class BareInsert(Peer):
    async def open(self):
        self.conn = await asyncpg.connect(self.url)
        await self.conn.execute("create table jobs (id bigserial primary key, payload jsonb)")

    async def enqueue(self, payload):
        await self.conn.execute("insert into jobs (payload) values ($1)", json.dumps(payload))


measure = BareInsert.measure
