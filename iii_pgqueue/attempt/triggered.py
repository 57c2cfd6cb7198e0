"""What iii's surface adds before a handler is called: its receipt, and a trigger's condition."""

from __future__ import annotations

from typing import Any

from iii_pgqueue import codec
from iii_pgqueue.attempt.attempt import Attempt
from iii_pgqueue.attempt.registry import Registry
from iii_pgqueue.db import jobs
from iii_pgqueue.errors import InvalidInput
from iii_pgqueue.sync_async import Invoke, Op

RECEIPT_KEY = "messageReceiptId"


def replace_inherited_receipt(attempt: Attempt, payload: dict[str, Any]) -> Op[None]:
    """A payload's own receipt stays, as in iii, unless it is one that we put there.

    A handler that passes its payload on would otherwise give its receipt to the next job too, and
    the two would share an idempotency key.
    """
    record = yield from attempt.retry(lambda: jobs.find(attempt.context, attempt.id))
    if record is not None and record.parent_id and payload[RECEIPT_KEY] == record.parent_id:
        payload[RECEIPT_KEY] = attempt.id


def passes_condition(attempt: Attempt, registry: Registry) -> Op[bool]:
    """As in iii, only `False` skips the handler. A condition that raises fails the attempt."""
    metadata = attempt.claimed.details().get("metadata") or {}
    for condition in registry.conditions[attempt.handler.id]:
        if metadata.get(condition.key) == condition.value:
            handler = registry.handlers.get(condition.function_id)
            if handler is None:
                raise InvalidInput(
                    f"the condition {condition.function_id!r} is not registered in this worker"
                )
            verdict = yield Invoke(handler.function, codec.decode(attempt.claimed.payload))
            return verdict is not False
    return True
