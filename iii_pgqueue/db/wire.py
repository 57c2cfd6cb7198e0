"""Statements of ours on a libpq connection, which may be our own or the application's.

A cursor would double the cost of an enqueue, and can't give a call a deadline.
"""

from __future__ import annotations

import asyncio
import math
import select
import sys
import time
from collections.abc import Callable, Sequence
from typing import NoReturn

import psycopg
from psycopg.pq import ConnStatus, DiagnosticField, Escaping, ExecStatus, TransactionStatus
from psycopg.pq.abc import PGconn, PGresult

from iii_pgqueue.db.call import Call, server_error
from iii_pgqueue.errors import DatabaseUnavailable, IIIError
from iii_pgqueue.sync_async import Op, in_event_loop


class Wire:
    _answer_pending = False
    """Whether none of the answer can have been read yet, so that there is no need to ask."""

    def __init__(
        self, pgconn: PGconn, timeout: float | None = None, encoding: str = "utf-8"
    ) -> None:
        """`timeout` is how long an answer may take, unless the call has a limit of its own."""
        self.pgconn = pgconn
        self._timeout = timeout
        self._encoding = encoding
        self._literal = Escaping(pgconn).escape_literal
        self._socket = _Socket(pgconn.socket)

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

    def batch(
        self, statements: Sequence[Call | str], timeout: float | None = None
    ) -> Op[list[str | None]]:
        """Run statements in one round trip. Those after one that fails are skipped."""
        yield from self.send(statements, timeout)
        return (yield from self.receive())

    def script(self, statements: Sequence[Call | str]) -> Op[str | None]:
        """`batch`, for statements that need no deadline. Returns only the last one's answer.

        Each call of libpq hands the GIL to another thread, which costs more than the call. In a
        thread this makes just one, where a batch makes several for each statement.
        """
        encoding = self._encoding
        text = b";".join(
            [s.encode(encoding) if isinstance(s, str) else self._with_values(s) for s in statements]
        )
        # gevent switches only in a poll, so a call that blocks would stop all its greenlets.
        if in_event_loop() or "gevent.monkey" in sys.modules:
            yield from self._start(math.inf, self.pgconn.send_query, text)
            return (yield from self._answers())[-1]
        try:
            result = self.pgconn.exec_(text)
        except BaseException as error:
            raise self._abandon(error) from None
        if result.status == ExecStatus.FATAL_ERROR:
            self._fail(_error_of(result))
        return self._value_of(result)

    def _with_values(self, call: Call) -> bytes:
        values = [b"null" if v is None else self._literal(v) for v in self._values(call)]
        return call.sql().encode() % tuple(values)

    def _values(self, call: Call) -> list[bytes | None]:
        encoding = self._encoding
        return [each if each is None else each.encode(encoding) for each in call.arguments]

    def _value_of(self, result: PGresult) -> str | None:
        value = result.get_value(0, 0) if result.ntuples else None
        return value if value is None else value.decode(self._encoding)

    def send(self, statements: Sequence[Call | str], timeout: float | None = None) -> Op[None]:
        return self._start(timeout, self._queue_up, statements)

    def _queue_up(self, statements: Sequence[Call | str]) -> None:
        pgconn = self.pgconn
        if len(statements) > 1:
            pgconn.enter_pipeline_mode()
        for statement in statements:
            if isinstance(statement, str):
                pgconn.send_query_params(statement.encode(self._encoding), None)
            else:
                pgconn.send_query_params(statement.sql("${}").encode(), self._values(statement))
        if len(statements) > 1:
            pgconn.pipeline_sync()

    def _start(self, timeout: float | None, send: Callable[..., None], *what: object) -> Op[None]:
        timeout = timeout or self._timeout or math.inf
        self._socket.deadline = None if timeout == math.inf else time.monotonic() + timeout
        try:
            send(*what)
            self._answer_pending = True
            while self.pgconn.flush():
                self._socket.writing, self._answer_pending = True, False
                yield self._socket
                self.pgconn.consume_input()
        except BaseException as error:
            raise self._abandon(error) from None

    def receive(self) -> Op[list[str | None]]:
        """The first value that each statement of the last `send` has returned."""
        return self._answers()

    def _answers(self) -> Op[list[str | None]]:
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
                    answers.append(self._value_of(result))
        except BaseException as error:
            raise self._abandon(error) from None
        return answers if failure is None else self._fail(failure)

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
