"""iii's requests are dicts. A key that would have no effect here is refused, by name."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

from iii_pgqueue.errors import InvalidInput

_ADVICE = {
    "namespace": "there are no namespaces; give each application a database",
    "trigger_namespace": "there are no namespaces; give each application a database",
    "timeout_ms": "set the function's `timeout` or the queue's, or wait with iii.wait(receipt, t)",
    "queue_config": 'declare a queue with those settings, and name it as "queue" in the config',
    "timezone": "iii's cron runs in UTC; iii.schedule takes a time zone",
}


def check_keys(given: Mapping[Any, Any], what: str, known: Collection[str]) -> None:
    for key, value in given.items():
        # None is how iii's own types say that a key is not set.
        if key in known or value is None or (key, value) == ("namespace", "default"):
            continue
        advice = _ADVICE.get(key) or f"it takes {', '.join(known)}"
        raise InvalidInput(f"{what} has the key {key!r:.80}, which has no effect here: {advice}")
