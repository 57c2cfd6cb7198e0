"""What ties a log record to its job."""

from __future__ import annotations

from typing import Any

from iii_pgqueue.attempt.attempt import Attempt


def job_fields(attempt: Attempt | None) -> dict[str, Any]:
    """The attributes that tie a log record to its job."""
    if attempt is None:
        return {}
    return {
        "job_id": attempt.id,
        "queue": attempt.claim.queue,
        "function_id": attempt.handler.id,
        "attempt": int(attempt.claimed.attempt),
    }
