"""Activation checkpointing, for any model that is made of repeated blocks."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from qat.model import pretrained_models, repeated_blocks


def checkpointed_blocks(model: nn.Module) -> list[nn.Module]:
    """The blocks that `checkpointing` runs twice. ValueError if the model has none."""
    if blocks := repeated_blocks(model) or _in_sequences(model):
        return blocks
    raise ValueError(
        "activation_checkpointing needs blocks of several layers in a ModuleList or a Sequential, "
        f"and this {type(model).__name__} has none"
    )


@contextmanager
def checkpointing(model: nn.Module) -> Iterator[None]:
    """Within it, each block keeps only its inputs, and runs again in the backward pass."""
    with ExitStack() as stack:
        for config in (x.config for x in pretrained_models(model)):
            if getattr(config, "use_cache", False):  # the second run would add to the cache again
                stack.callback(setattr, config, "use_cache", True)
                config.use_cache = False
        for block in checkpointed_blocks(model):
            if "forward" in vars(block):
                stack.callback(setattr, block, "forward", block.forward)
            else:
                stack.callback(delattr, block, "forward")
            # On the instance, so that names stay, and FSDP2 gathers once for the second run.
            block.forward = partial(_checkpointed, block, block.forward)
        yield


def _in_sequences(model: nn.Module) -> list[nn.Module]:
    """The children of the outermost `Sequential`s that have layers of their own."""
    found = []
    for child in model.children():
        is_block = isinstance(model, nn.Sequential) and not isinstance(child, nn.Sequential)
        found += (
            [child] if is_block and any(True for _ in child.children()) else _in_sequences(child)
        )
    return list(dict.fromkeys(found))


def _checkpointed(block: nn.Module, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    return checkpoint(
        partial(forward, **kwargs),
        *args,
        use_reentrant=False,
        context_fn=lambda: (nullcontext(), _statistics_kept(block)),
    )


@contextmanager
def _statistics_kept(block: nn.Module) -> Iterator[None]:
    """A batch norm would otherwise count each batch twice."""
    with ExitStack() as stack:
        for norm in (x for x in block.modules() if getattr(x, "track_running_stats", False)):
            for name, buffer in list(norm.named_buffers(recurse=False)):
                stack.callback(setattr, norm, name, buffer)
                setattr(norm, name, buffer.clone())
        yield
