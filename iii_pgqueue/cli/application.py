"""Finds the application's `Client`."""

from __future__ import annotations

import sys
from importlib import import_module
from pathlib import Path

from iii_pgqueue.client import Client
from iii_pgqueue.errors import ConfigError


def find_client(spec: str) -> Client:
    """`spec` is `MODULE`, `MODULE:ATTR` or `MODULE:FACTORY()`, from the current folder."""
    name, _, attribute = spec.partition(":")
    name = name.removesuffix(".py").removeprefix("./").replace("/", ".")
    sys.path.insert(0, str(Path.cwd()))
    if not all(name.split(".")):
        raise ConfigError(f"{spec!r} names no module; give one such as `myapp.jobs`")
    try:
        module = import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise  # the application's own import, whose traceback tells where
        raise ConfigError(f"there is no module {name!r} in {Path.cwd()}, or installed") from None

    if attribute:
        if not hasattr(module, attribute.removesuffix("()")):
            raise ConfigError(f"module {name!r} has no {attribute.removesuffix('()')!r}")
        value = getattr(module, attribute.removesuffix("()"))
        candidates = {attribute: value() if attribute.endswith("()") else value}
    else:
        candidates = vars(module)
    clients = {client: key for key, value in candidates.items() if (client := _client_of(value))}
    if not clients:
        raise ConfigError(f"{spec} has no Client; make one with `iii = register_worker()`")
    if len(clients) > 1:
        choices = " or ".join(f"{name}:{key}" for key in clients.values())
        raise ConfigError(f"{name} has several Clients; name one, as {choices}")
    return next(iter(clients))


def _client_of(value: object) -> Client | None:
    # By type, since a lazy proxy such as Flask's `request` fails when it is touched.
    kinds = type(value).__mro__
    if Client in kinds:
        return value  # type: ignore[return-value]
    if any(kind.__module__ == "flask.app" for kind in kinds):
        return _client_of(vars(value)["extensions"].get("iii"))
    return None
