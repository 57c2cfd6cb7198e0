"""`iii-config.yaml` and the database URL."""

from iii_pgqueue.config.document import ConfigSource, find_file
from iii_pgqueue.config.layout import Config, load_config
from iii_pgqueue.config.queue import QueueConfig
from iii_pgqueue.config.url import redact, resolve_database_url

__all__ = [
    "Config",
    "ConfigSource",
    "QueueConfig",
    "find_file",
    "load_config",
    "redact",
    "resolve_database_url",
]
