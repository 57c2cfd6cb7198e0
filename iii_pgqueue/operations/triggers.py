"""What keeps a schedule from firing, or a topic's messages from being handled."""

from __future__ import annotations

import shlex
from collections.abc import Iterator
from typing import Literal, TypeAlias

from iii_pgqueue.db import schedules, topics
from iii_pgqueue.db.call import Executor
from iii_pgqueue.operations.wording import quoted, relative
from iii_pgqueue.sync_async import run

Trouble: TypeAlias = tuple[Literal["warning", "problem"], str, str]
"""Its level, what is wrong, and what to do."""

_SHOWN = 10


def schedule_troubles(target: Executor) -> Iterator[Trouble]:
    rows = run(schedules.page(target, _SHOWN + 1, width=0, troubled=True))
    for row in rows[:_SHOWN]:
        name = f"schedule {quoted(row['name'])}"
        if row["error"]:
            advice = "Mend that, and its latest tick fires within a minute; or pause or delete it."
            yield "problem", f"{name} can't fire: {row['error']}", advice
        else:
            advice = "Start a worker, or end the open transaction that has changed the schedule."
            yield "problem", f"{name} was due {relative(row['next_tick'])}", advice
    if len(rows) > _SHOWN:
        yield "problem", "more schedules don't fire", "See `iii-pg schedules list --troubled`."


def topic_troubles(target: Executor) -> Iterator[Trouble]:
    for row in run(topics.listing(target)):
        if row["unsubscribed_at"] or (row["workers"] and row["queue_exists"]):
            continue
        name = f"subscriber {quoted(row['function_id'])} of topic {quoted(row['topic'])}"
        end = f"`iii-pg topics unsubscribe {shlex.join([row['topic'], row['function_id']])}`"
        if row["queue_exists"]:
            message = f"{name} is in no live worker on queue {quoted(row['queue'])}"
            yield "warning", message, f"Each message leaves a job waiting. Deploy it, or run {end}."
        else:
            message = f"{name} is on queue {quoted(row['queue'])}, which is not declared"
            yield "problem", message, f"Every publish is refused. Declare the queue, or run {end}."
