"""How an ORM takes part in steps, which commit the job's transaction before the job ends."""

from __future__ import annotations

from iii_pgqueue.sync_async import Op


class Participant:
    """An ORM's session or connection in a running attempt. This base class holds nothing.

    An integration adds one to the attempt when the handler can first reach it, whether
    or not the job has a transaction yet.
    """

    def flush(self) -> Op[None]:
        """Send the changes that the database has not seen, so that they count as effects.

        It is called before and after each step, before each wait, and at the handler's end.
        """
        yield from ()

    def open_block(self) -> str | None:
        """Words for a block that the handler is inside, such as "an atomic() block", if any."""
        return None

    def callbacks(self) -> int:
        """How many callbacks wait for the commit. They are effects too."""
        return 0

    def before_commit(self) -> Op[None]:
        """Release any savepoint of its own, which a step's or the job's commit is about to end."""
        yield from ()

    def after_commit(self) -> Op[None]:
        """Run the callbacks. A new transaction is open on the same connection."""
        yield from ()

    def before_rollback(self) -> Op[None]:
        """Forget the changes, callbacks, savepoints and error state of a step that has failed."""
        yield from ()
