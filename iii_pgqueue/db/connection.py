"""One connection of our own. Behind a transaction pooler, nothing here relies on session state."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Sequence

from iii_pgqueue.config.address import Address
from iii_pgqueue.db import login
from iii_pgqueue.db.call import Call, LongAnswerCall, sqlstate_of
from iii_pgqueue.db.session_settings import HAS_TIMEOUTS, change
from iii_pgqueue.db.wire import Wire
from iii_pgqueue.errors import DatabaseUnavailable, IIIError
from iii_pgqueue.sync_async import Op, run

BEGIN = "begin isolation level read committed"
OWN_ROLE = change("role", None, local=False)
"""Returns to the connection's role, which may be one that it took after logging in."""

_PREPARE_AT = 5
# No such statement or, before PostgreSQL 14.12 and 15.7, a CALL of a procedure that was replaced.
_STALE_STATEMENT = ("26000", "XX000")

_PROBE = f"""select pg_catalog.pg_backend_pid() || ' ' || {HAS_TIMEOUTS} || ' '
    || pg_catalog.current_setting('default_transaction_isolation')"""


class Connection(Wire):
    _take_role: str | None = None
    _added: Sequence[int] = ()
    """The places of the statements that `_with_role` added to those last sent."""

    def __init__(self, url: str, connect_timeout: int = 10, timeout: float | None = None) -> None:
        self._uses: Counter[str] = Counter()
        self._prepared: dict[str, bytes] = {}
        driver, role = login.connect(url, connect_timeout)
        login.close_with(self, driver)
        super().__init__(driver.pgconn, timeout)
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
        try:
            if name is None:
                name = f"iii_{len(self._prepared)}".encode()
                yield from self._start(timeout, self.pgconn.send_prepare, name, text.encode())
                yield from self._answers()
                self._prepared[text] = name
            values = self._values(call)
            yield from self._start(timeout, self.pgconn.send_query_prepared, name, values)
            return (yield from self._answers())[0]
        except IIIError as error:
            if sqlstate_of(error) in _STALE_STATEMENT:
                self.close()
                raise DatabaseUnavailable(f"lost a prepared statement: {error}") from None
            raise

    def script(self, statements: Sequence[Call | str]) -> Op[str | None]:
        if self._take_role is not None:
            statements = self._with_role(statements, self._take_role)
        return super().script(statements)

    def send(self, statements: Sequence[Call | str], timeout: float | None = None) -> Op[None]:
        if self._take_role is not None:
            statements = self._with_role(statements, self._take_role)
        return super().send(statements, timeout)

    def receive(self) -> Op[list[str | None]]:
        answers = yield from self._answers()
        for place in reversed(self._added):
            del answers[place]
        return answers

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
