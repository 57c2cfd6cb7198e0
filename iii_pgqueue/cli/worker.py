"""`iii-pg worker`."""

from __future__ import annotations

import gc
import os
import re
import sys
from dataclasses import replace

import click

from iii_pgqueue.attempt.registry import Registry
from iii_pgqueue.cli.application import find_client
from iii_pgqueue.cli.common import Target, listen, pass_target
from iii_pgqueue.cli.logs import WorkerLog
from iii_pgqueue.worker.heartbeat import liveness_seconds
from iii_pgqueue.worker.parent import Parent
from iii_pgqueue.worker.process import WorkerProcess
from iii_pgqueue.worker.settings import GRACE_SECONDS, MAX_CONNECTIONS, MAX_RUNNING, Settings
from iii_pgqueue.worker.supervisor import Supervisor

_POSITIVE = click.IntRange(1)


def _size(text: str) -> int:
    match = re.fullmatch(r"(\d{1,15}(?:\.\d+)?) ?([kmgt])i?b?", text.strip().lower())
    if match is None:
        raise click.BadParameter(f"{text!r} is not a size with a unit, such as 512M or 2GiB")
    return int(float(match[1]) * 1024 ** ("kmgt".index(match[2]) + 1))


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
@click.option("--max-jobs", type=_POSITIVE, help="Replace a process after this many jobs.")
@click.option(
    "--max-memory", type=_size, metavar="SIZE", help="Replace a process that has used this much."
)
@click.option("--reload", is_flag=True, help="Restart when the code or the config file changes.")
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
@click.option("--log-format", type=click.Choice(["text", "json"]), help="Default: text.")
@click.option(
    "--log-level",
    type=click.Choice(["debug", "info", "warning", "error"], case_sensitive=False),
    help="Default: info.",
)
@pass_target
def command(
    target: Target,
    application: str | None,
    queues: tuple[str, ...],
    processes: int,
    max_running: int,
    max_connections: int,
    max_jobs: int | None,
    max_memory: int | None,
    reload: bool,
    burst: bool,
    grace: float,
    health_port: int | None,
    health_host: str,
    log_format: str | None,
    log_level: str | None,
) -> None:
    """Run the jobs whose handlers MODULE registers."""
    if application is None and target.client is None:
        raise click.UsageError("name the module that registers the handlers: iii-pg worker MODULE")
    # A framework has loaded the application into this process already.
    command_line = None if target.client is None else _own_command_line()
    guest = target.client is not None and command_line is None
    if reload and burst:
        raise click.UsageError("--reload keeps running, so it can't be used with --burst")
    if reload and guest:
        raise click.UsageError("--reload needs a command line of its own, which it runs again")
    parent = Parent.inherited()
    options = click.get_current_context().params
    liveness_seconds()  # a bad value should fail before any process starts
    listener = None if health_port is None or parent else listen(health_host, health_port)

    def serve_health(parent: Parent) -> None:
        from iii_pgqueue.operations.health import HealthServer

        assert listener is not None
        HealthServer(listener, supervisor.url, supervisor.id).serve_until(parent.stop_file())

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
        settings = client.internals.worker_settings(queues, burst, max_running, max_connections)
        settings = replace(settings, grace=grace, max_jobs=max_jobs, max_memory=max_memory)
        return settings, client.internals.registry

    log = WorkerLog(log_format, log_level)
    process = WorkerProcess(load, log.setting_up)
    if parent is not None:
        process.run(parent, forked=False)
    log.install()
    supervisor = Supervisor(
        process,
        processes,
        grace,
        health=serve_health if listener else None,
        reload=reload,
        command=command_line,
        guest=guest,
    )
    supervisor.run()


def _own_command_line() -> list[str] | None:
    """What starts `manage.py iii worker` or `flask iii worker` again. None under `call_command`.

    A worker process runs it, and so loads the application for itself. A fork would lack the threads
    that the application has started, such as those that send its logs and traces.
    """
    words = sys.orig_argv[1:]
    if "iii" not in words or "worker" not in words[words.index("iii") :]:
        return None
    # The application may have changed the current folder.
    script = getattr(sys.modules["__main__"], "__file__", None)
    if script and sys.argv[0] in words:
        words[words.index(sys.argv[0])] = script
    return [sys.executable, *words]
