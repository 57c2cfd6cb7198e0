"""Read by a type checker, and never run. Each line with an ignore must be an error."""

from datetime import datetime
from decimal import Decimal
from typing import Any, assert_type

from iii_pgqueue import Call, JobRecord, Receipt, register_worker

iii = register_worker()


@iii.task
def mark_unpaid(job: JobRecord) -> None: ...


@iii.task(queue="billing", max_retries=6, retry_on=ConnectionError, on_dead=mark_unpaid)
def charge(invoice: int, amount: Decimal, *, when: datetime | None = None) -> Decimal:
    return amount


@iii.task("send", backoff=lambda attempt, error: attempt * 2)
async def send(to: str) -> int:
    return 1


@iii.function("plain", max_retries=1)
def plain(payload: dict[str, int]) -> None: ...


async def right() -> None:
    assert_type(charge(7, Decimal(1)), Decimal)
    assert_type(await send("a"), int)
    assert_type(charge.enqueue(7, Decimal(1), when=None), Receipt[Decimal])
    assert_type(charge.using(delay=30).enqueue(7, amount=Decimal(5)).result(timeout=1), Decimal)
    assert_type(await (await send.enqueue_async("a")).result_async(), int)
    assert_type(send.bind(to="a"), Call[int])
    assert_type(send.bind("a").enqueue(), Receipt[int])
    assert_type(iii.enqueue_all(send.bind(to) for to in "ab"), list[Receipt[int]])
    assert_type(plain.using(priority=1).bind({"n": 1}), Call[Any])
    iii.enqueue_all([send.bind("a"), charge.bind(7, Decimal(1))])
    iii.cancel(send.enqueue("a"))


async def wrong() -> None:
    charge.enqueue("7", Decimal(1))  # type: ignore[arg-type]
    charge.enqueue(7)  # type: ignore[call-arg]
    charge.enqueue(7, Decimal(1), None)  # type: ignore[call-arg]
    charge.bind(7, 1.5)  # type: ignore[arg-type]
    charge.using(delay=1).bind(7, Decimal(1), delay=1)  # type: ignore[call-arg]
    charge.using(countdown=1)  # type: ignore[call-arg]
    await send.enqueue_async(1)  # type: ignore[call-overload]
    plain.bind("text")  # type: ignore[arg-type]
    iii.enqueue_all([charge])  # type: ignore[arg-type]
    iii.task(max_retries="6")  # type: ignore[call-overload]
