"""Reading a checkpoint, a file or a sharded folder, into a model that is sharded in any way or not.

Torch works out which stored chunks a rank needs. Its own loader is not used, as that reads no
single file a part at a time, and cannot cut an 8-bit optimizer's state at any row or column.
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.distributed.checkpoint import ChunkStorageMetadata, TensorStorageMetadata
from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict
from torch.distributed.tensor import DTensor

from qat_recipes.run.integrity import load_data, part_of, read_index

# Keys of a checkpoint: the names of each group's parameters, and what `restore_optimizer` takes.
TRAINED, OPTIMIZER = "trained_parameters", "stored_optimizer"


@dataclass(frozen=True)
class _Chunks:
    """A stored tensor, of which `read` gives the chunk that starts at some offsets."""

    layout: TensorStorageMetadata
    read: Callable[[Any], Tensor]

    @classmethod
    def of(cls, value: "Self | Tensor") -> Self:
        if not isinstance(value, Tensor):
            return value
        layout = TensorStorageMetadata(TensorProperties(value.dtype), value.shape, [_all_of(value)])
        return cls(layout, lambda _: value)

    def whole(self, device: Any = "cpu") -> Tensor:
        return self.fill(self._empty(self.layout.size, device), "")

    @torch.no_grad()
    def fill(self, target: Tensor, name: str) -> Tensor:
        """Copy this rank's part into `target`, a chunk at a time, and return that."""
        if target.shape != self.layout.size:
            raise ValueError(
                f"the checkpoint has {name} as {tuple(self.layout.size)}, and it is now "
                f"{tuple(target.shape)}"
            )
        local, own = target, [_all_of(target)]
        if isinstance(target, DTensor):
            local, own = target.to_local(), target.__create_chunk_list__()
        items = create_read_items_for_chunk_list(name, self.layout, own)
        if own[0] in self.layout.chunks and len(items) == 1:  # a quantized one keeps its codes
            local.copy_(self.read(own[0].offsets).to(local.device))
            return target
        plain = local if _is_plain(local) else self._empty(local.shape, local.device)
        for item in items:
            if not _is_plain(chunk := self.read(item.storage_index.offset)):
                chunk = self._empty(chunk.shape, "cpu").copy_(chunk)
            source = chunk[_box(item.storage_offsets, item.lengths)]
            plain[_box(item.dest_offsets, item.lengths)].copy_(source)
        if plain is not local:
            local.copy_(plain)
        return target

    def _empty(self, shape: torch.Size, device: Any) -> Tensor:
        return torch.empty(shape, dtype=self.layout.properties.dtype, device=device)


def read_checkpoint(path: Path) -> dict[str, Any]:
    """Lightning's checkpoint with no tensor yet in memory, and its optimizer under `OPTIMIZER`."""
    if not path.is_dir():
        checkpoint = load_data(path)
        (optimizer,) = checkpoint["optimizer_states"]
    else:
        stored = _read_shards(path)
        checkpoint = load_data(path / "meta.pt") | {"state_dict": stored["state_dict"]}
        optimizer = stored["optimizer_0"]
        groups = optimizer["param_groups"]
        optimizer["param_groups"] = [groups[number] for number in range(len(groups))]
        checkpoint[TRAINED] = [group["params"] for group in optimizer["param_groups"]]
    optimizer = {"state": {}, "names": checkpoint.get(TRAINED)} | optimizer
    return checkpoint | {"optimizer_states": [], OPTIMIZER: optimizer}


def read_weights(path: Path) -> dict[str, Any]:
    """The `state_dict` alone, which is all that a model that took no steps has."""
    return (_read_shards(path) if path.is_dir() else load_data(path))["state_dict"]


def whole(value: Any) -> Any:
    """A value of `read_checkpoint`, with a tensor for what lies in shards."""
    if isinstance(value, defaultdict):  # a module's extra state, which torch had flattened
        parts = {key: whole(part) for key, part in value.items()}
        return [parts[i] for i in sorted(parts)] if all(type(i) is int for i in parts) else parts
    return value.whole() if isinstance(value, _Chunks) else value


def on_meta(value: Tensor | _Chunks) -> Tensor:
    """The shape and dtype of a tensor of `read_checkpoint`, of which nothing is read."""
    layout = _Chunks.of(value).layout
    return torch.empty(layout.size, dtype=layout.properties.dtype, device="meta")


def restore_weights(module: nn.Module, stored: dict[str, Any], strict: bool) -> None:
    """Load each rank's part of the `state_dict` that `read_checkpoint` gave."""
    own = module.state_dict()
    module.load_state_dict({n: _restored(x, own.get(n), n) for n, x in stored.items()}, strict)


def trained_names(module: nn.Module, optimizer: torch.optim.Optimizer) -> list[list[str]]:
    """The key in the module's state dict of each group's parameters; of tied ones, the first."""
    names = {id(x): name for name, x in reversed(module.state_dict(keep_vars=True).items())}
    return [[names.get(id(p), "") for p in group["params"]] for group in optimizer.param_groups]


def restore_optimizer(
    module: nn.Module, optimizer: torch.optim.Optimizer, stored: dict[str, Any]
) -> None:
    """Load what `read_checkpoint` gave under `OPTIMIZER`. Parameters are matched by name."""
    names, groups = trained_names(module, optimizer), stored["param_groups"]
    keys = [group["params"] for group in groups]
    if (then := stored["names"] or names) != names:  # several ranks leave idle parts out
        key_of = {n: k for x in zip(then, keys, strict=True) for n, k in zip(*x, strict=True)}
        keys = [[key_of.get(name, name) for name in group] for group in names]
    if list(map(len, keys)) != list(map(len, names)):
        raise ValueError(
            "the checkpoint trained other parameters, and an earlier release did not store their "
            "names; resume on the devices that it had, until it has saved again"
        )
    parameters = [p for group in optimizer.param_groups for p in group["params"]]
    values = [x for state in stored["state"].values() for x in state.values()]
    if not all(_is_plain(x) for x in (*parameters, *values) if isinstance(x, Tensor | _Chunks)):
        # Only the optimizer knows how it shards and quantizes its state. This has it make some.
        get_optimizer_state_dict(module, optimizer)
    state: dict[Any, dict[str, Any]] = {}
    for key, parameter in zip((k for group in keys for k in group), parameters, strict=True):
        own = optimizer.state.get(parameter, {})
        for name, value in stored["state"].get(key, {}).items():
            device = "cpu" if name == "step" else parameter.device
            state.setdefault(key, {})[name] = _restored(value, own.get(name), name, device)
    groups = [
        {name: _restored(value, None, name) for name, value in group.items()} | {"params": own_keys}
        for group, own_keys in zip(groups, keys, strict=True)
    ]
    optimizer.load_state_dict({"state": state, "param_groups": groups})


def _restored(value: Any, target: Any, name: str, device: Any = "cpu") -> Any:
    """A copy, as a tensor that stayed mapped would keep its file on the disk."""
    if not isinstance(value, Tensor | _Chunks):
        return value
    chunks = _Chunks.of(value)
    return chunks.fill(target, name) if isinstance(target, Tensor) else chunks.whole(device)


def _read_shards(folder: Path) -> dict[str, Any]:
    """The nested values that torch had flattened. A list is a mapping from its positions."""
    index = read_index(folder)

    def read(name: str, offsets: Any) -> Any:
        return load_data(part_of(folder, index.storage_data[MetadataIndex(name, offsets)]))

    def tree() -> Any:
        return defaultdict(tree)

    root = tree()
    for name, layout in index.state_dict_metadata.items():
        node, (*parents, last) = root, index.planner_data[name]
        for parent in parents:
            node = node[parent]
        is_tensor = isinstance(layout, TensorStorageMetadata)
        node[last] = _Chunks(layout, partial(read, name)) if is_tensor else read(name, None)
    return root


def _is_plain(value: Any) -> bool:
    return type(value) in (Tensor, nn.Parameter)


def _all_of(x: Tensor) -> ChunkStorageMetadata:
    return ChunkStorageMetadata(torch.Size([0] * x.dim()), x.shape)


def _box(offsets: torch.Size, lengths: torch.Size) -> tuple[slice, ...]:
    return tuple(slice(start, start + n) for start, n in zip(offsets, lengths, strict=True))
