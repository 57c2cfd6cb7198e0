"""Procrastinate, with a handler that inserts one row through Flask-SQLAlchemy."""

import logging
import time

import uvloop
from procrastinate import App, PsycopgConnector

import flask_shop
from case import expect
from flask_shop import Order, db
from product import count, query


def measure(case, url):
    logging.disable(logging.WARNING)
    app = App(connector=PsycopgConnector(conninfo=url, min_size=4, max_size=12))
    starts, returns = [], []

    @app.task(name="bench")
    def insert_order(**payload):
        starts.append(time.perf_counter())
        with flask_shop.app.app_context():
            db.session.add(Order(number=payload["n"], email=payload["to"]))
            db.session.commit()
        returns.append(time.perf_counter())

    async def drain():
        async with app.open_async():
            await app.schema_manager.apply_schema_async()
            for batch in case.batches():
                await insert_order.batch_defer_async(*batch)
            query(url, "analyze")
            await app.run_worker_async(concurrency=case.concurrency, wait=False)

    flask_shop.create_tables()
    uvloop.run(drain())
    expect("rows", count(url, "orders"), case.jobs)
    return case.jobs / (max(returns) - min(starts))
