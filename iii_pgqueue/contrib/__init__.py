"""Integrations with frameworks, which the core never imports, and the little that they share."""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from psycopg.conninfo import make_conninfo
from psycopg.pq import Conninfo

from iii_pgqueue import errors

if TYPE_CHECKING:
    from iii_pgqueue.client.client import Client


def conninfo(arguments: Mapping[str, Any]) -> str:
    """A driver's connection arguments as libpq takes them, less those of the driver itself."""
    known = {option.keyword.decode() for option in Conninfo.get_defaults()}
    return make_conninfo(**{key: value for key, value in arguments.items() if key in known})


def translate_advice(translator: Callable[[str], str]) -> None:
    """Reword the advice in our errors and log lines."""
    if translator not in errors.translators:
        errors.translators.append(translator)
    for name in ("iii_pgqueue", "iii_pgqueue.worker"):
        logging.getLogger(name).addFilter(_translate_record)


def with_command(advice: str, command: str) -> str:
    """`advice` for a framework whose `command` is `iii-pg` on its own database and client."""
    return advice.replace("iii-pg worker MODULE", "iii-pg worker").replace("iii-pg ", f"{command} ")


def _translate_record(record: logging.LogRecord) -> bool:
    if isinstance(record.msg, str) and "iii-pg " in (message := record.getMessage()):
        record.msg, record.args = errors.in_users_terms(message), ()
    return True


def run_command(client: Client, arguments: Sequence[str], name: str) -> None:
    """`iii-pg`, on a framework's database and client. Ends in `SystemExit`."""
    from iii_pgqueue.cli import main
    from iii_pgqueue.cli.common import Target

    if "topics" in arguments[:1]:
        client.internals.load_handlers()
    router = client.internals.router
    url = router.address or client.internals.registry.integration.database_url()
    main.main(list(arguments), prog_name=name, obj=Target(url, router.config, client))
