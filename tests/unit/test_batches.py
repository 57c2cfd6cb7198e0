"""The inbox and the batcher, which let many attempts share a round trip."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from iii_pgqueue.sync_async import run
from iii_pgqueue.worker.batcher import Batcher
from iii_pgqueue.worker.inbox import Inbox


@pytest.mark.parametrize("seed", range(3))
def test_no_wake_up_is_lost(seed):
    rng, inbox, taken = random.Random(seed), Inbox(), []
    with ThreadPoolExecutor(4) as threads:
        while len(taken) < 2000:
            count = rng.randint(1, 8)
            threads.map(inbox.put, range(len(taken), len(taken) + count))
            assert inbox.wait(count, 600)
            taken += [inbox.items.popleft() for _ in range(count)]
    assert sorted(taken) == list(range(len(taken)))


def test_a_wait_says_that_it_fell_short():
    inbox = Inbox()
    inbox.put("one")
    assert inbox.wait(1, 0) and not inbox.wait(2, 0.001)


def waits_among(inbox, batches, arrives):
    waits = []
    inbox.wait = lambda count, _: waits.append(count) or arrives
    for _ in range(batches):
        inbox.fill_batch(5, 10)
    return len(waits)


def test_waiting_for_a_fuller_batch_is_rare_for_as_long_as_it_is_in_vain():
    inbox = Inbox()
    assert waits_among(inbox, 100, arrives=True) == 100
    assert waits_among(inbox, 1000, arrives=False) < 25
    assert waits_among(inbox, 1000, arrives=True) > 900


def test_each_thread_of_a_batch_gets_its_own_answer():
    sizes, all_asked = [], threading.Semaphore(0)

    def double(numbers):
        if not sizes:
            for _ in range(50):
                assert all_asked.acquire(timeout=30)
        sizes.append(len(numbers))
        yield from ()
        return [2 * number for number in numbers]

    batcher = Batcher("test", double)
    add = batcher.add
    batcher.add = lambda asking: (add(asking), all_asked.release())
    batcher.service.start()
    with ThreadPoolExecutor(50) as threads:
        answers = list(threads.map(lambda number: run(batcher.ask(number)), range(50)))
    batcher.service.close()
    assert answers == list(range(0, 100, 2))
    assert len(sizes) <= 2
