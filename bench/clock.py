"""Timing rules that we and the peers share."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor


def shares(case):
    return [range(first, case.jobs, case.producers) for first in range(case.producers)]


def enqueue_rate(case, senders):
    """Jobs a second from one thread per sender. Each first sends one job, untimed, to connect."""

    def produce(send, numbers):
        for n in numbers:
            send(case.payload(n))

    for send in senders:
        send(case.payload(0))
    with ThreadPoolExecutor(len(senders)) as pool:
        start = time.perf_counter()
        list(pool.map(produce, senders, shares(case)))
        return case.jobs / (time.perf_counter() - start)


async def enqueue_rate_async(case, senders):
    """As `enqueue_rate`, with one task per sender."""

    async def produce(send, numbers):
        for n in numbers:
            await send(case.payload(n))

    for send in senders:
        await send(case.payload(0))
    start = time.perf_counter()
    await asyncio.gather(*map(produce, senders, shares(case)))
    return case.jobs / (time.perf_counter() - start)
