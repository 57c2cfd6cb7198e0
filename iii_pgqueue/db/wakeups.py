"""LISTEN, and the wake-up locks that tell producers to NOTIFY. See `sql/wakeups.sql`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple, TypeAlias

from iii_pgqueue.codec import dumps
from iii_pgqueue.db.call import ask
from iii_pgqueue.db.connection import Connection
from iii_pgqueue.sync_async import Op

Holder: TypeAlias = Literal["us", "peer", "producer"]

_LOCKS_CHANNEL = "iii_wakeup_locks"


class Notice(NamedTuple):
    queue: str
    """Empty if anything may have changed."""
    lock_released: bool
    """Whether it only says that another worker has let go of the queue's wake-up lock."""


def listen(connection: Connection, worker: str) -> Op[object]:
    channels = "iii", _LOCKS_CHANNEL, f"iii_{worker}"
    return connection.batch(["unlisten *", *(f"listen {name}" for name in channels)])


def take_locks(connection: Connection, queues: Sequence[str]) -> Op[dict[str, Holder]]:
    return (yield from ask(connection, "_take_wakeup_locks", dumps(queues))) or {}


def release_locks(connection: Connection, queues: Sequence[str]) -> Op[object]:
    return ask(connection, "_release_wakeup_locks", dumps(queues))


def notices(connection: Connection) -> Iterator[Notice]:
    """Those that the connection has already read."""
    while notice := connection.pgconn.notifies():
        yield Notice(notice.extra.decode(), notice.relname.decode() == _LOCKS_CHANNEL)
