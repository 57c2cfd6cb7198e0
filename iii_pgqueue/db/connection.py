"""One connection of our own, driven through libpq.

A cursor would double the cost of an enqueue, and can't give a call a deadline. Behind a transaction
pooler, nothing here relies on session state.
"""

from __future__ import annotations

import asyncio
import select
import sys
import time
from collections import Counter
from collections.abc import Callable, Sequence
from typing import NoReturn

import psycopg
from psycopg.pq import ConnStatus, DiagnosticField, Escaping, ExecStatus, TransactionStatus
from psycopg.pq.abc import PGresult

from iii_pgqueue.config.address import Address
from iii_pgqueue.db import login
from iii_pgqueue.db.call import Call, LongAnswerCall, server_error, sqlstate_of
from iii_pgqueue.db.session_settings import HAS_TIMEOUTS, change
from iii_pgqueue.errors import DatabaseUnavailable, IIIError
from iii_pgqueue.sync_async import Op, in_event_loop, run

BEGIN = "begin isolation level read committed"
OWN_ROLE = change("role", None, local=False)
"""Returns to the connection's role, which may be one that it took after logging in."""

_PREPARE_AT = 5
# No such statement or, before PostgreSQL 14.12 and 15.7, a CALL of a procedure that was replaced.
_STALE_STATEMENT = ("26000", "XX000")

_PROBE = f"""select pg_catalog.pg_backend_pid() || ' ' || {HAS_TIMEOUTS} || ' '
    || pg_catalog.current_setting('default_transaction_isolation')"""


class Connection:
    _take_role: str | None = None
    _added: Sequence[int] = ()
    """The places of the statements that `_with_role` added to those last sent."""
    _answer_pending = False
    """Whether none of the answer can have been read yet, so that there is no need to ask."""

    def __init__(self, url: str, connect_timeout: int = 10, timeout: float | None = None) -> None:
        """`timeout` is how long an answer may take, unless the call has a limit of its own."""
        self._timeout = timeout
        self._uses: Counter[str] = Counter()
        self._prepared: dict[str, bytes] = {}
        driver, role = login.connect(url, connect_timeout)
        login.close_with(self, driver)
        self.pgconn = driver.pgconn
        self._escaping = Escaping(self.pgconn)
        self._socket = _Socket(self.pgconn.socket)
        self.idle_since = time.monotonic()
        pid, timeouts, isolation = str(*run(self.batch([_PROBE], connect_timeout))).split(" ", 2)
        self.has_timeouts = timeouts == "true"
        """Whether its role or its URL sets `lock_timeout` or `statement_timeout`."""
        self.takes_role = role is not None
        self.pooled = int(pid) != self.pgconn.backend_pid
        self.has_settings = self.pooled or (isinstance(url, Address) and url.sets_up_sessions)
        """Whether a pooler or a framework may have set something that RESET ALL would undo."""
        self._read_committed = isolation == "read committed"
        if role is not None:
            # Behind a pooler the session is not ours to keep, so each transaction takes the role.
            self._take_role = change("role", role, local=self.pooled)
            run(self.batch(["select" if self.pooled else self._take_role], connect_timeout))

    @property
    def broken(self) -> bool:
        return self.pgconn.status != ConnStatus.OK

    @property
    def idle(self) -> bool:
        return self.pgconn.transaction_status == TransactionStatus.IDLE

    def hung_up(self) -> bool:
        """Whether the server has spoken out of turn, as it does when it ends an idle session."""
        return bool(self._socket.readable.poll(0))

    def close(self) -> None:
        self.pgconn.finish()

    def call(self, call: Call, timeout: float | None = None) -> Op[str | None]:
        """Run one call in a READ COMMITTED transaction of its own."""
        # A procedure can commit only if it is sent alone, with no role taken before it.
        if type(call) is LongAnswerCall and not (self.pooled and self._take_role):
            return (yield from self._call_alone(call.as_procedure(), timeout))
        if self._read_committed:
            return (yield from self._call_alone(call, timeout))
        try:
            return (yield from self.batch([BEGIN, call, "commit"], timeout))[1]
        except IIIError:
            if not self.broken:
                yield from self.batch(["rollback"], timeout)
            raise

    def _call_alone(self, call: Call, timeout: float | None) -> Op[str | None]:
        """On a direct connection, a routine that is called often is prepared."""
        text = call.sql("${}")
        name = self._prepared.get(text)
        if name is None:
            self._uses[text] += 1
            if self.pooled or self._uses[text] < _PREPARE_AT:
                return (yield from self.batch((call,), timeout))[0]
        self._added = ()
        try:
            if name is None:
                name = f"iii_{len(self._prepared)}".encode()
                yield from self._start(timeout, self.pgconn.send_prepare, name, text.encode())
                yield from self.receive()
                self._prepared[text] = name
            values = [a if a is None else a.encode() for a in call.arguments]
            yield from self._start(timeout, self.pgconn.send_query_prepared, name, values)
            return (yield from self.receive())[0]
        except IIIError as error:
            if sqlstate_of(error) in _STALE_STATEMENT:
                self.close()
                raise DatabaseUnavailable(f"lost a prepared statement: {error}") from None
            raise

    def batch(
        self, statements: Sequence[Call | str], timeout: float | None = None
    ) -> Op[list[str | None]]:
        """Run statements in one round trip. Those after one that fails are skipped."""
        yield from self.send(statements, timeout)
        return (yield from self.receive())

    def script(self, statements: Sequence[Call | str]) -> Op[None]:
        """`batch`, for statements whose answers don't matter and that need no deadline.

        Each call of libpq hands the GIL to another thread, which costs more than the call. In a
        thread this makes just one, where a batch makes several for each statement.
        """
        if self._take_role is not None:
            statements = self._with_role(statements, self._take_role)
            self._added = ()
        try:
            text = b";".join([self._with_arguments(each) for each in statements])
            # gevent switches only in a poll, so a call that blocks would stop all its greenlets.
            blocks = not in_event_loop() and "gevent.monkey" not in sys.modules
            result = self.pgconn.exec_(text) if blocks else None
            if result is None:
                self._socket.deadline = None
                self.pgconn.send_query(text)
                yield from self._flush()
        except BaseException as error:
            raise self._abandon(error) from None
        if result is None:
            yield from self.receive()
        elif result.status == ExecStatus.FATAL_ERROR:
            self._fail(_error_of(result))

    def _with_arguments(self, statement: Call | str) -> bytes:
        if isinstance(statement, str):
            return statement.encode()
        literal = self._escaping.escape_literal
        values = [b"null" if a is None else literal(a.encode()) for a in statement.arguments]
        return statement.sql().encode() % tuple(values)

    def send(self, statements: Sequence[Call | str], timeout: float | None = None) -> Op[None]:
        if self._take_role is not None:
            statements = self._with_role(statements, self._take_role)
        return self._start(timeout, self._queue_up, statements)

    def _queue_up(self, statements: Sequence[Call | str]) -> None:
        pgconn = self.pgconn
        if len(statements) > 1:
            pgconn.enter_pipeline_mode()
        for statement in statements:
            if isinstance(statement, str):
                pgconn.send_query_params(statement.encode(), None)
            else:
                values = [a if a is None else a.encode() for a in statement.arguments]
                pgconn.send_query_params(statement.sql("${}").encode(), values)
        if len(statements) > 1:
            pgconn.pipeline_sync()

    def _start(self, timeout: float | None, send: Callable[..., None], *what: object) -> Op[None]:
        timeout = timeout or self._timeout
        self._socket.deadline = None if timeout is None else time.monotonic() + timeout
        try:
            send(*what)
            yield from self._flush()
        except BaseException as error:
            raise self._abandon(error) from None

    def _flush(self) -> Op[None]:
        self._answer_pending = True
        while self.pgconn.flush():
            self._socket.writing, self._answer_pending = True, False
            yield self._socket
            self.pgconn.consume_input()

    def _with_role(self, statements: Sequence[Call | str], take: str) -> list[Call | str]:
        """Take the role again wherever it would be lost."""
        sent: list[Call | str] = []
        self._added = added = list[int]()
        needed = self.pooled and not self.broken and self.idle
        for statement in [*statements, None]:
            text = statement if isinstance(statement, str) else ""
            # A BEGIN that names an isolation level must come before any query.
            if needed and not text.startswith("begin") and (statement or sent[-1] != "commit"):
                added.append(len(sent))
                sent.append(take)
            if statement is not None:
                sent.append(statement)
            needed = text == OWN_ROLE or (self.pooled and text.startswith(("begin", "commit")))
        return sent

    def receive(self) -> Op[list[str | None]]:
        """The first value that each statement sent has returned."""
        pgconn, socket = self.pgconn, self._socket
        socket.writing = False
        answers: list[str | None] = []
        failure: IIIError | None = None
        try:
            pipeline = pgconn.pipeline_status
            if self._answer_pending:
                yield socket
                pgconn.consume_input()
            while True:
                while pgconn.is_busy():
                    yield socket
                    pgconn.consume_input()
                result = pgconn.get_result()
                if result is None:
                    if not pipeline or self.broken:
                        break
                elif (status := result.status) == ExecStatus.PIPELINE_SYNC:
                    pgconn.exit_pipeline_mode()
                    break
                elif status == ExecStatus.FATAL_ERROR:
                    failure = failure or _error_of(result)
                else:
                    value = result.get_value(0, 0) if result.ntuples else None
                    answers.append(value if value is None else value.decode())
        except BaseException as error:
            raise self._abandon(error) from None
        if failure is None:
            for place in reversed(self._added):
                del answers[place]
            return answers
        return self._fail(failure)

    def _fail(self, failure: IIIError) -> NoReturn:
        if isinstance(failure, DatabaseUnavailable):
            self.close()
        raise failure

    def _abandon(self, error: BaseException) -> BaseException:
        """A call that was cut short leaves the connection in no known state."""
        self.close()
        if isinstance(error, psycopg.Error | TimeoutError):
            return DatabaseUnavailable(f"lost the database: {' '.join(str(error).split())}")
        return error


def _error_of(result: PGresult) -> IIIError:
    sqlstate = result.error_field(DiagnosticField.SQLSTATE)
    message = result.error_field(DiagnosticField.MESSAGE_PRIMARY) or result.error_message
    return server_error(
        sqlstate.decode() if sqlstate else None, message.decode(errors="replace").strip()
    )


class _Socket:
    """The step that waits until the connection has something to read or, if `writing`, room."""

    def __init__(self, fd: int) -> None:
        self.fd = fd
        self.writing = False
        self.deadline: float | None = None
        self.readable, self._either = select.poll(), select.poll()
        self.readable.register(fd, select.POLLIN)
        self._either.register(fd, select.POLLIN | select.POLLOUT)

    def run(self) -> None:
        wait = None if self.deadline is None else max(self.deadline - time.monotonic(), 0) * 1000
        if not (self._either if self.writing else self.readable).poll(wait):
            raise TimeoutError("no answer in time")

    async def run_async(self) -> None:
        loop = asyncio.get_running_loop()
        ready = loop.create_future()

        def wake(in_time: bool) -> None:
            if not ready.done():
                ready.set_result(in_time)

        timer = self.deadline and loop.call_later(self.deadline - time.monotonic(), wake, False)
        loop.add_reader(self.fd, wake, True)
        if self.writing:
            loop.add_writer(self.fd, wake, True)
        try:
            if not await ready:
                raise TimeoutError("no answer in time")
        finally:
            loop.remove_reader(self.fd)
            if self.writing:
                loop.remove_writer(self.fd)
            if timer:
                timer.cancel()
