"""Refuses queues and settings that stand where they would be ignored.

An unknown key can't simply be an error, since the file may hold the iii engine's other sections.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import fields
from difflib import get_close_matches
from typing import Any

from iii_pgqueue.config.anchored import Anchored
from iii_pgqueue.config.queue import QueueConfig
from iii_pgqueue.errors import ConfigError

_OUR_KEYS = ("queue_configs", "database_url", "workers", "modules")
_SETTINGS = {"fifo", *(field.name for field in fields(QueueConfig))} - {"name", "type"}


def refuse_strays(section: Mapping[str, Any]) -> None:
    """Check the keys that stand beside `queue_configs`."""
    anchors: set[int] = set()
    previous = None
    for key, value in section.items():
        follows_queues, previous = previous == "queue_configs", key
        if key in (*_OUR_KEYS, "adapter"):
            continue
        spelling = "queue_configs" if key == "queues" else str(key).lower()
        if near := get_close_matches(spelling, _OUR_KEYS, n=1, cutoff=0.82):
            raise ConfigError(f"unknown key {key!r}; did you mean {near[0]!r}?")
        if _is_setting(key, value):
            raise ConfigError(f"{key!r} is a queue's setting; indent it under that queue")
        if follows_queues and section["queue_configs"] is None and isinstance(value, Mapping):
            raise ConfigError(f"queue_configs is empty; indent {key!r} if it is a queue")
        if isinstance(value, Anchored) and id(value) not in anchors:  # later ones are aliases
            anchors.add(id(value))
        elif _is_queue(value) or (follows_queues and value in (None, {})):
            raise ConfigError(f"{key!r} looks like a queue; indent it under `queue_configs:`")


def refuse_unread(document: Mapping[str, Any], sections: Sequence[Mapping[str, Any]]) -> None:
    """Check that queues are declared nowhere but in `sections`."""
    # If no queue is read at all, then nothing has merged an anchored mapping's.
    merged = any(section.get("queue_configs") for section in sections)
    read = {id(section.get("queue_configs")) for section in sections}
    for path, mapping in _mappings(document, (), set(read)):
        if merged and isinstance(mapping, Anchored):
            continue
        for key, value in mapping.items():
            listed = value.values() if isinstance(value, Mapping) else ()
            declares = key == "queue_configs" or (key == "queues" and any(map(_is_queue, listed)))
            if declares and value and id(value) not in read:
                raise ConfigError(
                    f"{': '.join((*path, key))} would be ignored: put `queue_configs` at the top "
                    "level, and use ${VARIABLES} or --config for what differs between environments"
                )


def _mappings(
    value: object, path: tuple[str, ...], seen: set[int]
) -> Iterator[tuple[tuple[str, ...], Mapping[str, Any]]]:
    if id(value) in seen:  # an alias, which may be circular
        return
    if isinstance(value, Mapping):
        seen.add(id(value))
        yield path, value
        for key, inner in value.items():
            yield from _mappings(inner, (*path, str(key)), seen)
    elif isinstance(value, list | tuple):
        seen.add(id(value))
        for position, inner in enumerate(value, 1):
            yield from _mappings(inner, (*path, f"entry {position}"), seen)


def _is_setting(key: object, value: object) -> bool:
    if key == "type":  # too common a word to go by alone
        return isinstance(value, str) and value.lower() in ("fifo", "standard")
    return key in _SETTINGS and not isinstance(value, Mapping | list)


def _is_queue(value: object) -> bool:
    """Whether at least half of its keys are a queue's."""
    if not isinstance(value, Mapping):
        return False
    return 2 * sum(_is_setting(*item) for item in value.items()) >= max(len(value), 1)
