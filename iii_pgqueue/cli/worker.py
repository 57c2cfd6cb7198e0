"""`iii-pg worker`."""

from __future__ import annotations

import gc
import os

import click

from iii_pgqueue.attempt.registry import Registry
from iii_pgqueue.cli import logs
from iii_pgqueue.cli.application import find_client
from iii_pgqueue.cli.common import Target, listen, pass_target
from iii_pgqueue.worker.heartbeat import liveness_seconds
from iii_pgqueue.worker.settings import GRACE_SECONDS, MAX_CONNECTIONS, MAX_RUNNING, Settings
from iii_pgqueue.worker.supervisor import Supervisor

_POSITIVE = click.IntRange(1)


@click.command("worker", context_settings={"show_default": True})
@click.argument("application", metavar="MODULE[:ATTR]", required=False)
@click.option("-q", "--queue", "queues", multiple=True, help="A queue to serve. Default: all.")
@click.option("--processes", type=_POSITIVE, default=1, help="Worker processes to keep running.")
@click.option("--max-running", type=_POSITIVE, default=MAX_RUNNING, help="Jobs in one process.")
@click.option(
    "--max-connections",
    type=_POSITIVE,
    default=MAX_CONNECTIONS,
    help="Jobs in one process that may hold a database connection.",
)
@click.option("--burst", is_flag=True, help="Exit when there is nothing left to run.")
@click.option(
    "--grace",
    type=click.FloatRange(0, 31_536_000),
    default=GRACE_SECONDS,
    help="Seconds that running jobs get after SIGTERM.",
)
@click.option(
    "--health-port", type=click.IntRange(1, 65535), help="Serve /livez, /readyz and /metrics."
)
@click.option("--health-host", default="0.0.0.0", help="The address for --health-port.")
@click.option("--log-format", type=click.Choice(["text", "json"]), default="text")
@click.option(
    "--log-level",
    type=click.Choice(["debug", "info", "warning", "error"], case_sensitive=False),
    default="info",
)
@pass_target
def command(
    target: Target,
    application: str | None,
    queues: tuple[str, ...],
    processes: int,
    max_running: int,
    max_connections: int,
    burst: bool,
    grace: float,
    health_port: int | None,
    health_host: str,
    log_format: str,
    log_level: str,
) -> None:
    """Run the jobs whose handlers MODULE registers."""
    if application is None and target.client is None:
        raise click.UsageError("name the module that registers the handlers: iii-pg worker MODULE")
    options = click.get_current_context().params
    liveness_seconds()  # a bad value should fail before any process starts
    listener = None if health_port is None else listen(health_host, health_port)

    def serve_health() -> None:
        from iii_pgqueue.operations.health import HealthServer

        assert listener is not None
        HealthServer(listener, supervisor.url, supervisor.id).serve_forever(poll_interval=3600)

    def load() -> tuple[Settings, Registry]:
        if listener is not None:
            listener.close()  # or a process that a handler forks could keep the port
        # In the environment too, for any other client that the application makes.
        if options["database_url"] is not None:
            os.environ["III_DATABASE_URL"] = target.url
        client = find_client(application) if application else target.client
        assert client is not None
        if options["config"] is not None:
            client.internals.router.config = options["config"]
        if options["database_url"] is not None:
            client.internals.router.point_at(target.url)
        # What was imported lives for ever, and each collection would walk it again.
        gc.freeze()
        return client.internals.worker_settings(
            queues, burst, max_running, max_connections
        ), client.internals.registry

    logs.configure(log_format, log_level)
    supervisor = Supervisor(load, processes, grace, {"health": serve_health} if listener else None)
    supervisor.run()
