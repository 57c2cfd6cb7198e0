"""Finds and reads the configuration, and expands the environment variables in its values."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeAlias

from iii_pgqueue.errors import ConfigError

ConfigSource: TypeAlias = str | os.PathLike[str] | Mapping[str, Any] | None

_DEFAULT_FILE = "iii-config.yaml"
_VARIABLE = re.compile(r"\$\{([^}:]+)(?::([^}]*))?\}")


def read_document(source: ConfigSource) -> tuple[Mapping[str, Any], str | None]:
    """The top-level mapping, and the path of the file that it came from, if any."""
    if isinstance(source, Mapping):
        return source, None
    if source is None:
        source = os.environ.get("III_CONFIG") or None
    if source is None and not Path(_DEFAULT_FILE).exists():
        return {}, None
    if not isinstance(source, str | os.PathLike | None):
        raise ConfigError(f"config must be a path or a mapping, not {type(source).__name__}")

    # Late, because PyYAML is slow to import and most producers read no file.
    from iii_pgqueue.config.syntax import parse

    path = _DEFAULT_FILE if source is None else os.fspath(source)
    with within(path):
        try:
            document = parse(Path(path).read_bytes())
        except OSError as error:
            raise ConfigError(f"can't read the file: {error.strerror}") from None
        if not isinstance(document, Mapping | None):
            raise ConfigError("expected keys such as `queue_configs:` at the top level")
    return document or {}, path


def expand(value: object) -> object:
    """Replace each `${VAR}` and `${VAR:default}`, if the value is text."""
    return _VARIABLE.sub(_lookup, value) if isinstance(value, str) else value


def _lookup(match: re.Match[str]) -> str:
    value = os.environ.get(match[1], match[2])
    if value is None:
        raise ConfigError(f"the environment variable {match[1]} is not set")
    return value


@contextmanager
def within(place: str) -> Iterator[None]:
    """Put `place` in front of a ConfigError's message. Nested, they spell out where it is."""
    try:
        yield
    except ConfigError as error:
        raise ConfigError(f"{place}: {error}") from None
