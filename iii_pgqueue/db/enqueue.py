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
    """What the jobs of one `enqueue_many` share."""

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
_queue_of = attrgetter("kind.queue")
_shared_by_a_run = attrgetter("kind.queue", "kind.settings")

OPTIONS = (
    "connection",
    "debounce",
    "debounce_max",
    "dedupe_for",
    "dedupe_key",
    "dedupe_until",
    "delay",
    "expires_in",
    "group",
    "metadata",
    "priority",
    "queue",
    "run_at",
)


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
    group: object = None,
    **unknown: object,
) -> str | None:
    """The options of an enqueue, checked, as `iii._insert` takes them."""
    if unknown:
        raise TypeError(
            f"{next(iter(unknown))!r} is not an option of an enqueue; they are {', '.join(OPTIONS)}"
        )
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
    if group is not None:
        chosen["group_key"] = codec.name(group, "group")
    return codec.dumps(chosen) if chosen else None


def insert_one(target: Executor, job: NewJob) -> Op[str]:
    """Returns the job's receipt, or that of the job that has its dedupe key."""
    (queue, function_id, options), receipt, payload, parent, metadata = job
    call = Call(
        "_insert", queue, function_id, receipt, payload, parent or None, metadata or None, options
    )
    if (answer := (yield from target.call(call))) is None:
        return receipt
    verdict = codec.decode(answer)
    if "refused" in verdict:
        raise _refusal(verdict)
    return str(verdict["existing"])


def insert_all(target: Executor, jobs: Iterable[NewJob]) -> Op[dict[str, str]]:
    """Add jobs of any kinds, all or none. For each duplicate, returns the job that has its key."""
    # On another's connection it is one statement, since we may not open or undo a transaction.
    limits = (_CHUNK_JOBS, _CHUNK_BYTES) if isinstance(target, Pool) else (None, _STATEMENT_BYTES)
    rest = iter(jobs)
    first, following = _chunk(rest, *limits), next(rest, None)
    if not first:
        return {}
    if following is None:
        batch = _Batch(first, 0)
        return batch.check((yield from target.call(batch.call)))
    if isinstance(target, Pool):
        return (yield from _stream(target.for_streams, first, chain([following], rest)))
    raise InvalidInput("one call enqueues 256 MiB at most within a transaction of yours")


def as_effects(jobs: Sequence[NewJob]) -> str:
    """Jobs of any kinds, as `iii._apply_effects` takes them."""
    return codec.dumps([_arguments(run) for run in _runs(jobs)])


def is_deduplicated(kind: Kind) -> bool:
    return kind.settings is not None and '"dedupe_key":' in kind.settings


def _runs(jobs: Sequence[NewJob]) -> list[list[NewJob]]:
    """The jobs of each call of `iii._add_jobs`. Each queue's keep their order."""
    runs: list[list[NewJob]] = []
    for _, alike in groupby(sorted(jobs, key=_queue_of), _shared_by_a_run):
        run = list(alike)
        runs += [[job] for job in run] if is_deduplicated(run[0].kind) else [run]
    return runs


class _Batch:
    """The statement that adds some jobs; `start` is the place of the first in a longer list."""

    def __init__(self, jobs: list[NewJob], start: int) -> None:
        self._jobs, self._start, self._runs = jobs, start, _runs(jobs)
        self.end = start + len(jobs)
        if len(self._runs) == 1 and not is_deduplicated(jobs[0].kind):
            self.call = Call("_insert", *_arguments(jobs))
        else:
            self.call = Call("_insert_all", codec.dumps([_arguments(run) for run in self._runs]))

    def check(self, answer: str | None) -> dict[str, str]:
        verdict = codec.decode(answer) or {}
        if "refused" not in verdict:
            return dict(verdict.get("existing", ()))
        if "index" not in verdict and len(self._runs) == 1:
            raise _refusal(verdict)  # no one job is at fault
        job = self._runs[verdict.get("call", 0)][verdict.get("index", 0)]
        raise _refusal(verdict).at(self._start + self._jobs.index(job))


def _stream(pool: Pool, first: list[NewJob], rest: Iterator[NewJob]) -> Op[dict[str, str]]:
    """One transaction, in which the server stores a chunk while we encode the next."""
    existing: dict[str, str] = {}
    connection = yield from pool.acquire()
    try:
        sent = _Batch(first, 0)
        yield from connection.send([BEGIN, sent.call])
        while chunk := _chunk(rest, _CHUNK_JOBS, _CHUNK_BYTES):
            following = _Batch(chunk, sent.end)
            existing |= sent.check((yield from connection.receive())[-1])
            yield from connection.send([following.call])
            sent = following
        existing |= sent.check((yield from connection.receive())[-1])
        yield from connection.batch(["commit"])
    except InvalidInput:
        with suppress(DatabaseError):
            yield from connection.batch(["rollback"])
        raise
    finally:
        pool.release(connection)
    return existing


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
    if kinds.count(kinds[0]) < len(kinds):
        functions = [kind.function_id for kind in kinds]
        options = codec.dumps({**(codec.decode(options) or {}), "functions": functions})
    optional = ["\n".join(lines) if any(lines) else None for lines in (parents, metadatas)]
    return [queue, function_id, "\n".join(ids), "\n".join(payloads), *optional, options]


def _refusal(verdict: dict[str, Any]) -> InvalidInput:
    return (UnknownQueue if "unknown_queue" in verdict else InvalidInput)(verdict["refused"])
