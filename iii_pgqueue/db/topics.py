"""Stored subscriptions. Publishing itself is an enqueue for each."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, Literal, NamedTuple

from iii_pgqueue.codec import dumps
from iii_pgqueue.db.call import Executor, ask, os_user
from iii_pgqueue.errors import InvalidInput, UnknownQueue
from iii_pgqueue.sync_async import Op


class Subscription(NamedTuple):
    topic: str
    function_id: str
    queue: str


class Difference(NamedTuple):
    """A declared subscription that the database did not already have as it is."""

    topic: str
    function_id: str
    queue: str
    state: Literal["added", "moved", "differs", "unsubscribed", "no_queue"]
    was: str | None
    """The stored queue."""

    def __str__(self) -> str:
        queue, was = dumps(self.queue), dumps(self.was)
        words = {
            "added": f"was added, on queue {queue}",
            "moved": f"was moved from queue {was} to {queue}",
            "differs": f"is on queue {was} in the database, which is obeyed, and on {queue} in "
            "code; `iii-pg topics sync` applies the code",
            "unsubscribed": "was unsubscribed, and gets nothing until `iii-pg topics resubscribe`",
            "no_queue": f"is on queue {queue}, which is not declared",
        }[self.state]
        return f"subscriber {dumps(self.function_id)} of topic {dumps(self.topic)} {words}"


def store(target: Executor, declared: Iterable[Subscription], apply: bool) -> Op[list[Difference]]:
    """Add those that are missing and, with `apply`, move those whose queue has changed."""
    rows = [each._asdict() for each in declared]
    if not rows:
        return []
    answer = yield from ask(target, "_store_subscriptions", dumps(rows), apply, os_user())
    differences = [Difference(**row) for row in answer]
    for difference in differences:
        if difference.state == "no_queue":
            raise UnknownQueue(str(difference))
    return differences


def subscribers(target: Executor, topic: str) -> Op[dict[str, str | None]]:
    """Each function's queue, or None if it was unsubscribed."""
    return ask(target, "_subscribers", topic)


def listing(target: Executor) -> Op[list[dict[str, Any]]]:
    """Rows of `iii.subscriptions` by topic and function, and those that were ended.

    Each also has `unsubscribed_at`, `queue_exists` and `workers`: how many can run its jobs.
    """
    return ask(target, "_list_subscriptions")


def set_subscribed(
    target: Executor, topic: str, function_id: str, subscribed: bool, actor: str | None = None
) -> Op[bool]:
    """Returns whether that changed anything."""
    who = actor or os_user()
    changed = yield from ask(target, "_set_subscribed", topic, function_id, subscribed, who)
    if changed is None:
        raise InvalidInput(f"{dumps(function_id)} was never a subscriber of topic {dumps(topic)}")
    return bool(changed)
