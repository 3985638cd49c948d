"""Reading a Hugging Face checkpoint a few blocks at a time, under the names that its model uses."""

import json
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from qat._utils import compat
from qat._utils.imports import require
from qat.model.converting import LazyTensors, readers_for

_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"


def empty_model(name: str | os.PathLike[str], model_class: Any) -> Any:
    """Build a checkpoint's model on the meta device, as `from_pretrained` would have it.

    Args:
        name: A folder or a Hub repository, whose weights are safetensors.
        model_class: One of transformers' model classes, or an `AutoModel` class.

    Returns:
        The model, in fp32 and in eval mode, with the checkpoint's ties and generation config.

    Raises:
        ValueError: The checkpoint lacks some of the model's weights.
        OSError: It cannot be read.
    """
    require("accelerate", "recipes")
    model, report = model_class.from_pretrained(
        os.path.expanduser(name),
        dtype=torch.float32,
        device_map="meta",
        use_safetensors=True,
        use_kernels=False,
        trust_remote_code=False,
        output_loading_info=True,
    )
    if missing := sorted(report["missing_keys"]):
        raise ValueError(
            f"{name} lacks {len(missing)} weights of a {type(model).__name__}, such as {missing[0]}"
        )
    tie_equal_weights(model, lambda: open_weights(model))
    return model


def open_weights(model: Any, name: str | os.PathLike[str] | None = None) -> Mapping[str, Tensor]:
    """Open the tensors that `from_pretrained` would give a model, without holding them all.

    Each has the dtype that it is stored in, and is mapped from its file, so that a slice reads
    only its own bytes. Those that transformers puts together, such as stacked experts, are made
    one block at a time. Buffers that no checkpoint holds, such as rotary frequencies, come first.

    Args:
        model: One of transformers' models. It is not changed, and may be on the meta device.
        name: A folder or a Hub repository. By default, the one that the model names.

    Returns:
        Each tensor, on the CPU, by its key in the float model. It is read when it is looked up,
        and at most one block is kept. Tied ones may come under one key.

    Raises:
        ValueError: The checkpoint has no safetensors, or a tensor does not fit the model.
    """
    stored = _stored_tensors(name := name or model.name_or_path)
    try:
        return LazyTensors(readers_for(model, stored, stored.__getitem__))
    except ValueError as error:
        raise ValueError(f"{name} does not fit a {type(model).__name__}: {error}") from None


def _stored_tensors(name: str | os.PathLike[str]) -> dict[str, Tensor]:
    """Each one under its name in the files, which are read only as it is used."""
    from safetensors.torch import load_file

    if not (paths := safetensors_files(name)):
        raise ValueError(f"{name} has no {_SINGLE}, whole or in shards")
    return {key: x for path in paths for key, x in load_file(path).items()}


def safetensors_files(name: str | os.PathLike[str]) -> list[Path]:
    """Find a checkpoint's weights, and download them if it is on the Hub.

    Args:
        name: A folder or a Hub repository.

    Returns:
        The files; none if its weights are in another format.
    """
    from transformers.utils import cached_file

    name = os.path.expanduser(name)

    def found(file: str) -> list[Path]:
        try:
            return [Path(cached_file(name, file) or "")]
        except OSError:
            return []

    for index in () if (single := found(_SINGLE)) else found(_INDEX):
        shards = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
        return [Path(cached_file(name, Path(shard).name) or "") for shard in shards]
    return single


def tie_equal_weights(model: Any, opened: Callable[[], Mapping[str, Tensor]]) -> None:
    """If a file has both of two tied weights, transformers compares them, but not on meta."""
    ties, state = compat.tied_weight_keys(model), model.state_dict(keep_vars=True)
    apart = {key: source for key, source in ties.items() if state[key] is not state[source]}
    if not apart:
        return
    values = opened()
    for key, source in apart.items():
        if torch.equal(values[key], values[source]):
            owner, _, leaf = key.rpartition(".")
            setattr(model.get_submodule(owner), leaf, state[source])
        else:
            del ties[key]
