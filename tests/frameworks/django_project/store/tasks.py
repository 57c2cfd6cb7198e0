from django.tasks import task

from iii_pgqueue import current_job
from store.models import Item


@task
def add(a, b=0):
    return a + b


@task(queue_name="fifo")
def record(name, *, account):
    Item.objects.create(name=name)


@task
async def count_items():
    return await Item.objects.acount()


@task(takes_context=True)
def flaky(context, succeed_on):
    Item.objects.create(name=f"attempt {context.attempt}")
    if context.attempt < succeed_on:
        raise Item.DoesNotExist("not yet")
    result = context.task_result
    return [result.id, result.status, len(result.errors)]


@task(queue_name="once")
def return_a_set():
    return {object()}


@task
def nap():
    current_job().sleep("nap", 60)
