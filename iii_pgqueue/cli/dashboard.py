"""`iii-pg dashboard`."""

from __future__ import annotations

import logging
import os
import signal
from ipaddress import ip_address

import click

from iii_pgqueue.cli.common import Failure, Target, listen, pass_target

_CREDENTIAL = "III_DASHBOARD_AUTH"


@click.command("dashboard", context_settings={"show_default": True})
@click.option("--host", default="127.0.0.1", help=f"Other than loopback, it needs ${_CREDENTIAL}.")
@click.option("--port", type=click.IntRange(0, 65535), default=3113, help="0 for any free one.")
@click.option("--read-only", is_flag=True, help="Offer no actions.")
@pass_target
def command(target: Target, host: str, port: int, read_only: bool) -> None:
    """Serve the web dashboard.

    With III_DASHBOARD_AUTH=USER:PASSWORD in the environment, it asks for that login.
    """
    # Late, since `iii-pg --help` imports every command.
    from werkzeug.serving import make_server

    from iii_pgqueue.dashboard import Dashboard, Standalone

    credential = os.environ.get(_CREDENTIAL)
    if credential is not None and not all(credential.partition(":")):
        raise Failure(f"{_CREDENTIAL} must be USER:PASSWORD")
    if credential is None and not _is_loopback(host):
        raise Failure(
            f"--host {host} would let others read and discard jobs; set {_CREDENTIAL}=USER:PASSWORD"
        )
    target.reports.basics()  # a wrong database should fail now, not in the browser
    app = Standalone(Dashboard(lambda: target.pool, read_only=read_only), credential)
    with listen(host, port) as listener:
        host, port = listener.getsockname()[:2]
        server = make_server(host, port, app, threaded=True, fd=listener.fileno())
    logging.getLogger("werkzeug").setLevel(logging.WARNING)  # a line for each poll is noise
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    click.echo(f"http://{f'[{host}]' if ':' in host else host}:{port}/")
    server.serve_forever()


def _is_loopback(host: str) -> bool:
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
