"""A call of one SQL routine, and what its failure means."""

from __future__ import annotations

import getpass
import os
from collections.abc import Iterable
from functools import cache
from typing import Any, Protocol

from iii_pgqueue.codec import decode
from iii_pgqueue.errors import (
    DatabaseError,
    DatabaseUnavailable,
    IIIError,
    InvalidInput,
    Revoked,
    SchemaError,
    TransactionError,
    UnknownQueue,
    WorkflowError,
)
from iii_pgqueue.sync_async import Op

DEADLOCK = "40P01"
LOCK_TIMEOUT = "55P03"
LOCK_FAILURES = (LOCK_TIMEOUT, DEADLOCK)
_CANCELLED = "57014"
_OUT_OF_RESOURCES = "53"
_SETUP_FAULTS = ("42501", "55", "58", "XX")
_READ_ONLY = "25006"
_UNDEFINED = ("3F000", "42883", "42P01")
_OURS: dict[str | None, type[IIIError]] = {
    "II001": InvalidInput,
    "II002": Revoked,
    "II003": Revoked,
    "II004": TransactionError,
    "II005": UnknownQueue,
    "II006": SchemaError,
    "II007": WorkflowError,
}


class Call:
    """`select iii.ROUTINE(...)`. Arguments and the answer are text, which any driver carries."""

    __slots__ = ("arguments", "routine")

    def __init__(self, routine: str, *arguments: str | None) -> None:
        self.routine = routine
        self.arguments = arguments

    def sql(self, placeholder: str = "%s") -> str:
        """The statement. A `{}` in the placeholder stands for the argument's number."""
        return _statement(self.routine, len(self.arguments), placeholder)


class LongAnswerCall(Call):
    """A call that takes locks, and whose answer may be more than the socket can buffer.

    The server sends an answer before it commits, so it would hold the locks for as long as we
    don't read, as while a handler holds the GIL. The procedure `ROUTINE_and_commit` commits first.
    """

    __slots__ = ()

    def as_procedure(self) -> Call:
        return _ProcedureCall(f"{self.routine}_and_commit", *self.arguments, None)


class _ProcedureCall(Call):
    __slots__ = ()

    def sql(self, placeholder: str = "%s") -> str:
        return "call" + super().sql(placeholder).removeprefix("select")


class Executor(Protocol):
    """Where a call runs: our pool, the caller's connection or a job's transaction."""

    def call(self, call: Call) -> Op[str | None]: ...


def ask(target: Executor, routine: str, *arguments: str | int | float | None) -> Op[Any]:
    """Call a routine whose answer is JSON, and decode that."""
    call = Call(routine, *(None if each is None else str(each) for each in arguments))
    return decode((yield from target.call(call)))


def array(items: Iterable[object]) -> str:
    """An SQL array of values that need no quotes, such as ids."""
    return f"{{{','.join(map(str, items))}}}"


@cache
def _statement(routine: str, count: int, placeholder: str) -> str:
    return f"select iii.{routine}({','.join(placeholder.format(n + 1) for n in range(count))})"


def own_error(sqlstate: str | None, message: str) -> IIIError | None:
    """The error to raise if our routines refused, or are missing."""
    if sqlstate in _OURS:
        return _OURS[sqlstate](message)
    if sqlstate in _UNDEFINED and "iii" in message:
        return SchemaError(
            "the iii schema is missing, or is that of another release; run `iii-pg migrate`, or "
            f"the release that last did ({message})"
        )
    return None


def server_error(sqlstate: str | None, message: str) -> IIIError:
    if sqlstate == _READ_ONLY:
        # It may be a primary that has stepped down, so a new connection may find the next.
        text = "the database is read-only, as a replica is; use the primary"
        return DatabaseUnavailable(text, sqlstate)
    if sqlstate is None or sqlstate.startswith(("08", "57P")):
        return DatabaseUnavailable(f"lost the database: {message}", sqlstate)
    return own_error(sqlstate, message) or DatabaseError(message, sqlstate)


def sqlstate_of(error: BaseException | None) -> str | None:
    """The SQLSTATE of any driver's error, however a framework has wrapped it."""
    for _ in range(10):  # a chain of causes may be circular
        if error is None:
            break
        code = getattr(error, "sqlstate", None) or getattr(error, "pgcode", None)
        if isinstance(code, str):
            return code
        error = error.__cause__
    return None


def is_transient(error: BaseException) -> bool:
    """Whether a statement of ours failed through no fault of its own, and so may be sent again.

    Such are a lock or statement timeout that the role sets, a deadlock, and a full disk.
    """
    code = sqlstate_of(error) or ""
    return code in (*LOCK_FAILURES, _CANCELLED) or code.startswith(_OUT_OF_RESOURCES)


def is_setup_fault(error: BaseException) -> bool:
    """Whether a statement of ours failed as it would for any job, until someone mends the database.

    Such are an outage, a missing grant or routine, a table that a publication won't let change, and
    an error of the server's own.
    """
    code = sqlstate_of(error) or ""
    return isinstance(error, DatabaseUnavailable | SchemaError) or code.startswith(_SETUP_FAULTS)


def os_user() -> str:
    """The actor in the audit log, unless the caller knows better."""
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # a container's user may have no name
        return f"uid {os.getuid()}"
