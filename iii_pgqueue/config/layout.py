"""Finds the queues in a configuration, whether it has our layout or the iii engine's."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from difflib import get_close_matches
from typing import Any

from iii_pgqueue.config.document import ConfigSource, expand, read_document, within
from iii_pgqueue.config.queue import QueueConfig, parse_name, parse_queue
from iii_pgqueue.errors import ConfigError

_OUR_KEYS = ("queue_configs", "database_url", "workers", "modules")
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
        for section in _sections(document):
            _refuse_strays(section)
            for key, settings in _declarations(section.get("queue_configs")):
                with within(f"queue {key!r:.60}"):
                    name = parse_name(expand(key))
                    if name in queues:
                        raise ConfigError("declared twice")
                    queues[name] = parse_queue(name, settings)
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
                yield config


def _refuse_strays(section: Mapping[str, Any]) -> None:
    """Other keys are the engine's, and ignored, unless they look like a slip in one of ours."""
    for key in section:
        if key in _OUR_KEYS:
            continue
        spelling = "queue_configs" if key == "queues" else str(key).lower()
        if near := get_close_matches(spelling, _OUR_KEYS, n=1, cutoff=0.82):
            raise ConfigError(f"unknown key {key!r}; did you mean {near[0]!r}?")
    keys = list(section)
    if section.get("queue_configs", {}) is None and keys[-1] != "queue_configs":
        following = keys[keys.index("queue_configs") + 1]
        if following not in (*_OUR_KEYS, "adapter") and isinstance(section[following], Mapping):
            raise ConfigError(f"queue_configs is empty; indent {following!r} if it is a queue")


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
