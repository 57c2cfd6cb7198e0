"""What the commands share: the database and configuration to act on, and safe output."""

from __future__ import annotations

import socket
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, wraps
from typing import TYPE_CHECKING, Any

import click

from iii_pgqueue.config import Config, ConfigSource, load_config, resolve_database_url
from iii_pgqueue.db.pool import Pool
from iii_pgqueue.db.reports import Reports
from iii_pgqueue.operations.wording import printable as printable

if TYPE_CHECKING:
    from iii_pgqueue.client.client import Client


@dataclass(frozen=True, repr=False)
class Target:
    """What a command acts on. Nothing is read until it is asked for.

    A host framework supplies its own with `main(obj=Target(url, config, client))`. An option on
    the command line overrides the field of the same meaning.
    """

    database_url: str | None = None
    config_source: ConfigSource = None
    client: Client | None = None

    @cached_property
    def url(self) -> str:
        return resolve_database_url(self.database_url, self.config_source)

    @cached_property
    def config(self) -> Config:
        return load_config(self.config_source)

    @cached_property
    def pool(self) -> Pool:
        pool = Pool(self.url)
        click.get_current_context().call_on_close(pool.close)
        return pool

    @property
    def reports(self) -> Reports:
        return Reports(self.pool)


def pass_target(command: Callable[..., None]) -> Callable[..., None]:
    """Add `--database-url` and `--config`, and pass a `Target` as the first argument."""

    @wraps(command)
    def run(*, database_url: str | None, config: str | None, **options: Any) -> None:
        target = click.get_current_context().find_object(Target) or Target()
        if database_url is not None:
            target = replace(target, database_url=database_url)
        if config is not None:
            target = replace(target, config_source=config)
        command(target, **options)

    return _database_url_option(_config_option(run))


_database_url_option = click.option(
    "--database-url",
    metavar="URL",
    help="Default: $III_DATABASE_URL, the file's database_url, or $DATABASE_URL.",
)
_config_option = click.option(
    "--config", metavar="FILE", help="Default: $III_CONFIG, or ./iii-config.yaml."
)


class Failure(click.ClickException):
    """An expected error: one line on standard error, and exit status 1."""

    def __init__(self, message: str) -> None:
        super().__init__(printable(" ".join(line.strip() for line in message.split("\n"))))


def listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family)
    except (OSError, TypeError) as error:  # TypeError is a host name that can't be encoded
        cause = str(getattr(error, "strerror", error)).partition(" (while")[0]
        raise Failure(f"can't listen on {host} port {port}: {cause}") from None
