"""Procrastinate's Django integration, with a handler that inserts one ORM row."""

import logging
import time

import django
from django.conf import settings
from django.core.management import call_command
from django.db import connection

from case import expect
from shop.settings import DATABASES


def measure(case, url):
    settings.configure(DATABASES=DATABASES, INSTALLED_APPS=["procrastinate.contrib.django", "shop"])
    django.setup()
    logging.disable(logging.WARNING)

    # Neither can be imported before Django is set up.
    from procrastinate.contrib.django import app

    from shop.models import Order

    starts, returns = [], []

    @app.task(name="bench")
    def insert_order(**payload):
        starts.append(time.perf_counter())
        Order.objects.create(number=payload["n"], email=payload["to"])
        returns.append(time.perf_counter())

    call_command("migrate", run_syncdb=True)
    for batch in case.batches():
        insert_order.batch_defer(*batch)
    connection.cursor().execute("analyze")
    call_command("procrastinate", "worker", "--one-shot", f"--concurrency={case.concurrency}")
    expect("rows", Order.objects.count(), case.jobs)
    return case.jobs / (max(returns) - min(starts))
