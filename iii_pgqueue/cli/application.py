"""Finds the application's `Client`."""

from __future__ import annotations

import ast
import sys
from importlib import import_module
from pathlib import Path
from types import FunctionType, ModuleType

from iii_pgqueue.client.client import Client
from iii_pgqueue.errors import ConfigError


def find_client(spec: str) -> Client:
    """`spec` is `MODULE`, `MODULE:ATTR` or `MODULE:FACTORY(LITERALS)`, from the current folder."""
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
    except Exception as error:
        if type(error).__module__ != "django.core.exceptions":
            raise
        raise ConfigError(f"{name} needs Django; run `python manage.py iii worker`") from None

    attribute = attribute or _flask_factory(module)
    candidates = {attribute: _evaluate(module, attribute)} if attribute else vars(module)
    clients = {client: key for key, value in candidates.items() if (client := _client_of(value))}
    if not clients:
        if any(map(_is_flask, candidates.values())):
            raise ConfigError(f"the Flask app in {spec} has no Client; call init_app(iii, app)")
        if isinstance(candidates.get(attribute), FunctionType):
            raise ConfigError(f'{spec} is a function; to call it, write "{spec}()"')
        raise ConfigError(f"{spec} has no Client; make one with `iii = register_worker()`")
    if len(clients) > 1:
        choices = " or ".join(f"{name}:{key}" for key in clients.values())
        raise ConfigError(f"{name} has several Clients; name one, as {choices}")
    return next(iter(clients))


def _flask_factory(module: ModuleType) -> str:
    """The call that `flask` itself would make. Without it, jobs would have no app context."""
    values = vars(module)
    if "flask" not in sys.modules or any(map(_is_flask, values.values())):
        return ""
    return next((f"{name}()" for name in ("create_app", "make_app") if name in values), "")


def _evaluate(module: ModuleType, expression: str) -> object:
    name, called, _ = expression.partition("(")
    if not hasattr(module, name):
        raise ConfigError(f"module {module.__name__!r} has no {name!r}")
    if not called:
        return getattr(module, name)
    try:
        call = ast.parse(expression, mode="eval").body
        if not isinstance(call, ast.Call):
            raise ValueError
        arguments = [ast.literal_eval(each) for each in call.args]
        options = {str(each.arg): ast.literal_eval(each.value) for each in call.keywords}
    except (SyntaxError, ValueError):
        raise ConfigError(f"{expression!r} must be a call with only literal arguments") from None
    return getattr(module, name)(*arguments, **options)


# By type, since a lazy proxy such as Flask's `request` fails when it is touched.
def _is_flask(value: object) -> bool:
    return any(kind.__module__ == "flask.app" for kind in type(value).__mro__)


def _client_of(value: object) -> Client | None:
    if _is_flask(value):
        value = vars(value)["extensions"].get("iii")
    return value if Client in type(value).__mro__ else None  # type: ignore[return-value]
