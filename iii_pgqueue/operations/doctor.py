"""Looks for what commonly goes wrong, and says what to do about it. It changes nothing."""

from __future__ import annotations

import json
import shlex
import time
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from typing import Literal

from iii_pgqueue.config import ConfigSource, load_config
from iii_pgqueue.db import migrate, stalls
from iii_pgqueue.db.connection import Connection
from iii_pgqueue.db.reports import Reports, Row
from iii_pgqueue.errors import IIIError
from iii_pgqueue.operations.circles import circle_troubles
from iii_pgqueue.operations.explain import alike, queue_troubles, trouble_words, workers_words
from iii_pgqueue.operations.failures import failure_rate, is_failing, told_apart
from iii_pgqueue.operations.triggers import schedule_troubles, topic_troubles
from iii_pgqueue.operations.wording import counted, duration, quoted
from iii_pgqueue.sync_async import run

_OLD_SECONDS = 300
_OLD_TRANSACTIONS = 100_000
_BLOAT_ROWS = 100_000
_SWITCHES = {
    "autovacuum": "finished jobs' rows are never reclaimed, and claims get ever slower",
    "fsync": "a power failure can corrupt the database",
    "synchronous_commit": "a server crash can lose jobs whose enqueue was acknowledged",
}

# For each kind of trouble that a worker reports: the check, the level and the advice.
_END_IT = "Let it finish, or end it: `iii-pg jobs cancel --running`, or pg_terminate_backend."
_TROUBLES: dict[str, tuple[str, Literal["warning", "problem"], str]] = {
    "exchange": ("exchanges", "problem", "Mend that. The worker keeps trying, and loses nothing."),
    "protocol": ("exchanges", "problem", "Replace it with the release that last migrated."),
    "unresponsive": ("exchanges", "problem", "Give such a handler a worker of its own."),
    "migration": ("exchanges", "warning", "Claims go on when it ends, or gives up."),
    "locked": ("stalls", "problem", "Let its transaction finish, or end it."),
    "lock": ("stalls", "problem", _END_IT),
    "pool": ("stalls", "warning", "If no lock is the cause, raise --max-connections."),
    "database": ("stalls", "problem", "Mend that. The jobs wait, and spend no attempt."),
    "recording": ("stalls", "problem", "Mend that. Their handlers won't run again meanwhile."),
}


@dataclass(frozen=True, slots=True)
class Finding:
    check: str
    level: Literal["ok", "warning", "problem"]
    """A problem is what stops jobs from running."""
    message: str
    advice: str | None = None


def examine(url: str, config: ConfigSource) -> Iterator[Finding]:
    try:
        connection = Connection(url)
    except IIIError as error:
        advice = "Check that the server runs, and the URL's host, port, role and password."
        yield Finding("connection", "problem", " ".join(str(error).split()), advice)
        return
    with closing(connection):
        yield Finding("connection", "ok", "the database answers")
        yield _pooler(connection)
        locks = _lasting_locks(connection)
        yield from _or_fine("locks", map(_lock, locks), "none stops the claims")
        if any(lock.what.startswith("iii.") for lock in locks):
            return  # the other checks might wait for it
        schema = _schema(url)
        yield schema
        if schema.level != "ok":
            return  # the other checks call its routines
        yield from _or_fine("settings", _settings(url, config), "none differs from the file")
        reports = Reports(connection)
        yield from _queues(reports.queues(), reports.failures())
        yield from _reported(run(stalls.troubles(connection)))
        for check, troubles, fine in (
            ("schedules", schedule_troubles(connection), "none is failing or late"),
            ("workflows", circle_troubles(connection), "no jobs wait for each other in a circle"),
            ("topics", topic_troubles(connection), "every subscriber has a worker"),
        ):
            yield from _or_fine(check, (Finding(check, *each) for each in troubles), fine)
        server = reports.server()
        yield from _server(server)
        yield from _or_fine("snapshots", _snapshots(server), "none is old enough to hinder vacuum")
        yield from _or_fine("bloat", _bloat(server), "vacuum is keeping up")


def _or_fine(check: str, findings: Iterable[Finding], fine: str) -> list[Finding]:
    return list(findings) or [Finding(check, "ok", fine)]


def _pooler(connection: Connection) -> Finding:
    if not connection.pooled:
        return Finding("pooler", "ok", "the connection is direct")
    return Finding(
        "pooler",
        "warning",
        "the connection goes through a pooler, so workers poll instead of being notified",
        "That is safe. For the quickest starts, give workers a direct URL.",
    )


def _lasting_locks(connection: Connection) -> list[stalls.ClaimLock]:
    try:
        if not (first := run(stalls.claim_locks(connection))):
            return []
        time.sleep(1)  # vacuum and migrations take brief ones
        return [lock for lock in run(stalls.claim_locks(connection)) if lock in first]
    except IIIError:
        return []  # the schema's check will say why


def _lock(lock: stalls.ClaimLock) -> Finding:
    message = f"{lock.holder} has locked {lock.what}"
    if lock.what.startswith("iii."):
        advice = f"Let it finish, or end it: select pg_terminate_backend({lock.session})."
        return Finding("locks", "problem", message, advice)
    advice = "A migration does that while it waits for the running jobs to end."
    return Finding("locks", "warning", message, advice)


def _reported(troubles: list[Row]) -> Iterator[Finding]:
    """What the workers say of themselves: one finding for each cause."""
    findings = []
    for trouble in alike(troubles):
        check, level, advice = _TROUBLES.get(trouble["kind"], _TROUBLES["exchange"])
        same = [each for each in troubles if each["reason"] == trouble["reason"]]
        names = sorted({name for each in same for name in each["queues"]})
        if check == "exchanges":
            who = f"{workers_words(trouble)} can't take jobs from {_some(names)}"
            findings.append(Finding(check, level, f"{who}: {trouble['reason']}", advice))
            continue
        for name in names:
            for each in alike(each for each in same if name in each["queues"]):
                message = f"queue {quoted(name)} {trouble_words(each)}"
                findings.append(Finding(check, level, message, advice))
    for check, fine in {
        "exchanges": "no worker's are failing",
        "stalls": "no job is stalled",
    }.items():
        yield from _or_fine(check, (each for each in findings if each.check == check), fine)


def _some(names: list[str]) -> str:
    more = f" and {len(names) - 5} more" if names[5:] else ""
    return f"queue{'s' if names[1:] else ''} {', '.join(map(quoted, names[:5]))}{more}"


def _schema(url: str) -> Finding:
    try:
        report = migrate.check(url)
    except IIIError as error:
        advice = "Use the release that last migrated, and a role that may read the iii schema."
        return Finding("schema", "problem", str(error), advice)
    if report.revisions:
        message = f"revision {report.revisions[0]} is not applied"
    elif report.definitions:
        message = "the functions and views are those of another release"
    else:
        return Finding("schema", "ok", "it is this release's")
    return Finding("schema", "problem", message, "Run `iii-pg migrate`.")


def _settings(url: str, source: ConfigSource) -> Iterator[Finding]:
    try:
        config = load_config(source)
    except IIIError as error:
        yield Finding("settings", "problem", str(error), "Correct it: no worker starts with it.")
        return
    if not config.queues:
        yield Finding("settings", "ok", "no configuration declares queues to compare with")
        return
    advice = "The database is obeyed. `iii-pg migrate` applies the file."
    for queue in migrate.check(url, config).queues:
        name = f"queue {quoted(queue.queue)}"
        if queue.added:
            yield Finding("settings", "warning", f"{name} is in the file only", advice)
        for key, (stored, wanted) in queue.changes.items():
            values = f"{json.dumps(stored)} in the database and {json.dumps(wanted)} in the file"
            yield Finding("settings", "warning", f"{name}: {key} is {values}", advice)


def _queues(queues: list[Row], failures: list[Row]) -> Iterator[Finding]:
    findings = [finding for queue in queues for finding in _queue(queue)]
    findings += map(_failing, filter(is_failing, failures))
    for check, fine in {
        "workers": "every queue has one",
        "functions": "every served queue's jobs have a handler",
        "groups": "none is held",
        "queues": "none is paused, is failing or has dead letters",
    }.items():
        yield from _or_fine(check, (each for each in findings if each.check == check), fine)


def _failing(failures: Row) -> Finding:
    (error,) = told_apart([failures["error"] or ""], 200)
    message = f"queue {quoted(failures['queue'])} is failing: {failure_rate(failures)}: {error}"
    return Finding("queues", "warning", message, f"See `iii-pg jobs show {failures['example']}`.")


def _queue(queue: Row) -> Iterator[Finding]:
    name, argument = f"queue {quoted(queue['queue'])}", shlex.quote(queue["queue"])
    troubles = {kind: f"{name} {words}" for kind, words in queue_troubles(queue).items()}
    start = f"Start one: `iii-pg worker MODULE -q {argument}`."
    dead = f"See `iii-pg dlq list -q {argument}`, then redrive or discard."
    if "workers" in troubles:
        yield Finding("workers", "problem", troubles["workers"], start)
    elif not queue["workers"]:
        yield Finding("workers", "warning", f"{name} has no worker, and no job waits", start)
    if "functions" in troubles:
        advice = "Deploy a worker that registers it, or end its jobs with `iii-pg jobs cancel`."
        yield Finding("functions", "problem", troubles["functions"], advice)
    if "held" in troubles:
        yield Finding("groups", "problem", troubles["held"], dead)
    for kind in ("paused", "snoozed"):
        if kind in troubles:
            advice = f"`iii-pg queue resume {argument}` starts it again."
            yield Finding("queues", "warning", troubles[kind], advice)
    if queue["dead"]:
        message = f"{name} has {counted(queue['dead'], 'dead letter')}"
        yield Finding("queues", "warning", message, dead)


def _server(server: Row) -> Iterator[Finding]:
    kind = "a replica" if server["replica"] else "a primary"
    where = f"database {quoted(server['database'])}, role {quoted(server['role'])}"
    yield Finding("server", "ok", f"PostgreSQL {server['version']}, {kind}, {where}")
    if server["replica"]:
        message = "a replica lags, and knows nothing of the primary's snapshots and bloat"
        yield Finding("server", "warning", message, "Run doctor on the primary as well.")
    for name in server["switched_off"]:
        message = f"{name} is off: {_SWITCHES[name]}"
        yield Finding("server", "warning", message, f"Set {name} = on.")


def _snapshots(server: Row) -> Iterator[Finding]:
    for held in server["snapshots"]:
        if (held["seconds"] or 0) < _OLD_SECONDS and held["transactions"] < _OLD_TRANSACTIONS:
            continue
        age = counted(held["transactions"], "transaction")
        if held["seconds"] is not None:
            age += f" and {duration(held['seconds'])}"
        advice = {
            "session": f"Let it finish, or end it: select pg_terminate_backend({held['name']}).",
            "prepared transaction": "Finish it with COMMIT PREPARED or ROLLBACK PREPARED.",
            "replication slot": "End the long query on its replica, or drop it if it is unused.",
        }[held["kind"]]
        who = f"{held['kind']} {held['name']} ({held['detail']})"
        message = f"{who} has held back vacuum for {age}, which slows claims"
        yield Finding("snapshots", "warning", message, advice)


def _bloat(server: Row) -> Iterator[Finding]:
    for table in server["tables"]:
        if table["dead"] > max(_BLOAT_ROWS, table["live"]):
            name = f"iii.{table['name']}"
            yield Finding(
                "bloat",
                "warning",
                f"{name} has {table['dead']:,} dead rows and {table['live']:,} live ones, "
                f"in {table['bytes'] / 2**20:,.0f} MiB",
                f"That is normal just after a burst. If it lasts, end any old snapshot, run "
                f"`vacuum {name}`, and lower autovacuum_naptime.",
            )
