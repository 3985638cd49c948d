"""The state dict in a sharded checkpoint, read by one process an entry at a time."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch.distributed.checkpoint import (
    DefaultLoadPlanner,
    FileSystemReader,
    Metadata,
    TensorStorageMetadata,
)


class ShardedState(Mapping[str, Any]):
    """Each look-up puts one entry together, whatever ranks wrote it, and keeps nothing.

    Torch unpickles the index, so the folder must have passed `check_checkpoint`.
    """

    def __init__(self, folder: Path) -> None:
        self._reader = FileSystemReader(folder)
        index = self._reader.read_metadata()
        self._reader.set_up_storage_reader(index, is_coordinator=True)
        self._stored = index.state_dict_metadata
        # Torch flattens all that is nested, which a module's extra state may be.
        self._leaves: dict[str, dict[tuple[Any, ...], str]] = defaultdict(dict)
        for name, (root, *path) in index.planner_data.items():
            if root == "state_dict":
                self._leaves[path[0]][tuple(path[1:])] = name
        self._leaves = dict(self._leaves)

    def __len__(self) -> int:
        return len(self._leaves)

    def __iter__(self) -> Iterator[str]:
        return iter(self._leaves)

    def __contains__(self, key: object) -> bool:
        return key in self._leaves

    def __getitem__(self, key: str) -> Any:
        return _nested({path: self._read(name) for path, name in self._leaves[key].items()})

    def on_meta(self, key: str) -> Any:
        """A tensor's shape and dtype, with nothing read."""
        return self._empty(self._leaves[key][()], "meta")

    def _empty(self, name: str, device: str) -> Any:
        if not isinstance(stored := self._stored[name], TensorStorageMetadata):
            return None
        return torch.empty(stored.size, dtype=stored.properties.dtype, device=device)

    def _read(self, name: str) -> Any:
        # `dcp.load` would read the whole index again for each entry.
        found = {name: self._empty(name, "cpu")}
        planner = DefaultLoadPlanner(flatten_state_dict=False, flatten_sharded_tensors=False)
        planner.set_up_planner(found, Metadata({name: self._stored[name]}), is_coordinator=True)
        self._reader.read_data(planner.create_local_plan(), planner).wait()
        return found[name]


def _nested(leaves: dict[tuple[Any, ...], Any]) -> Any:
    """The dicts and lists in which each value has its path."""
    if () in leaves:
        return leaves[()]
    parts = {
        head: _nested({path[1:]: x for path, x in leaves.items() if path[0] == head})
        for head in dict.fromkeys(path[0] for path in leaves)
    }
    return [parts[i] for i in sorted(parts)] if all(type(i) is int for i in parts) else parts
