"""Chooses the database, and keeps its password out of messages."""

from __future__ import annotations

import os
import re
from difflib import get_close_matches
from urllib.parse import unquote

from iii_pgqueue.config.address import Address
from iii_pgqueue.config.document import ConfigSource, expand, read_document, within
from iii_pgqueue.errors import ConfigError

_SCHEME = re.compile(r"([\w+.-]+)://")
_PASSWORDS = (
    re.compile(r"://[^:/@]*:([^@]+)@"),
    re.compile(r"[?&](?:ssl)?password=([^&]+)"),
    re.compile(r"password\s*=\s*'((?:\\.|[^'])+)'"),
    re.compile(r"password\s*=\s*([^\s']+)"),
)
_PARAMETER = re.compile(r"(?:^|[?&\s])([\w.-]{1,60})=([^&\s]*)")
# What Prisma, asyncpg and JDBC take.
_FOREIGN = {
    "pgbouncer": "remove it; PgBouncer needs no setting",
    "schema": "remove it; the queue always uses the schema iii",
    "currentSchema": "remove it; the queue always uses the schema iii",
    "ssl": "write `sslmode`, as in sslmode=require",
}
_MALFORMED = (
    "not a valid database URL; expected postgresql://USER:PASSWORD@HOST:PORT/DATABASE, "
    "with any @ / ? % or space in the password percent-encoded"
)


def resolve_database_url(argument: str | None = None, config_source: ConfigSource = None) -> str:
    """The argument, `$III_DATABASE_URL`, `database_url` or `$DATABASE_URL`, as libpq takes it."""
    if isinstance(argument, Address):
        return argument
    if argument is not None:
        # Even if empty: an unset shell variable must not select some other database.
        return _normalize(argument)
    if url := os.environ.get("III_DATABASE_URL"):
        with within("III_DATABASE_URL"):
            return _normalize(url)
    document, path = read_document(config_source)
    with within(f"{path or 'config'}: database_url"):
        if declared := expand(document.get("database_url")):
            return _normalize(declared)
    if url := os.environ.get("DATABASE_URL"):
        with within("DATABASE_URL"):
            return _normalize(url)
    raise ConfigError(
        "no database is named: pass --database-url, or set III_DATABASE_URL, `database_url` in "
        "iii-config.yaml or DATABASE_URL (`iii-pg dev` starts a local one)"
    )


def redact(text: str, url: str) -> str:
    """`text` without the password of `url`, which may be a URL or `key=value` pairs."""
    written = {password for pattern in _PASSWORDS for password in pattern.findall(url)}
    for password in sorted(written | set(map(unquote, written)), key=len, reverse=True):
        # Whole words only, or the password `postgres` would blank part of `postgresql://`.
        text = re.sub(rf"(?<!\w){re.escape(password)}(?!\w)", "***", text)
    return text


def _normalize(value: object) -> str:
    from psycopg import ProgrammingError
    from psycopg.conninfo import conninfo_to_dict

    if not isinstance(value, str):
        raise ConfigError(f"the database URL must be text, not {type(value).__name__}")
    url = value.strip()
    if not url:
        raise ConfigError("the database URL is empty")
    if match := _SCHEME.match(url):
        scheme, rest = match[1].lower().partition("+")[0], url[match.end() :]
        if scheme in ("ws", "wss"):
            raise ConfigError("there is no engine to connect to: give a postgresql:// URL")
        if scheme not in ("postgresql", "postgres"):
            raise ConfigError(f"the database URL must start with postgresql://, not {match[0]}")
        # libpq would take the rest of such a password for a host or database, and show it.
        if re.match(r"[^?]*[@/][^?]*@", rest):
            raise ConfigError(_MALFORMED)
        url = f"postgresql://{rest}"
    try:
        port = conninfo_to_dict(url).get("port", "")
    except (ProgrammingError, UnicodeError):
        # libpq's message quotes the URL.
        raise ConfigError(_unknown_parameter(url) or _MALFORMED) from None
    if "\0" in url or not re.fullmatch(r"[\d,]*", str(port)):
        raise ConfigError(_MALFORMED)
    return url


def _unknown_parameter(url: str) -> str | None:
    """Names a key that libpq doesn't know, unless that could show part of a password."""
    from psycopg.pq import Conninfo

    known = [option.keyword.decode() for option in Conninfo.get_defaults()]
    secret = False
    for key, value in _PARAMETER.findall(url):
        if (key, value) == ("ssl", "true"):  # libpq's one alias
            continue
        # An unescaped & ? or space in a password makes the rest of it look like a parameter.
        secret |= key.endswith("password") or "@" in url.partition(f"{key}=")[2]
        if key in _FOREIGN:
            return f"the database URL has `{key}`, which libpq doesn't know: {_FOREIGN[key]}"
        if key not in known and not secret:
            near = get_close_matches(key.lower(), known, n=1, cutoff=0.8)
            advice = f"did you mean `{near[0]}`?" if near else "remove it"
            return f"the database URL has `{key}`, which libpq doesn't know: {advice}"
    return None
