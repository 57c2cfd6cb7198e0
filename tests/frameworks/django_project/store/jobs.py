import asyncio
import time
from contextlib import suppress
from pathlib import Path

from asgiref.sync import sync_to_async
from django.db import IntegrityError, close_old_connections, connection, transaction
from django.utils import translation

from iii_pgqueue import current_job
from iii_pgqueue.contrib.django import iii
from store.models import Item


def job(function=None, **options):
    if function is None:
        return lambda function: job(function, **options)
    return iii.function(function.__name__, queue="once", **options)(function)


def ask(question):
    with connection.cursor() as cursor:
        cursor.execute(f"select {question}")
        return cursor.fetchone()[0]


@job
def create(name):
    Item.objects.create(name=name)
    return ask("pg_backend_pid()")


@job
def create_then_fail(name):
    with transaction.atomic():
        Item.objects.create(name=name)
    create.enqueue(f"child of {name}")
    transaction.on_commit(Path(name).touch)
    raise ValueError(name)


@job
def untouched(name):
    iii.state.set("names", name, True)
    create.enqueue(name)
    return current_job()._attempt.transaction is None


def _enqueue_in_blocks(name):
    create.enqueue(f"{name} before")
    with suppress(ValueError), transaction.atomic():
        create.enqueue(f"{name} undone")
        raise ValueError
    with transaction.atomic():
        create.enqueue(f"{name} kept")


@job
def inner_blocks(name):
    _enqueue_in_blocks(name)


@job(atomic=False)
def inner_blocks_not_atomic(name):
    _enqueue_in_blocks(name)


@job
async def inner_blocks_async(name):
    await sync_to_async(_enqueue_in_blocks)(name)


@job
def callbacks(name):
    own = current_job().id
    transaction.on_commit(lambda: create.enqueue(f"{name} {iii.job(own).status}"))
    transaction.on_commit(lambda: 1 / 0)
    transaction.on_commit(lambda: Item.objects.create(name=f"{name} last"))


@job
def swallow(name):
    Item.objects.create(name=name)
    with suppress(IntegrityError):
        Item.objects.create(name=name)


@job
def mark_for_rollback(name):
    Item.objects.create(name=name)
    transaction.set_rollback(True)


@job
def commit_raw(name):
    Item.objects.create(name=name)
    connection.cursor().execute("commit")


@job
def dangle(name):
    Item.objects.create(name=name, parent_id=10**9)


@job
def both_ways(name):
    Item.objects.create(name=name, details={"a": [1]})
    close_old_connections()
    connection.close()
    query = "select pg_backend_pid(), details from store_item where name = %s"
    pid, details = current_job().connection.execute(query, [name]).fetchone()
    (item,) = Item.objects.filter(name=name).iterator()
    return [pid == ask("pg_backend_pid()"), details, item.details, str(item.made_at.tzinfo)]


@job
def lose_connection(name):
    Item.objects.create(name=name)
    if not Path(name).exists():
        Path(name).touch()
        ask("pg_terminate_backend(pg_backend_pid())")


@job(atomic=False)
def not_atomic(name):
    Item.objects.create(name=name)
    raise ValueError(name)


_five = asyncio.Barrier(5)


@job
async def meet(name):
    await Item.objects.acreate(name=name)
    await _five.wait()
    return await sync_to_async(ask)("pg_backend_pid()")


@job
async def create_async(name):
    await Item.objects.acreate(name=name)
    await create.enqueue_async(f"child of {name}")
    return await Item.objects.acount()


@job
def speak(language):
    before = translation.get_language()
    translation.activate(language)
    return before


def _hold(name):
    Item.objects.create(name=name)
    Path(name).touch()
    while not Path("go").exists():
        time.sleep(0.01)


@job
def hold(name):
    _hold(name)


@job(atomic=False)
def hold_not_atomic(name):
    _hold(name)


@job
async def hold_async(name):
    await sync_to_async(_hold)(name)
