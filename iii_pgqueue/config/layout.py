"""Finds the queues in a configuration, whether it has our layout or the iii engine's."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from iii_pgqueue.config.document import ConfigSource, expand, read_document, within
from iii_pgqueue.config.misplaced import refuse_strays, refuse_unread
from iii_pgqueue.config.queue import QueueConfig, parse_name, parse_queue
from iii_pgqueue.errors import ConfigError

_ADAPTER_KEYS = {
    "max_attempts": "max_retries",
    "backoff_ms": "backoff_ms",
    "concurrency": "concurrency",
}
_ENGINE_ENTRIES = (
    ("workers", "name", ("iii-queue", "queue")),
    ("modules", "class", ("modules::queue::QueueModule",)),
)


@dataclass(frozen=True, slots=True)
class Config:
    """The queues that are declared, and the file that declares them, if any."""

    queues: dict[str, QueueConfig] = field(default_factory=dict)
    source: str | None = None


def load_config(source: ConfigSource = None) -> Config:
    """Load a path or a mapping, else `$III_CONFIG`, else `./iii-config.yaml` if it exists."""
    document, path = read_document(source)
    queues: dict[str, QueueConfig] = {}
    with within(path or "config"):
        sections = list(_sections(document))
        for section in sections:
            refuse_strays(section)
            for key, settings in _declarations(section.get("queue_configs")):
                with within(f"queue {key!r:.60}"):
                    name = parse_name(expand(key))
                    if name in queues:
                        raise ConfigError("declared twice")
                    queues[name] = parse_queue(name, settings)
        refuse_unread(document, sections)
        for section in sections:
            with within("adapter"):
                _apply_adapter(section.get("adapter"), queues)
    return Config(queues, path)


def _sections(document: Mapping[str, Any]) -> Iterator[Mapping[str, Any]]:
    """The mappings that may hold `queue_configs`."""
    yield document
    for section, key, names in _ENGINE_ENTRIES:
        entries = document.get(section) or []
        if not isinstance(entries, list | tuple):
            raise ConfigError(f"{section}: expected a list of entries, each with `{key}:`")
        for entry in entries:
            if isinstance(entry, Mapping) and entry.get(key) in names:
                config = entry.get("config") or {}
                if not isinstance(config, Mapping) or "queue_configs" in entry:
                    raise ConfigError(f"{section}: {entry[key]}: put `queue_configs` in `config:`")
                refuse_strays({k: v for k, v in entry.items() if k not in (key, "config")})
                yield config


def _apply_adapter(adapter: object, queues: dict[str, QueueConfig]) -> None:
    """In iii these settings govern topics' subscribers, which here run in the queue `default`."""
    config = adapter.get("config") if isinstance(adapter, Mapping) else None
    if not isinstance(config, Mapping):
        return
    for key in ("mode", "queue_mode"):
        if key in config and str(expand(config[key])).strip().lower() == "fifo":
            raise ConfigError(
                f"`{key}: fifo` is not supported here: declare a queue with `type: fifo`, and "
                "subscribe with queue=..."
            )
    declared, stock = queues.get("default"), QueueConfig("default")
    for key, ours in _ADAPTER_KEYS.items():
        with within(key):
            given = parse_queue("default", {ours: config[key]} if key in config else None)
            value = getattr(given, ours)
            if value == getattr(stock, ours):  # iii's defaults are ours too
                continue
            if declared is None:
                queues["default"] = replace(queues.get("default", stock), **{ours: value})
            elif value != getattr(declared, ours):
                raise ConfigError(
                    f"subscribers run in the queue 'default', which has `{ours}: "
                    f"{getattr(declared, ours)}`; make the two agree, or remove this"
                )


def _declarations(queues: object) -> Iterator[tuple[object, object]]:
    if isinstance(queues, Mapping):
        yield from queues.items()
    elif isinstance(queues, list | tuple):
        for position, entry in enumerate(queues, 1):
            if not isinstance(entry, Mapping) or "name" not in entry:
                raise ConfigError(f"queue_configs: entry {position} has no `name:`")
            yield entry["name"], {key: entry[key] for key in entry if key != "name"}
    elif queues is not None:
        raise ConfigError("queue_configs: expected queue names, each with its settings")
