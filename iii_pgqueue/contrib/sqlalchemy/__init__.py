"""SQLAlchemy sessions inside a job's transaction."""

from __future__ import annotations

from typing import TYPE_CHECKING

from sqlalchemy.orm import Session

from iii_pgqueue.attempt.job import current_attempt
from iii_pgqueue.attempt.registry import integration_of
from iii_pgqueue.contrib.sqlalchemy.sessions import Sessions

if TYPE_CHECKING:
    from sqlalchemy.ext.asyncio import AsyncSession

__all__ = ["async_session", "session"]


def session() -> Session:
    """The running job's `Session`. What it holds when the handler returns commits with the job.

    Its `commit()` and `rollback()` end only a savepoint.
    """
    attempt = current_attempt()
    # A framework's own is shared, so that both names hold the same objects.
    shared: Session | None = integration_of(attempt).session(attempt)
    return Sessions.of(attempt).plain() if shared is None else shared


async def async_session() -> AsyncSession:
    """`session`, for an `async def` handler. A commit does not expire its objects."""
    return await Sessions.of(current_attempt()).asynchronous()
