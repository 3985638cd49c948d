"""Keeping each stored amax at its maximum over the ranks.

One collective serves the whole model, so a layer that one rank did not run holds nobody up. It
comes after each pass, so that DDP's broadcast of buffers finds them equal already.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch import distributed as dist
from torch.autograd.graph import register_multi_grad_hook
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel
from torch.utils._pytree import tree_leaves

from qat.layers.base import QuantLayer
from qat.ops.amax import in_backward


def sync_amax(model: nn.Module, group: Any = None) -> None:
    """Set each stored amax in `model` to its maximum over the ranks. Every rank must call this.

    Under DDP this happens by itself, as it does under FSDP2 for a model that was prepared.
    """
    records = [record.data for layer in _layers(model) for record in layer.amax_records.values()]
    if not records:
        return
    joined = torch.cat([record.flatten() for record in records])
    dist.all_reduce(joined, dist.ReduceOp.MAX, group)
    for record, values in zip(records, joined.split([r.numel() for r in records]), strict=True):
        record.copy_(values.view_as(record))


def sync_after_forward(model: nn.Module, _: object, output: object) -> None:
    """The forward hook that `prepare` gives a model that stores an amax."""
    if dist.is_available() and dist.is_initialized():
        torch.compiler.disable(_sync_replicas)(model, output)


def _adopt(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    """Every rank runs a DDP wrapper, even if it skips the part that was prepared."""
    wraps = isinstance(parent, DistributedDataParallel) and child is not None
    if wraps and any(layer.amax_records for layer in _layers(child)):  # type: ignore[arg-type]
        parent.register_forward_hook(sync_after_forward)


register_module_module_registration_hook(_adopt)


def _sync_replicas(model: nn.Module, output: object) -> None:
    layers = _layers(model)
    if in_backward() or not (model.training or any(layer.calibrating for layer in layers)):
        return
    groups = _replica_groups(model)
    sync = partial(_sync_over, model, groups)
    sync()
    tracked = [x for x in tree_leaves(output) if isinstance(x, Tensor) and x.requires_grad]
    if (
        groups
        and tracked
        and any("grad" in name for layer in layers for name in layer.amax_records)
    ):
        engine = torch.autograd.Variable._execution_engine
        register_multi_grad_hook(tracked, lambda _: engine.queue_callback(sync), mode="any")


def _sync_over(model: nn.Module, groups: list[Any]) -> None:
    for group in groups:
        sync_amax(model, group)


def _replica_groups(model: nn.Module) -> list[Any]:
    """The groups that run this same pass. A model that no wrapper holds is one rank's own."""
    ddp = (
        model
        if isinstance(model, DistributedDataParallel)
        else DistributedDataParallel._get_active_ddp_module()
    )
    if ddp is not None:
        syncs_itself = ddp is not model and sync_after_forward in ddp._forward_hooks.values()
        return [ddp.process_group] if ddp.require_backward_grad_sync and not syncs_itself else []
    if not any(getattr(module, "_is_fsdp_managed_module", False) for module in model.modules()):
        return []
    meshes = (weight.device_mesh for weight in model.parameters() if hasattr(weight, "device_mesh"))
    return [None] if (mesh := next(meshes, None)) is None else mesh.get_all_groups()


def _layers(model: nn.Module) -> list[QuantLayer]:
    return [module for module in model.modules() if isinstance(module, QuantLayer)]
