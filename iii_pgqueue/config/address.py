"""A database that a framework names, and knows how to connect to."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, Self, TypeAlias

Opener: TypeAlias = Callable[[Mapping[str, Any]], Any]
"""Makes a psycopg or psycopg2 connection. It is given libpq settings to use where it has none."""


class Address(str):
    """A connection string that goes wherever a URL does, but is not what connections are made of.

    The framework makes each one, since its password may last only minutes, as IAM's and Vault's do.
    """

    open: Opener
    role: str | None
    """The role to take after logging in."""
    sets_up_sessions = False
    """Whether its connections may come with settings, which must then outlast each job."""
    last_login: tuple[str, str | None] | None = None
    """The connection string and role of the latest connection."""

    def __new__(cls, conninfo: str, opener: Opener, role: str | None = None) -> Self:
        address = super().__new__(cls, conninfo)
        address.open, address.role = opener, role
        return address
