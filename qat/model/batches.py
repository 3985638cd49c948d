"""Giving a model one of the user's batches."""

import copy
import inspect
from collections import UserDict
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from qat._utils import compat
from qat.layers.base import quantized_layers
from qat_kernels.functional import is_dtensor


def mesh_device(model: nn.Module) -> torch.device | None:
    """Where a sharded model computes, though its shards may be offloaded; or None."""
    sharded: Any = next(filter(is_dtensor, model.parameters()), None)
    if sharded is None:
        return None
    kind = sharded.device_mesh.device_type
    return torch.empty(0, device=kind).device  # "cuda" gets its index


def on_device(batch: Any, device: torch.device) -> Any:
    """The batch with its tensors on `device`."""
    move = partial(compat.tree_map_only, Tensor, lambda x: x.to(device))
    if isinstance(batch, UserDict):  # such as a tokenizer's result, which keeps its type
        batch = copy.copy(batch)
        batch.data = move(batch.data)
        return batch
    return move(dict(batch) if isinstance(batch, Mapping) else batch)


def call(model: nn.Module, batch: Any, **options: Any) -> Any:
    """Pass a mapping as keywords, a tuple or list as positional arguments, and else as the one."""
    if isinstance(batch, Mapping):
        return model(**{**batch, **options})
    return model(*batch, **options) if isinstance(batch, tuple | list) else model(batch, **options)


def without_logits(model: Any) -> Callable[[Any], object]:
    """`call` for one batch, but a language model's float head gets only the last position."""
    head = (
        model.get_output_embeddings()
        if hasattr(type(model), "base_model") and hasattr(model, "get_output_embeddings")
        else None
    )
    # Any other child might run between the choice of positions and the head.
    can_skip = (
        head is not None
        and set(model.children()) == {model.base_model, head}
        and not quantized_layers(head)
        and "logits_to_keep" in inspect.signature(model.forward).parameters
    )

    def forward(batch: Any) -> object:
        has_loss = not isinstance(batch, Tensor) and (
            not isinstance(batch, Mapping) or "labels" in batch
        )
        return call(model, batch, **({"logits_to_keep": 1} if can_skip and not has_loss else {}))

    return forward


def check_batches(batches: object) -> None:
    """Raise TypeError for one batch, where an iterable of them is wanted."""
    if isinstance(batches, Tensor | Mapping):
        raise TypeError(
            f"batches must be an iterable of batches, as in [batch]; got a {type(batches).__name__}"
        )


def run_batch(
    model: nn.Module, batch: Any, forward: Callable[[Any], object] | None, device: torch.device
) -> object:
    """The output for one batch, which is passed as `qat.calibrate` says."""
    return (forward or partial(call, model))(on_device(batch, device))
