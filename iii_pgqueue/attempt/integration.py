"""The interface that `contrib/` implements for each framework."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from typing import Any

from iii_pgqueue.attempt.attempt import Attempt
from iii_pgqueue.attempt.transaction import Transaction
from iii_pgqueue.sync_async import Op


class Integration:
    """What a framework adds to each call and each attempt. This base class adds nothing."""

    def database_url(self) -> str | None:
        """The application's own database, which then outranks the environment's."""
        return None

    def connection(self, locking: bool = False) -> object | None:
        """The connection that a call joins if it is given none. It outranks a running job.

        A call that is `locking` needs one whose transaction outlasts the call.
        """
        return None

    def in_request(self) -> bool:
        """Whether the caller is serving a web request."""
        return False

    def session(self, attempt: Attempt) -> Any:
        """The framework's own SQLAlchemy session in the attempt's transaction, if it has one."""
        return None

    def attempt(self, attempt: Attempt, body: Op[None]) -> Op[None]:
        """Wraps an attempt: its hooks, its handler and the commit of its transaction."""
        return body

    async def run_in_test_thread(self, function: Callable[[], Any]) -> Any:
        """Run `drain` for `drain_async`, in a thread that may use the test's connection."""
        return await asyncio.to_thread(function)

    def transaction(self, attempt: Attempt) -> Transaction | None:
        """The attempt's transaction, if it is to be on a connection of the framework's."""
        return None
