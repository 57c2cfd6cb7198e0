"""Single enqueue, bulk enqueue and drain through one way in, which `case.work` names."""

import itertools
import json
import os
import secrets
import subprocess
import time
from pathlib import Path

import psycopg
import uvloop
from psycopg.types.json import Jsonb

import product
from case import expect
from iii_pgqueue import register_worker

SINGLE_SECONDS = 0.4


class Python:
    function = "noop::sync"
    worker = product.WORKER

    def __init__(self, url):
        self.iii = register_worker(url)

    def singles(self, jobs):
        for queue, payload in jobs:
            self.one(queue, payload)

    def one(self, queue, payload):
        self.iii.enqueue(self.function, payload, queue=queue)

    def many(self, queue, payloads):
        self.iii.enqueue_many(self.function, payloads, queue=queue)


class Async(Python):
    function = "noop::async"

    def __init__(self, url):
        super().__init__(url)
        self.run = uvloop.new_event_loop().run_until_complete

    def singles(self, jobs):
        async def send():
            for queue, payload in jobs:
                await self.iii.enqueue_async(self.function, payload, queue=queue)

        self.run(send())

    def many(self, queue, payloads):
        self.run(self.iii.enqueue_many_async(self.function, payloads, queue=queue))


class Cli(Python):
    worker = None  # Its jobs drain as Python's do.

    def enqueue(self, queue, *arguments, **options):
        command = [*product.III_PG, "enqueue", queue, self.function, *arguments]
        product.run(*command, stdout=subprocess.DEVNULL, **options)

    def one(self, queue, payload):
        self.enqueue(queue, "-", input=json.dumps(payload).encode())

    def many(self, queue, payloads):
        path = Path(os.environ["BENCH_SCRATCH"], "jobs.jsonl")
        path.write_text("".join(json.dumps(payload) + "\n" for payload in payloads))
        self.enqueue(queue, "--file", path)


class Sql(Python):
    worker = None

    def __init__(self, url):
        self.conn = psycopg.connect(url, autocommit=True)

    def one(self, queue, payload):
        self.conn.execute("select iii.enqueue(%s, %s, %s)", [queue, self.function, Jsonb(payload)])

    def many(self, queue, payloads):
        statement = "select iii.enqueue(%s, %s, p) from jsonb_array_elements(%s) as p"
        self.conn.execute(statement, [queue, self.function, Jsonb(payloads)])


class Django(Python):
    worker = product.DJANGO_WORKER

    def __init__(self, url):
        import django

        django.setup()
        from iii_pgqueue.contrib.django import iii

        self.iii = iii


class Flask(Python):
    worker = product.FLASK_WORKER

    def __init__(self, url):
        from flask_app import app, db, iii

        app.app_context().push()
        self.iii, self.session = iii, db.session

    def one(self, queue, payload):
        self.iii.enqueue(self.function, payload, queue=queue, connection=self.session)
        self.session.commit()

    def many(self, queue, payloads):
        self.iii.enqueue_many(self.function, payloads, queue=queue, connection=self.session)
        self.session.commit()


INTERFACES = {kind.__name__.lower(): kind for kind in (Python, Async, Cli, Sql, Django, Flask)}


def configure(case):
    queues = [f"q{n}" for n in range(case.queues)]
    product.configure({queue: {"concurrency": case.concurrency} for queue in queues})
    return queues


def payload_of(case):
    # Random text, so that PostgreSQL can't compress a large payload away.
    return {"text": secrets.token_urlsafe(case.payload_bytes)[: case.payload_bytes - 12]}


def prepare(case, url):
    configure(case)
    product.run(*product.III_PG, "migrate")


def measure(case, url):
    queues = configure(case)
    interface = INTERFACES[case.work](url)
    payload = payload_of(case)
    sent = 0

    def for_a_while():
        nonlocal sent
        for queue in itertools.cycle(queues):
            sent += 1
            yield queue, payload
            if time.perf_counter() - start > SINGLE_SECONDS:
                return

    interface.singles([(queues[0], payload)])
    start = time.perf_counter()
    interface.singles(for_a_while())
    rates = {"single": sent / (time.perf_counter() - start)}

    # A file goes to one queue, and a command for each would time only Python's start-up.
    targets = queues[:1] if case.work == "cli" else queues
    batch = [payload] * max(1, case.jobs // len(targets))
    start = time.perf_counter()
    for queue in targets:
        interface.many(queue, batch)
    rates["bulk"] = len(batch) * len(targets) / (time.perf_counter() - start)

    total = 1 + sent + len(batch) * len(targets)
    expect("jobs", product.count(url, "iii.job_status"), total)
    if interface.worker:
        product.run(*interface.worker, "--burst")
        rates["drain"] = product.drain_rate(url, total)
    return {"plain": rates}
