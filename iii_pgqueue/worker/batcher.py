"""Lets attempts that ask at the same time share one round trip, and one commit.

Threads: any handler may ask. The batcher's own thread sends whatever has queued up.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Generic, TypeVar

from iii_pgqueue.sync_async import Await, Op, StallsLoop, run
from iii_pgqueue.worker.service import Service

Request = TypeVar("Request")
Answer = TypeVar("Answer")

_MOST_REQUESTS = 200
_MOST_BYTES = 8 * 2**20


class Batcher(Generic[Request, Answer]):
    def __init__(self, duty: str, send: Callable[[list[Request]], Op[Sequence[Answer]]]) -> None:
        """`send` answers each of the requests. If it raises, each of them gets the error."""
        self._send = send
        self._waiting: deque[tuple[Request, int, Future[Answer]]] = deque()
        self.service = Service(duty, self._run_once)

    def ask(self, request: Request, size: int = 0) -> Op[Answer]:
        if self.service.closed or (yield StallsLoop()):
            return (yield from self._send([request]))[0]
        future = Future[Answer]()
        self._waiting.append((request, size, future))
        self.service.wake()
        answer: Answer = yield Await(future)
        return answer

    def _run_once(self) -> float | None:
        requests: list[Request] = []
        futures: list[Future[Answer]] = []
        total = 0
        while self._waiting and len(requests) < _MOST_REQUESTS and total < _MOST_BYTES:
            request, size, future = self._waiting.popleft()
            if future.set_running_or_notify_cancel():
                requests.append(request)
                futures.append(future)
                total += size
        try:
            answers = run(self._send(requests)) if requests else ()
        except Exception as error:
            for future in futures:
                future.set_exception(error)
        else:
            for future, answer in zip(futures, answers, strict=True):
                future.set_result(answer)
        return 0 if self._waiting else None
