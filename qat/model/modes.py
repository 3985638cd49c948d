"""Blocks within which a model runs in another mode, and after which it is as it was."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeVar

import torch
from torch import nn

from qat.layers.base import Block, is_switched_off, open_blocks, quantized_layers
from qat.model.recompute_guard import guarding

Model = TypeVar("Model", bound=nn.Module)


@contextmanager
def disabled(model: Model) -> Iterator[Model]:
    """Run a prepared model in float within the block.

    Activation checkpointing runs a pass again during its backward pass, so that must be in the
    block too. Otherwise the backward pass raises RuntimeError.

    The model is in float for every thread until the last open block closes. A copy that is made
    within the block is not in it.

    Args:
        model: Any module.

    Yields:
        The model.

    Raises:
        TypeError: `model` is not a module.

    Example:
        >>> layer, x = qat.prepare(torch.nn.Linear(32, 8), "mxfp4"), torch.randn(4, 32)
        >>> with qat.disabled(layer):
        ...     torch.equal(layer(x), torch.nn.functional.linear(x, layer.weight, layer.bias))
        True
    """
    turning_off = [m for m in quantized_layers(model).values() if not is_switched_off(m)]
    with switched(model, enabled=False), guarding(turning_off):
        yield model


@contextmanager
def switched(model: nn.Module, enabled: bool, calibrating: bool = False) -> Iterator[Block]:
    """Turn the casts on or off within the block, for passes that are not checkpointed.

    Args:
        model: Any module.
        enabled: Whether its converted layers cast.
        calibrating: Whether each stored amax only rises, as in `qat.calibrate`.

    Yields:
        The mode. Assigning its `enabled` switches every layer, with no walk over the model.
    """
    block = Block(enabled, calibrating)
    entered = [open_blocks(layer).blocks for layer in quantized_layers(model).values()]
    for blocks in entered:
        blocks.append(block)
    try:
        yield block
    finally:
        for blocks in entered:
            blocks.remove(block)


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Eval mode without gradients within the block. Each module then has the mode that it had.

    Args:
        model: Any module.
    """
    modes = {module: module.training for module in model.modules()}
    try:
        model.eval()
        with torch.no_grad():
            yield
    finally:
        for module, training in modes.items():
            module.training = training
