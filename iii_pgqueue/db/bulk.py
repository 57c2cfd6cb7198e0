"""Cancelling and erasing the jobs that match a filter. See `sql/bulk.sql` and `sql/erase.sql`."""

from __future__ import annotations

import json
from typing import Any

from iii_pgqueue import codec
from iii_pgqueue.db.call import Executor, ask, os_user
from iii_pgqueue.db.jobs import Filter, encode_filter
from iii_pgqueue.db.pool import Pool
from iii_pgqueue.errors import InvalidInput
from iii_pgqueue.sync_async import Op


def count_to_cancel(target: Executor, wanted: Filter, running: bool) -> Op[tuple[int, Filter]]:
    """How many jobs `cancel` would take, and a filter that leaves out any enqueued later."""
    count, now = yield from ask(target, "_count_to_cancel", _narrow(wanted), str(running))
    return count, {**wanted, "enqueued_until": now}


def cancel(target: Executor, wanted: Filter, running: bool, actor: str | None = None) -> Op[int]:
    """Cancel the unfinished jobs that match: with no condition, all of them. Returns how many."""
    return ask(target, "_cancel_matching", _narrow(wanted), str(running), actor or os_user())


def count_to_erase(target: Executor, wanted: Filter) -> Op[tuple[int, Filter]]:
    """How many jobs `erase` would take, and a filter that leaves out any enqueued later."""
    count, now = yield from ask(target, "_count_to_erase", _erasable(wanted))
    return count, {**wanted, "enqueued_until": now}


def erase(
    target: Executor, wanted: Filter, actor: str | None = None, caller: str | None = None
) -> Op[int]:
    """Returns how many jobs matched. `caller` is the job that asks, which is spared."""
    commits_at_once = str(isinstance(target, Pool))
    return ask(target, "_erase", _erasable(wanted), caller, commits_at_once, actor or os_user())


def _erasable(wanted: Filter) -> str:
    given = {key for key, value in wanted.items() if value is not None}
    selecting = {"ids", "payload", "metadata", "group"}
    if not given & selecting:
        raise InvalidInput("say which jobs to erase: by receipts, payload, metadata or group")
    if others := given - selecting - {"queue", "function_id", "enqueued_until"}:
        raise InvalidInput(f"jobs can't be erased by {', '.join(sorted(others))}")
    return _narrow(wanted)


def _narrow(wanted: Filter) -> str:
    """The encoded filter, unless one of its conditions is so empty that it must be a slip."""
    text = encode_filter(wanted)
    for key, value in json.loads(text).items():
        if key != "ids" and _is_hollow(value):
            raise InvalidInput(f"the {key} to look for, {codec.dumps(value)}, has an empty part")
    return text


def _is_hollow(value: Any) -> bool:
    """Every object contains `{}`, and a null or an empty string is as a rule an unset variable."""
    if isinstance(value, dict | list):
        parts = value.values() if isinstance(value, dict) else value
        return not value or any(map(_is_hollow, parts))
    return value is None or value == ""
