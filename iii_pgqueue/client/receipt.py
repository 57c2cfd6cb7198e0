"""What an enqueue returns, and the wait for a job's result."""

from __future__ import annotations

import math
import time
from typing import Any, Generic, TypeVar

from iii_pgqueue import codec
from iii_pgqueue.client.router import Router
from iii_pgqueue.db import jobs, receipts
from iii_pgqueue.db.enqueue import Duration
from iii_pgqueue.errors import InvalidInput, JobFailed, WaitTimeout
from iii_pgqueue.sync_async import Op, Sleep, twins

Result_co = TypeVar("Result_co", covariant=True)


class Receipt(str, Generic[Result_co]):
    """A job's id. It is text, and pickles and copies as plain text."""

    __slots__ = ("_function_id", "_router")
    _function_id: str
    _router: Router

    def __reduce__(self) -> tuple[type[str], tuple[str]]:
        return str, (str(self),)

    @classmethod
    def __get_pydantic_core_schema__(cls, _source: object, handler: Any) -> Any:
        """As an annotation, of a task or of a model, it means `str`."""
        return handler(str)

    def _result(self, timeout: Duration | None = None) -> Op[Result_co]:
        """Like `Client.wait`, but a task's result is rebuilt from its annotation."""
        if not hasattr(self, "_router"):
            raise InvalidInput("this receipt did not come from an enqueue; use iii.wait(receipt)")
        value = yield from wait(self._router, self, timeout)
        result: Result_co = self._router.registry.rebuild_result(self._function_id, value)
        return result

    result, result_async = twins(_result)


def receipt_for(router: Router, function_id: str, id: str) -> Receipt[Any]:
    receipt: Receipt[Any] = Receipt(id)
    receipt._router, receipt._function_id = router, function_id
    return receipt


def wait(router: Router, receipt: str, timeout: Duration | None) -> Op[Any]:
    receipt = receipts.parse(receipt)
    limit = math.inf if timeout is None else codec.seconds(timeout, "timeout")
    attempt, began = router.attempt(), time.monotonic()
    # A test may have run the job inside the transaction that we are in.
    found = yield from jobs.outcome(router.reader(), receipt)
    while found and found[0] not in ("completed", "cancelled", "dead"):
        waited = time.monotonic() - began
        if waited >= limit:
            raise WaitTimeout(f"job {receipt} is still {found[0]} after {limit:g} seconds")
        if attempt:
            attempt.check()
        yield Sleep(min(0.002 + waited / 10, 0.25, limit - waited))
        found = yield from jobs.outcome(router.pool, receipt)
    if found is None:
        raise InvalidInput(
            f"there is no job {receipt}: it has expired, never existed or is not committed. A "
            "job can't be awaited by the handler, or in the transaction, that enqueued it"
        )
    if found[0] != "completed":
        raise JobFailed(receipt, found[0], found[2])
    if found[1] is None and (found[2] or "").startswith("erased"):
        raise InvalidInput(f"job {receipt} completed, but its result was erased")
    return found[1]
