"""Handlers with steps and waits."""

import time
from contextlib import suppress
from datetime import timedelta
from pathlib import Path

from asgiref.sync import sync_to_async
from django.db import IntegrityError, connection, transaction

from iii_pgqueue import current_job
from iii_pgqueue.contrib.django import iii
from store.jobs import ask, create, job
from store.models import Item


def add(name):
    return Item.objects.create(name=name).pk


@iii.function("step_then_fail", backoff=0)
def step_then_fail(name):
    def step():
        transaction.on_commit(lambda: add(f"{name} callback"))
        return add(f"{name} step")

    made = current_job().once("step", step)
    add(f"{name} attempt {current_job().attempt}")
    assert current_job().attempt == 2
    return Item.objects.get(pk=made).name


@job
def step_raises(name):
    def step():
        transaction.on_commit(lambda: add(f"{name} callback"))
        add(f"{name} undone")
        add(f"{name} undone")

    with suppress(IntegrityError):
        current_job().once("raises", step)
    current_job().once("last", lambda: add(f"{name} last"))


@job
def step_keeps_settings(name):
    connection.cursor().execute("select set_config('app.tenant', %s, true)", [name])
    connection.cursor().execute("set local role shop")
    current_job().once("first", lambda: transaction.on_commit(lambda: add("callback")))
    with suppress(ZeroDivisionError):
        current_job().once("raises", lambda: add(name) / 0)
    return ask("concat_ws(' ', current_setting('app.tenant'), current_user)")


@job
def three_days(seconds):
    def step():
        transaction.on_commit(lambda: create.enqueue("enqueued on commit"))
        return add("before")

    current_job().once("before", step)
    Item.objects.count()
    current_job().sleep("pause", timedelta(seconds=seconds))
    current_job().call("child", create.bind("child"))
    add("after")


@job
async def waits_async(name):
    await current_job().once_async("first", lambda: sync_to_async(add)(f"{name} first"))
    await current_job().sleep_async("pause", 0)
    await Item.objects.acreate(name=f"{name} last")


@job
def wait_after_a_write(name):
    add(name)
    current_job().sleep("pause", 0)


@job
def wait_after_on_commit(name):
    transaction.on_commit(lambda: add(name))
    current_job().sleep("pause", 0)


@job
def wait_in_atomic(name):
    with transaction.atomic():
        current_job().sleep("pause", 0)


@job(atomic=False)
def wait_in_own_atomic(name):
    with transaction.atomic():
        add(name)
        current_job().sleep("pause", 0)


@job
def write_in_finally(name):
    Item.objects.count()
    try:
        current_job().sleep("pause", timedelta(days=30))
    finally:
        add(name)


@job
def update_and_hold(name):
    Item.objects.filter(name=name).update(details="by the job")
    Path(name).touch()
    while not Path(f"{name} go").exists():
        time.sleep(0.01)


MISTAKES = {
    "wait_after_a_write": "pending",
    "wait_after_on_commit": "pending",
    "wait_in_atomic": "atomic()",
    "wait_in_own_atomic": "atomic()",
}
