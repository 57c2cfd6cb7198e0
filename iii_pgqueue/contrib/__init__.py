"""Integrations with frameworks, which the core never imports, and the little that they share."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from psycopg.conninfo import make_conninfo
from psycopg.pq import Conninfo

if TYPE_CHECKING:
    from iii_pgqueue.client.client import Client


def conninfo(arguments: Mapping[str, Any]) -> str:
    """A driver's connection arguments as libpq takes them, less those of the driver itself."""
    known = {option.keyword.decode() for option in Conninfo.get_defaults()}
    return make_conninfo(**{key: value for key, value in arguments.items() if key in known})


def run_command(client: Client, arguments: Sequence[str], name: str) -> None:
    """`iii-pg`, on a framework's database and client. Ends in `SystemExit`."""
    from iii_pgqueue.cli import main
    from iii_pgqueue.cli.common import Target

    router = client.internals.router
    url = router.address or client.internals.registry.integration.database_url()
    main.main(list(arguments), prog_name=name, obj=Target(url, router.config, client))
