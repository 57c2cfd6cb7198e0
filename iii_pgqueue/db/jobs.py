"""Looking up and acting on jobs that exist."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass, fields
from datetime import UTC, datetime
from typing import Any, Literal, NamedTuple, Self, TypeAlias, TypedDict, Unpack, get_args

from iii_pgqueue import codec
from iii_pgqueue.db.call import Call, Executor, os_user
from iii_pgqueue.errors import InvalidInput
from iii_pgqueue.sync_async import Op

Status: TypeAlias = Literal[
    "scheduled", "queued", "running", "retrying", "suspended", "completed", "cancelled", "dead"
]
STATUSES: tuple[Status, ...] = get_args(Status)


class Filter(TypedDict, total=False):
    """A job matches if it meets every condition that is given and not None."""

    ids: Sequence[str] | None
    queue: str | None
    function_id: str | None
    function: str | None  # part of its id
    text: str | None  # within the payload, metadata, function or keys; or an end of the receipt
    status: str | None
    group: str | None
    parent: str | None
    payload: Any  # JSON that the payload contains
    metadata: Any  # the same for the metadata
    enqueued_until: str | None  # enqueued no later than this
    error: str | None  # text within the last error
    cause: str | None  # the `cause_id` of a group of dead letters
    until: str | None  # ended no later than this


def payload_filter(text: str) -> Any:
    """The `payload` or `metadata` of a filter, as an operator types it."""
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        value = None
    if value is None:
        raise InvalidInput('the payload to look for must be JSON, such as {"order": 7}')
    if value in ({}, []):
        raise InvalidInput(f"the payload to look for is {text.strip()}, which narrows nothing")
    return value


def text_filter(text: str) -> str:
    """The `text` of a filter. A short receipt may have been copied with its ellipsis."""
    return codec.name(text.strip().strip("…"), "the text to look for")


def encode_filter(wanted: Filter) -> str:
    if unknown := wanted.keys() - Filter.__annotations__.keys():  # SQL would ignore them
        raise InvalidInput(f"there is no filter {', '.join(sorted(unknown))}")
    return codec.encode({k: v for k, v in wanted.items() if v is not None}, "the filter")


class Awaited(NamedTuple):
    """The children that a job has called or gathered, and how many have ended in each way."""

    total: int = 0
    completed: int = 0
    dead: int = 0
    cancelled: int = 0


@dataclass(frozen=True, slots=True)
class JobRecord:
    """A row of `iii.job_status`."""

    id: str
    queue: str
    function_id: str
    status: Status
    payload: Any
    result: Any
    metadata: dict[str, Any] | None
    group_key: str | None
    dedupe_key: str | None
    priority: int
    attempt: int
    run_at: datetime
    enqueued_at: datetime
    started_at: datetime | None
    finished_at: datetime | None
    last_error: str | None
    parent_id: str | None
    progress: Any
    awaited: Awaited = Awaited()  # noqa: RUF009

    @classmethod
    def from_json(cls, row: dict[str, Any]) -> Self:
        values: dict[str, Any] = {field.name: row.get(field.name) for field in fields(cls)}
        values["awaited"] = Awaited(**row.get("awaited", {}))
        for key in ("run_at", "enqueued_at", "started_at", "finished_at"):
            values[key] = values[key] and datetime.fromisoformat(values[key]).astimezone(UTC)
        return cls(**values)


def find(target: Executor, receipt: str) -> Op[JobRecord | None]:
    row = yield from _read(target, "_job", receipt)
    return None if row is None else JobRecord.from_json(row)


def outcome(target: Executor, receipt: str) -> Op[tuple[Status, Any, str | None] | None]:
    """The job's status, result and last error."""
    row = yield from _read(target, "_outcome", receipt)
    return None if row is None else (row[0], row[1], row[2])


def _read(target: Executor, routine: str, receipt: str) -> Op[Any]:
    answer = yield from target.call(Call(routine, receipt))
    try:
        return codec.decode(answer)
    except ValueError as error:  # SQL can store numbers that Python won't read
        raise InvalidInput(f"job {receipt} can't be read: {error}") from None


def cancel(target: Executor, receipt: str, running: bool, actor: str | None = None) -> Op[bool]:
    call = Call("_cancel", receipt, str(bool(running)), actor or os_user())
    return (yield from target.call(call)) == "true"


def history(target: Executor, receipt: str) -> Op[dict[str, Any] | None]:
    """The job's row with its `attempts`, the running one included, and `last_chance`."""
    return _read(target, "_job_history", receipt)


def resolve_dead(
    target: Executor,
    action: Literal["redrive", "discard"],
    *,
    actor: str | None = None,
    **wanted: Unpack[Filter],
) -> Op[int]:
    """Redrive or discard the dead letters that match. Returns how many."""
    call = Call(f"_{action}", encode_filter(wanted), actor or os_user())
    return int((yield from target.call(call)) or 0)
