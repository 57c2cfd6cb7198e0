"""YAML without its guesses: scalars stay text, and a duplicate key is an error."""

from __future__ import annotations

import re
from typing import Any

import yaml

from iii_pgqueue.config.anchored import Anchored
from iii_pgqueue.errors import ConfigError


class _Loader(yaml.SafeLoader):
    """Knows only `null` and `<<`, so a queue named `on` keeps its name and `010` is ten."""

    yaml_implicit_resolvers = {}  # noqa: RUF012

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        if anchor and node.tag == self.DEFAULT_MAPPING_TAG:
            node.tag = "anchored"
        return node


def _construct_anchored(loader: _Loader, node: yaml.MappingNode) -> Anchored:
    return Anchored(loader.construct_mapping(node))


_Loader.add_constructor("anchored", _construct_anchored)
_Loader.add_implicit_resolver("tag:yaml.org,2002:null", re.compile(r"(~|null|Null|NULL|)$"), None)
_Loader.add_implicit_resolver("tag:yaml.org,2002:merge", re.compile(r"<<$"), None)


def parse(data: bytes) -> object:
    try:
        loader = _Loader(data)
        root = loader.get_single_node()
        if root is None:
            return None
        _refuse_duplicates(root, (), set())
        return loader.construct_document(root)
    except yaml.MarkedYAMLError as error:
        # Not str(error): that quotes the line, which may hold a password.
        mark = error.problem_mark
        where = f"line {mark.line + 1}, column {mark.column + 1}: " if mark else ""
        problem = ", ".join(filter(None, (error.context, error.problem)))
        raise ConfigError(f"{where}not valid YAML: {problem}") from None
    except RecursionError:
        raise ConfigError("not valid YAML: it is nested too deeply") from None
    except yaml.reader.ReaderError as error:
        raise ConfigError(
            f"position {error.position}: {error.reason}; save the file as UTF-8"
        ) from None


def _refuse_duplicates(node: yaml.Node, path: tuple[str, ...], visited: set[yaml.Node]) -> None:
    if node in visited:  # an alias
        return
    visited.add(node)
    if isinstance(node, yaml.SequenceNode):
        for item in node.value:
            _refuse_duplicates(item, path, visited)
    elif isinstance(node, yaml.MappingNode):
        lines: dict[str, int] = {}
        for key, value in node.value:
            name, line = str(key.value), key.start_mark.line + 1
            if name in lines and name != "<<":
                problem = f"duplicate key {name!r}, on lines {lines[name]} and {line}"
                raise ConfigError(": ".join((*path, problem)))
            lines[name] = line
            _refuse_duplicates(value, (*path, name), visited)
