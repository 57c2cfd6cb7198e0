"""New jobs, as calls of `iii._insert`."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from itertools import chain, groupby
from operator import attrgetter
from typing import Any, NamedTuple, TypeAlias

from iii_pgqueue import codec
from iii_pgqueue.db.call import Call, Executor
from iii_pgqueue.db.connection import BEGIN
from iii_pgqueue.db.pool import Pool
from iii_pgqueue.errors import DatabaseError, InvalidInput, UnknownQueue
from iii_pgqueue.sync_async import Op

Duration: TypeAlias = float | timedelta


class Kind(NamedTuple):
    """What the jobs of one call share."""

    queue: str
    function_id: str
    settings: str | None
    """From `settings`."""


class NewJob(NamedTuple):
    """The payload and the metadata are JSON text. An empty string is a missing value."""

    kind: Kind
    id: str
    payload: str
    parent: str
    metadata: str

    @property
    def size(self) -> int:
        return len(self.payload) + len(self.metadata) + 100


ONE_ATTEMPT = '{"max_attempts":1,"group":""}'
"""The settings of a job that is never retried, and that a FIFO queue takes with any payload."""

_MAX_PRIORITY = 2**31 - 1
_CHUNK_JOBS = 500
_CHUNK_BYTES = 4 * 2**20
_STATEMENT_BYTES = 256 * 2**20


def settings(
    delay: Duration | None = None,
    run_at: datetime | None = None,
    priority: int = 0,
    dedupe_key: object = None,
    dedupe_for: Duration | None = None,
    dedupe_until: str | None = None,
    debounce: Duration | None = None,
    debounce_max: Duration | None = None,
    expires_in: Duration | None = None,
) -> str | None:
    """The options of an enqueue, checked, as `iii._insert` takes them."""
    chosen: dict[str, Any] = {}
    if delay is not None:
        chosen["delay"] = codec.seconds(delay, "delay")
    if run_at is not None:
        if delay is not None:
            raise InvalidInput("give delay or run_at, not both")
        if not isinstance(run_at, datetime) or run_at.utcoffset() is None:
            raise InvalidInput("run_at must be a datetime with a time zone")
        if run_at.year > 9998:
            raise InvalidInput("run_at must be before the year 9999")
        chosen["run_at"] = max(run_at, datetime.fromtimestamp(0, UTC)).astimezone(UTC)
    if priority != 0:
        if not isinstance(priority, int) or abs(priority) > _MAX_PRIORITY:
            raise InvalidInput(f"priority must be an integer within ±{_MAX_PRIORITY:,}")
        chosen["priority"] = int(priority)
    if dedupe_key is not None:
        chosen["dedupe_key"] = codec.name(dedupe_key, "dedupe_key")
    if dedupe_for is not None:
        if dedupe_key is None:
            raise InvalidInput("dedupe_for needs a dedupe_key")
        chosen["dedupe_for"] = codec.seconds(dedupe_for, "dedupe_for")
    if dedupe_until is not None:
        if dedupe_until not in ("started", "finished"):
            raise InvalidInput(
                f"dedupe_until must be 'started' or 'finished', not {dedupe_until!r:.80}"
            )
        if dedupe_key is None:
            raise InvalidInput("dedupe_until needs a dedupe_key")
        if dedupe_for is not None:
            raise InvalidInput("give dedupe_for or dedupe_until, not both")
        chosen["dedupe_until"] = dedupe_until
    if debounce is not None:
        if dedupe_key is None:
            raise InvalidInput("debounce needs a dedupe_key")
        if chosen.keys() & {"delay", "run_at", "dedupe_for"}:
            raise InvalidInput("debounce can't be combined with delay, run_at or dedupe_for")
        chosen["debounce"] = codec.seconds(debounce, "debounce")
    if debounce_max is not None:
        if debounce is None:
            raise InvalidInput("debounce_max needs a debounce")
        chosen["debounce_max"] = codec.seconds(debounce_max, "debounce_max")
        if chosen["debounce_max"] < chosen["debounce"]:
            raise InvalidInput("debounce_max must be at least debounce")
    if expires_in is not None:
        chosen["expires_in"] = codec.seconds(expires_in, "expires_in")
        if not chosen["expires_in"]:
            raise InvalidInput("expires_in must be over 0, or the job could never start")
    return codec.dumps(chosen) if chosen else None


def insert_one(target: Executor, job: NewJob) -> Op[str]:
    """Returns the job's receipt, or that of the job that has its dedupe key."""
    (queue, function_id, options), receipt, payload, parent, metadata = job
    call = Call(
        "_insert", queue, function_id, receipt, payload, parent or None, metadata or None, options
    )
    return _check((yield from target.call(call))) or receipt


def insert_all(target: Executor, jobs: Iterable[NewJob]) -> Op[None]:
    """Add jobs of one kind, all or none."""
    # On another's connection it is one statement, since we may not open or undo a transaction.
    limits = (_CHUNK_JOBS, _CHUNK_BYTES) if isinstance(target, Pool) else (None, _STATEMENT_BYTES)
    rest = iter(jobs)
    first, following = _chunk(rest, *limits), next(rest, None)
    if following is None:
        if first:
            _check((yield from target.call(Call("_insert", *_arguments(first)))), 0)
    elif isinstance(target, Pool):
        yield from _stream(target.for_streams, first, chain([following], rest))
    else:
        raise InvalidInput("enqueue_many takes 256 MiB at most within a transaction of yours")


def as_effects(jobs: Sequence[NewJob]) -> str:
    """Jobs of any kinds, as `iii._apply_effects` takes them. Each queue's keep their order."""
    by_queue = sorted(jobs, key=lambda job: job.kind.queue)
    return codec.dumps([_arguments(list(run)) for _, run in groupby(by_queue, attrgetter("kind"))])


def _stream(pool: Pool, first: list[NewJob], rest: Iterator[NewJob]) -> Op[None]:
    """One transaction, in which the server stores a chunk while we encode the next."""
    chunks = iter(lambda: _chunk(rest, _CHUNK_JOBS, _CHUNK_BYTES), [])
    connection = yield from pool.acquire()
    try:
        yield from connection.send([BEGIN, Call("_insert", *_arguments(first))])
        sent, start = len(first), 0
        for chunk in chain(chunks, [[]]):
            statement = Call("_insert", *_arguments(chunk)) if chunk else "commit"
            _check((yield from connection.receive())[-1], start)
            yield from connection.send([statement])
            sent, start = sent + len(chunk), sent
        yield from connection.receive()
    except InvalidInput:
        with suppress(DatabaseError):
            yield from connection.batch(["rollback"])
        raise
    finally:
        pool.release(connection)


def _chunk(jobs: Iterator[NewJob], count: int | None, size: int) -> list[NewJob]:
    chunk: list[NewJob] = []
    used = 0
    for job in jobs:
        chunk.append(job)
        used += len(job.payload) + len(job.metadata)
        if len(chunk) == count or used > size:
            break
    return chunk


def _arguments(jobs: Sequence[NewJob]) -> list[str | None]:
    kinds, ids, payloads, parents, metadatas = zip(*jobs, strict=True)
    queue, function_id, options = kinds[0]
    optional = ["\n".join(lines) if any(lines) else None for lines in (parents, metadatas)]
    return [queue, function_id, "\n".join(ids), "\n".join(payloads), *optional, options]


def _check(answer: str | None, start: int | None = None) -> str | None:
    """Raise a refusal; `start` is the place of the call's first job in a longer list."""
    if answer is None:
        return None
    verdict = codec.decode(answer)
    if "existing" in verdict:
        return str(verdict["existing"])
    if "unknown_queue" in verdict:
        raise UnknownQueue(verdict["refused"])
    error = InvalidInput(verdict["refused"])
    raise error if start is None else error.at(start + verdict["index"])
