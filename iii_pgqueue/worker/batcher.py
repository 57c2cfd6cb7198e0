"""Lets attempts that ask at the same time share one round trip, and one commit.

Threads: any handler may ask. The batcher's own thread sends whatever has queued up.
"""

from __future__ import annotations

import asyncio
import threading
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from typing import Any, Generic, TypeVar

from iii_pgqueue.sync_async import Op, in_event_loop, run
from iii_pgqueue.worker.inbox import Inbox
from iii_pgqueue.worker.service import Service

Request = TypeVar("Request")
Answer = TypeVar("Answer")

_MOST_REQUESTS = 200
_MOST_BYTES = 8 * 2**20


class _Asking:
    """One request, and the wait for its answer. A `Future` would cost more than all the rest."""

    __slots__ = ("answer", "batcher", "error", "following", "request", "size", "waiting", "wake")
    answer: Any
    error: Exception | None
    wake: Any
    """A lock for a thread to wait on, or a future for a task."""
    following: _Asking | None
    """The next thread of its batch. Each wakes one, or all would fight for the GIL at once."""

    def __init__(self, batcher: Batcher[Any, Any], request: Any, size: int) -> None:
        self.batcher, self.request, self.size = batcher, request, size
        self.following, self.waiting = None, True

    def run(self) -> None:
        # The batcher's thread may need a connection that a task of the stopped loop holds.
        if in_event_loop():
            return self.batcher.answer([self])
        self.wake = threading.Lock()
        self.wake.acquire()
        self.batcher.add(self)
        try:
            self.wake.acquire()
        finally:
            self.waiting = False  # under gevent, a timeout may have ended the wait
            _wake_thread(self.following)
        return None

    def run_async(self) -> Awaitable[None]:
        future: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self.wake = future
        self.batcher.add(self)
        return future


class Batcher(Generic[Request, Answer]):
    def __init__(self, duty: str, send: Callable[[list[Request]], Op[Sequence[Answer]]]) -> None:
        """`send` answers each of the requests. If it raises, each of them gets the error."""
        self._send = send
        self._inbox = Inbox[_Asking]()
        self._expected = 0
        """How many were asking as the last batch was answered. Most soon ask again."""
        self.service = Service(duty, self._run_once)

    def ask(self, request: Request, size: int = 0) -> Op[Answer]:
        if self.service.closed:
            return (yield from self._send([request]))[0]
        asking = _Asking(self, request, size)
        yield asking
        if asking.error is not None:
            raise asking.error
        return asking.answer  # type: ignore[no-any-return]

    def add(self, asking: _Asking) -> None:
        self._inbox.put(asking)
        self.service.wake()

    def answer(self, batch: list[_Asking]) -> None:
        answers: Sequence[Any]
        try:
            answers, error = run(self._send([each.request for each in batch])), None
        except Exception as raised:
            answers, error = [None] * len(batch), raised
        for asking, answer in zip(batch, answers, strict=True):
            asking.answer, asking.error = answer, error

    def _run_once(self) -> float | None:
        batch: list[_Asking] = []
        size, waiting = 0, self._inbox.items
        if not waiting:
            return None
        self._inbox.fill_batch(0, self._expected)
        while waiting and len(batch) < _MOST_REQUESTS and size < _MOST_BYTES:
            batch.append(waiting.popleft())
            size += batch[-1].size
        began = time.monotonic()
        self.answer(batch)
        self._inbox.round_trip = time.monotonic() - began
        self._expected = len(batch) + len(waiting)
        tasks: dict[asyncio.AbstractEventLoop, list[asyncio.Future[None]]] = {}
        first = None
        for asking in reversed(batch):
            if isinstance(asking.wake, asyncio.Future):
                tasks.setdefault(asking.wake.get_loop(), []).append(asking.wake)
            else:
                asking.following, first = first, asking
        _wake_thread(first)
        for loop, futures in tasks.items():
            with suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(_wake_tasks, futures)
        return 0 if waiting else None


def _wake_thread(asking: _Asking | None) -> None:
    while asking is not None and not asking.waiting:
        asking = asking.following
    if asking is not None:
        asking.waiting = False
        asking.wake.release()


def _wake_tasks(futures: list[asyncio.Future[None]]) -> None:
    for future in futures:
        if not future.done():
            future.set_result(None)
