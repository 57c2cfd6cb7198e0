"""A worker's probes and metrics, served from a process beside those that run jobs."""

from __future__ import annotations

import select
import socket
from contextlib import suppress
from functools import cached_property
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer
from typing import TYPE_CHECKING

from iii_pgqueue.db import stalls
from iii_pgqueue.db.pool import Pool
from iii_pgqueue.db.reports import Reports
from iii_pgqueue.errors import IIIError
from iii_pgqueue.sync_async import run

if TYPE_CHECKING:
    from iii_pgqueue.operations.metrics import Metrics

_TEXT = "text/plain; charset=utf-8"
_PROMETHEUS = "text/plain; version=0.0.4; charset=utf-8"
# The kinds of trouble that fail /readyz. A job's wait for a lock or a connection is not one.
_UNREADY = {
    "exchange": "a worker process can't claim jobs",
    "recording": "a worker process can't record how its jobs ended",
    "protocol": "the database was migrated for another release",
}


class HealthServer(ThreadingTCPServer):
    def __init__(self, listener: socket.socket, url: str | None, supervisor: str) -> None:
        """`url` is None until a worker process has loaded the application."""
        super().__init__(listener.getsockname()[:2], _Handler, bind_and_activate=False)
        self.socket.close()
        self.socket = listener
        listener.setblocking(False)  # a process that replaces this one may accept first
        self._supervisor = supervisor
        # Two connections, so that a probe does not wait behind a scrape.
        self._pool = None if url is None else Pool(url, limit=2, timeout=10)
        self._reports = None if self._pool is None else Reports(self._pool)

    def serve_until(self, stop_file: int) -> None:
        """Once that file is readable, answer what has been accepted, and return."""
        with self:
            while stop_file not in select.select([self.fileno(), stop_file], [], [])[0]:
                self.handle_request()

    def answer(self, path: str) -> tuple[HTTPStatus, str, bytes]:
        if path == "/livez":
            # This process dies with the supervisor, so an answer is proof enough.
            return HTTPStatus.OK, _TEXT, b"alive\n"
        if path == "/readyz":
            if why := self._unready():
                return HTTPStatus.SERVICE_UNAVAILABLE, _TEXT, f"{why}\n".encode()
            return HTTPStatus.OK, _TEXT, b"ready\n"
        if path == "/metrics":
            return HTTPStatus.OK, _PROMETHEUS, self._metrics.text()
        return HTTPStatus.NOT_FOUND, _TEXT, b"try /livez, /readyz or /metrics\n"

    def _unready(self) -> str | None:
        if self._reports is None or self._pool is None:
            return "the application is loading"
        try:
            for trouble in run(stalls.troubles(self._pool, self._supervisor)):
                if trouble["kind"] in _UNREADY:
                    return f"{_UNREADY[trouble['kind']]}; `iii-pg doctor` says why"
            if not self._reports.processes(self._supervisor):
                return "no worker process has joined"
        except IIIError:
            return "the database does not answer"  # the details are not for whoever can connect
        return None

    @cached_property
    def _metrics(self) -> Metrics:
        # Late, so that a worker that is only probed does not pay for the library.
        from iii_pgqueue.operations.metrics import Metrics

        return Metrics(self._reports, self._supervisor)


class _Handler(BaseHTTPRequestHandler):
    server: HealthServer
    timeout = 10

    def handle(self) -> None:
        with suppress(ConnectionError):  # a probe that gave up
            super().handle()

    def do_GET(self) -> None:
        status, kind, body = self.server.answer(self.path.partition("?")[0])
        self.send_response(status)
        self.send_header("Content-Type", kind)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, format: str, *args: object) -> None:
        """Probes come every few seconds, and would drown the worker's log."""
