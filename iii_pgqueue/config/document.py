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

_FILE_NAMES = ("iii-config.yaml", "iii-config.yml")
_MISNAMED = re.compile(r"iii[-_.]?config(\.ya?ml)+(\.txt)?", re.IGNORECASE)
_VARIABLE = re.compile(r"\$\{(?P<name>[^}:]+)(?::(?P<operator>[-=?+]?)(?P<default>[^}]*))?\}")
# A whole value that is meant as a variable, in a form that we would otherwise take for a name.
_OTHER_VARIABLE = re.compile(r"\$[A-Z][A-Z0-9_]*|\$\(\w+\)|\$\{[^}]*|<%.*%>|\{\{.*\}\}")


def find_file(folder: Path) -> Path | None:
    """The folder's configuration file. One whose name is nearly right is an error."""
    found = [folder / name for name in _FILE_NAMES if (folder / name).exists()]
    if len(found) > 1 and not found[0].samefile(found[1]):
        raise ConfigError(f"both {found[0]} and {found[1]} exist; keep one")
    if found:
        return found[0]
    for path in folder.glob("[iI][iI][iI]*"):
        if _MISNAMED.fullmatch(path.name):
            raise ConfigError(f"{path} would not be read; rename it to {_FILE_NAMES[0]}")
    return None


def read_document(source: ConfigSource) -> tuple[Mapping[str, Any], str | None]:
    """The top-level mapping, and the path of the file that it came from, if any."""
    if isinstance(source, Mapping):
        return source, None
    if source is None:
        source = os.environ.get("III_CONFIG") or find_file(Path())
    if source is None:
        return {}, None
    if not isinstance(source, str | os.PathLike):
        raise ConfigError(f"config must be a path or a mapping, not {type(source).__name__}")

    # Late, because PyYAML is slow to import and most producers read no file.
    from iii_pgqueue.config.syntax import parse

    path = os.fspath(source)
    with within(path):
        try:
            document = parse(Path(path).read_bytes())
        except OSError as error:
            raise ConfigError(f"can't read the file: {error.strerror}") from None
        if not isinstance(document, Mapping | None):
            raise ConfigError("expected keys such as `queue_configs:` at the top level")
    return document or {}, path


def expand(value: object) -> object:
    """Replace each `${VAR}`, `${VAR:default}` and `${VAR:-default}`, if the value is text."""
    if not isinstance(value, str):
        return value
    if _OTHER_VARIABLE.fullmatch(value):
        raise ConfigError("write an environment variable as ${NAME} or ${NAME:-default}")
    return _VARIABLE.sub(_lookup, value)


def _lookup(match: re.Match[str]) -> str:
    name, operator, default = match.group("name", "operator", "default")
    if operator == "+" or "${" in (default or ""):
        raise ConfigError(f"{name} must be written as ${{NAME}} or ${{NAME:-plain text}}")
    value = os.environ.get(name)
    # With an operator it is the shell's form, in which an empty variable counts as unset.
    if value is None or (operator and not value):
        value = None if operator == "?" else default
    if value is None:
        raise ConfigError(f"the environment variable {name} is not set")
    return value


@contextmanager
def within(place: str) -> Iterator[None]:
    """Put `place` in front of a ConfigError's message. Nested, they spell out where it is."""
    try:
        yield
    except ConfigError as error:
        raise ConfigError(f"{place}: {error}") from None
