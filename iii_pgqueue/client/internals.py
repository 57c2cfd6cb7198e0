"""What integrations, the command line and `testing` may use of a client. Applications don't."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from iii_pgqueue import codec
from iii_pgqueue.attempt.registry import Registry
from iii_pgqueue.client.producer import Producer
from iii_pgqueue.client.router import Router
from iii_pgqueue.client.state import State
from iii_pgqueue.config import ConfigSource
from iii_pgqueue.errors import InvalidInput
from iii_pgqueue.worker.settings import Settings


class Internals:
    def __init__(self, url: str | None, config: ConfigSource, worker_name: str | None) -> None:
        self.registry = Registry()
        self.router = Router(url, config, self.registry)
        self.producer = Producer(self.router)
        self.state = State(self.router)
        self.load_handlers: Callable[[], None] = lambda: None
        """Imports what a framework leaves out until jobs are to run."""
        self._worker_name = worker_name

    def worker_settings(
        self, queues: Iterable[str] | None, burst: bool, max_running: int, max_connections: int
    ) -> Settings:
        for name, limit in (("max_running", max_running), ("max_connections", max_connections)):
            if not isinstance(limit, int) or limit < 1:
                raise InvalidInput(f"{name} must be a whole number above 0")
        self.load_handlers()
        listed = [queues] if isinstance(queues, str) else queues or ()
        names = [codec.name(queue, "queue") for queue in listed] or None
        url, config = self.router.pool.url, self.router.config
        return Settings(url, config, self._worker_name, names, burst, max_running, max_connections)
