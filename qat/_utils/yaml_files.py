"""Reading the YAML and JSON files that people write."""

import json
import os
import re
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import yaml

MAX_BYTES = 4 * 2**20
MAX_VALUES = 10**6


class _Loader(yaml.SafeLoader):
    """Safe YAML that reads `1e-4` as a number and `None` as null, and refuses a repeated key."""

    def construct_document(self, node: yaml.Node) -> Any:
        if _check_nodes(node, {}) > MAX_VALUES:
            raise ValueError(f"its aliases expand to more than {MAX_VALUES:,} values")
        return super().construct_document(node)


_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float",
    re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"),
    list("-+.0123456789"),
)
_Loader.add_implicit_resolver("tag:yaml.org,2002:null", re.compile(r"(None|none)$"), list("Nn"))


def read_values(path: str | os.PathLike[str]) -> Any:
    """Read a file of settings, of at most 4 MiB.

    Args:
        path: A JSON file if it is named so, and otherwise a YAML file.

    Returns:
        Its plain values.

    Raises:
        ValueError: It is malformed, empty or too large, or repeats a key.
        OSError: It cannot be read.
    """
    path = Path(path).expanduser()
    with path.open("rb") as file:
        data = file.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise ValueError(f"{path} is larger than the limit of {MAX_BYTES // 2**20} MiB")
    try:
        values = parse_values(data, as_json=path.suffix.lower() == ".json")
    except ValueError as error:
        raise ValueError(f"{path} cannot be read: {error}") from None
    if not values:
        raise ValueError(f"{path} is empty")
    return values


def parse_values(text: str | bytes, as_json: bool = False) -> Any:
    """The plain values in YAML or JSON text. Errors are one line long."""
    try:
        if as_json:
            return json.loads(text, object_pairs_hook=_unique_mapping)
        return yaml.load(text, _Loader)
    except (yaml.YAMLError, RecursionError) as error:
        problem = re.sub(
            r'in "<\w+ string>", (line \d+, column \d+):\n.*\n.*\^', r"(\1)", str(error)
        )
        raise ValueError(" ".join(problem.split())) from None


def _unique_mapping(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    _refuse_repeats(key for key, _ in pairs)
    return dict(pairs)


def _refuse_repeats(keys: Iterable[str]) -> None:
    for key, count in Counter(keys).items():
        if count > 1:
            raise ValueError(f"the key {key!r} is given {count} times")


def _check_nodes(node: yaml.Node, sizes: dict[int, int]) -> int:
    """Refuse repeated keys, and count the values that `node` holds once aliases are expanded."""
    if id(node) not in sizes:
        children = node.value if isinstance(node, yaml.SequenceNode) else []
        if isinstance(node, yaml.MappingNode):
            _refuse_repeats(key.value for key, _ in node.value if isinstance(key, yaml.ScalarNode))
            children = [child for pair in node.value for child in pair]
        sizes[id(node)] = 1 + sum(_check_nodes(child, sizes) for child in children)
    return sizes[id(node)]
