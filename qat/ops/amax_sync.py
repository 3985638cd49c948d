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

from qat._utils import compat
from qat_kernels.functional import is_dtensor


def sync_amax(model: nn.Module, group: Any = None) -> None:
    """Set each stored amax in a model to its maximum over the ranks. Every rank must call this.

    Under DDP this happens by itself, as it does under FSDP2 for a model that was prepared.

    Args:
        model: Any module.
        group: The process group. By default, all ranks.
    """
    buffers = [buffer.data for layer in _layers(model) for buffer in layer.amax_buffers.values()]
    if not buffers:
        return
    joined = torch.cat([buffer.flatten() for buffer in buffers])
    dist.all_reduce(joined, dist.ReduceOp.MAX, group)
    sizes = [buffer.numel() for buffer in buffers]
    if all(buffer.dtype == joined.dtype and buffer.is_contiguous() for buffer in buffers):
        torch.split_with_sizes_copy(joined, sizes, out=[buffer.view(-1) for buffer in buffers])
    else:  # some trainers put their own buffers in the place of ours
        for buffer, values in zip(buffers, joined.split(sizes), strict=True):
            buffer.copy_(values.view_as(buffer))


def sync_after_running_ddp() -> bool:
    """Have the DDP wrapper that is running sync after each pass. False if none is running."""
    if (ddp := compat.running_ddp()) is not None:
        compat.after_ddp_forward(ddp, _sync_ddp)
    return ddp is not None


def sync_after_forward(model: nn.Module, _: object, output: object) -> None:
    """The forward hook that `prepare` gives a model that stores an amax."""
    if dist.is_available() and dist.is_initialized():
        torch.compiler.disable(_sync_prepared)(model, output)


def _sync_prepared(model: nn.Module, output: object) -> None:
    # A model that neither DDP nor FSDP2 holds is one rank's own.
    if not sync_after_running_ddp() and any(map(compat.is_fsdp_managed, model.modules())):
        # What FSDP2 has gathered is a DTensor still under tensor parallelism, on that mesh alone.
        least = 1 + any(map(compat.is_tensor_parallel, model.modules()))
        distributed: Any = filter(is_dtensor, model.parameters())
        sharded = next((x for x in distributed if x.device_mesh.ndim >= least), None)
        groups = [None] if sharded is None else sharded.device_mesh.get_all_groups()
        _sync_pass(model, output, groups)


def _sync_ddp(ddp: Any, output: object) -> None:
    if compat.ddp_is_syncing(ddp):
        torch.compiler.disable(_sync_pass)(ddp.module, output, [ddp.process_group])


def _sync_pass(model: nn.Module, output: object, groups: list[Any]) -> None:
    """Sync now, and again after the backward pass if gradients store an amax too."""
    layers = _layers(model)
    if compat.in_backward() or not (model.training or any(layer.calibrating for layer in layers)):
        return
    sync = partial(_sync_over, model, groups)
    sync()
    outputs = [x for x in compat.tree_leaves(output) if isinstance(x, Tensor) and x.requires_grad]
    if outputs and any("grad" in name for layer in layers for name in layer.amax_buffers):
        register_multi_grad_hook(outputs, lambda _: compat.after_backward(sync), mode="any")


def _sync_over(model: nn.Module, groups: list[Any]) -> None:
    for group in groups:
        sync_amax(model, group)


def _layers(model: nn.Module) -> list[Any]:
    # Not by class: the layers import this module.
    return [module for module in model.modules() if hasattr(type(module), "amax_buffers")]
