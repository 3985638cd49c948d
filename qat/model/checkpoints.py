"""Reading a Hugging Face checkpoint a few blocks at a time, under the names that its model uses."""

import copy
import json
import os
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from qat._utils import compat
from qat._utils.imports import require
from qat.model.swap import float_class

_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
# Transformers walks the whole model for each group, so small blocks are read together.
_GROUP_BYTES = 2**24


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
    _tie_equal_weights(model)
    return model


def checkpoint_tensors(
    model: Any, name: str | os.PathLike[str] | None = None
) -> Iterator[tuple[str, Tensor]]:
    """Go through the tensors that `from_pretrained` would give a model, without holding them all.

    Each has the dtype that it is stored in, and is mapped from its file, so that a slice reads
    only its own bytes. Those that transformers puts together, such as stacked experts, are made
    one block at a time. Buffers that no checkpoint holds, such as rotary frequencies, come first.

    Args:
        model: One of transformers' models. It is not changed, and may be on the meta device.
        name: A folder or a Hub repository. By default, the one that the model names.

    Yields:
        Each tensor, on the CPU, with its key in the float model. Tied ones may come under one key.

    Raises:
        ValueError: The checkpoint has no safetensors, or a tensor does not fit the model.
    """
    stand_in, name = _stand_in(model), name or model.name_or_path
    yield from _computed_buffers(stand_in).items()
    for dtype, groups in _groups(_stored_tensors(name)).items():
        if dtype.is_floating_point:
            stand_in.to(dtype)  # or each tensor would be copied to fp32
        for group in groups:
            try:
                keys = compat.load_converted(stand_in, group)
            except ValueError as error:
                raise ValueError(f"{name} does not fit a {type(model).__name__}: {error}") from None
            for key in keys:
                yield key, _take(stand_in, key)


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


def _stand_in(model: Any) -> Any:
    """A float model like this one, whose buffers have values and whose parameters have none."""
    without_parameters = require("accelerate", "recipes").init_empty_weights(include_buffers=False)
    with torch.device("cpu"), without_parameters, torch.random.fork_rng(devices=[]):
        return float_class(model)(copy.deepcopy(model.config))


def _computed_buffers(model: nn.Module) -> dict[str, Tensor]:
    stored = model.state_dict().keys()
    return {key: x for key, x in model.named_buffers(remove_duplicate=False) if key not in stored}


def _groups(tensors: dict[str, Tensor]) -> dict[torch.dtype, list[dict[str, Tensor]]]:
    """Whole blocks, since the parts of one weight lie in one block and have one dtype."""
    blocks: dict[Any, dict[str, Tensor]] = defaultdict(dict)
    for key, x in tensors.items():
        block = re.match(r".*?(^|\.)\d+\.", key)
        blocks[x.dtype, block and block[0]][key] = x
    groups: dict[torch.dtype, list[dict[str, Tensor]]] = defaultdict(list)
    for (dtype, _), parts in blocks.items():
        if not groups[dtype] or sum(x.nbytes for x in groups[dtype][-1].values()) > _GROUP_BYTES:
            groups[dtype].append({})
        groups[dtype][-1] |= parts
    return groups


def _take(model: nn.Module, key: str) -> Tensor:
    """A tensor of the model, which is left with a meta one in its place."""
    owner, _, leaf = key.rpartition(".")
    x = getattr(module := model.get_submodule(owner), leaf)
    empty = torch.empty_like(x, device="meta")
    setattr(module, leaf, nn.Parameter(empty, False) if isinstance(x, nn.Parameter) else empty)
    return x.detach()


def _tie_equal_weights(model: Any) -> None:
    """If a file has both of two tied weights, transformers compares them, but not on meta."""
    ties, state = compat.tied_weight_keys(model), model.state_dict(keep_vars=True)
    apart = {key: source for key, source in ties.items() if state[key] is not state[source]}
    if not apart:
        return
    wanted = {*apart, *apart.values()}
    values = {key: x for key, x in checkpoint_tensors(model) if key in wanted}
    for key, source in apart.items():
        if torch.equal(values[key], values[source]):
            owner, _, leaf = key.rpartition(".")
            setattr(model.get_submodule(owner), leaf, state[source])
        else:
            del ties[key]
