"""Sharding a model that has no weights yet, and giving each rank its part of them."""

import os
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from qat._utils import compat
from qat.layers.base import check_model, quantized_layers
from qat.model import families, saved
from qat.model.batches import mesh_device
from qat.model.blocks import repeated_blocks
from qat.model.checkpoints import open_weights
from qat.model.modes import Model
from qat_kernels.functional import is_dtensor


def shard(model: Model, mesh: Any = None, **options: Any) -> Model:
    """Apply FSDP2's `fully_shard` to each repeated block of a model, and then to the rest.

    A pass then gathers one block at a time, beside what lies outside the blocks, such as the head.

    Args:
        model: Any module. On the meta device, `load_weights` gives it its values afterwards.
        mesh: The `DeviceMesh` to shard over. By default, all ranks.
        **options: The other arguments of `fully_shard`, such as `offload_policy`.

    Returns:
        The model.
    """
    from torch.distributed.fsdp import fully_shard

    check_model(model)
    units: list[nn.Module] = [*sharded_units(model), model]
    for unit in units:
        fully_shard(unit, mesh=mesh, **options)
    return model


def sharded_units(model: nn.Module) -> list[nn.Module]:
    """Find the parts of a model that `shard` gathers one at a time.

    Args:
        model: Any module.

    Returns:
        Its repeated blocks and any table of token embeddings, but for those with a tied weight.
    """
    tables = [
        x.get_input_embeddings() for x in families.outermost_pretrained(model) if x.can_generate()
    ]
    units = dict.fromkeys(
        (*(x for x in tables if isinstance(x, nn.Embedding)), *repeated_blocks(model))
    )
    return _without_outside_ties(model, units)


def load_weights(
    model: Model,
    source: str | os.PathLike[str] | Iterable[tuple[str, Tensor]] | None = None,
    *,
    narrow_frozen: bool = False,
) -> Model:
    """Give a model on the meta device its weights. Each rank reads only its own part of them.

    No rank waits for another. Tensors that have values already keep them. PEFT leaves new adapters
    on the meta device, so give them theirs first.

    Args:
        model: A Hugging Face model, or a `PeftModel` around one. It may be sharded and prepared.
            Each tensor keeps its dtype, and lands where FSDP2 wants it, or else on the CPU.
        source: A folder or a Hub repository, whose weights are safetensors. By default, the one
            that the model names. Or else, for any model, each key with its whole tensor. If
            it holds one of transformers' models, the keys are those within that one.
        narrow_frozen: A frozen weight takes the source's dtype if that is narrower. FSDP2's
            `param_dtype` can then widen each block as it is gathered.

    Returns:
        The model.

    Raises:
        TypeError: The source is a checkpoint, and the model is not transformers'.
        ValueError: The source lacks one of the model's tensors, or has it in another shape; or the
            model has nothing on the meta device.
    """
    check_model(model)
    inner = next(iter(families.outermost_pretrained(model)), model)
    if source is None or isinstance(source, str | os.PathLike):
        if not families.pretrained_models(model):
            raise TypeError(f"{type(model).__name__} is not transformers'; pass its tensors")
        source = open_weights(inner, source).items()
    named = (*inner.named_parameters("", True, False), *inner.named_buffers("", True, False))
    empty = defaultdict(list)  # PEFT's `modules_to_save` keeps two tensors for one key
    for key, x in named:
        if x.is_meta:
            empty[saved.plain_name(key)].append(x)
    device = mesh_device(model) or torch.device("cpu")
    devices = _devices(model, device)
    for key, values in source:
        if not empty:
            raise ValueError(
                "the model has no tensor on the meta device, so nothing would be loaded; build it "
                "there, and do not call to_empty"
            )
        for x in (x for x in empty.get(key, ()) if x.is_meta):
            if values.shape != x.shape:
                given, wanted = tuple(values.shape), tuple(x.shape)
                raise ValueError(f"{key} is {given} in the source and {wanted} in the model")
            is_frozen = isinstance(x, nn.Parameter) and not x.requires_grad
            narrows = narrow_frozen and is_frozen and values.itemsize == 2 < x.itemsize
            _fill(x, values, devices[id(x)], values.dtype if narrows else x.dtype)
    for layer in quantized_layers(model).values():
        layer.quantizers.leave_meta(layer, device)
    for key, x in (*model.named_parameters(), *model.named_buffers()):
        if x.is_meta:
            advice = "; give new adapters theirs before sharding" if "lora_" in key else ""
            raise ValueError(f"the source lacks {key}, which has no values{advice}")
    return model


def _without_outside_ties(model: nn.Module, units: Iterable[nn.Module]) -> list[nn.Module]:
    """A tied weight must be gathered for all who use it, so it stays with the rest of the model."""
    holders = defaultdict(set)
    for module in model.modules():
        for x in module.parameters(recurse=False):
            holders[id(x)].add(module)

    def is_apart(unit: nn.Module) -> bool:
        within = set(unit.modules())
        return all(holders[id(x)] <= within for x in unit.parameters())

    return list(filter(is_apart, units))


def _devices(model: nn.Module, device: torch.device) -> dict[int, torch.device]:
    """Where each tensor belongs, by its id. Offloading moves parameters, and not buffers."""
    offloads = any(map(compat.offloads_to_cpu, model.modules()))
    found = {id(x): torch.device("cpu") if offloads else device for x in model.parameters()}
    return found | {id(x): device for x in model.buffers()}


@torch.no_grad()
def _fill(x: Any, whole: Tensor, device: torch.device, dtype: torch.dtype) -> None:
    """In place, so that ties hold, and FSDP2 still knows the parameter."""
    values: Any = torch.empty_like(x, device=device, dtype=dtype, requires_grad=False)
    if is_dtensor(x):
        values.to_local().copy_(whole[compat.own_slices(x)])
    else:
        values.copy_(whole)
    if isinstance(x, nn.Parameter):
        values = nn.Parameter(values, x.requires_grad)
    vars(values).update(vars(x))
    torch.utils.swap_tensors(x, values)
