"""Apart from `syntax`, which is imported only when a file is read."""

from typing import Any


class Anchored(dict[Any, Any]):
    """A mapping with a YAML anchor. It may stand anywhere, since it is there to be merged."""
