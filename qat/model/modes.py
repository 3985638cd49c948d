"""Blocks within which a model runs in another mode, and after which it is as it was."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeVar

import torch
from torch import nn

from qat.layers.base import quantized_layers
from qat.model.recompute_guard import guarding

Model = TypeVar("Model", bound=nn.Module)


@contextmanager
def disabled(model: Model) -> Iterator[Model]:
    """Run a prepared model in float within the block.

    Activation checkpointing runs a pass again during its backward pass, so that must be in the
    block too. Otherwise the backward pass raises RuntimeError.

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
    turning_off = [layer for layer in quantized_layers(model).values() if layer.enabled]
    with switched(model, enabled=False), guarding(turning_off):
        yield model


@contextmanager
def switched(model: nn.Module, enabled: bool, calibrating: bool = False) -> Iterator[None]:
    """Turn the casts on or off within the block, for passes that are not checkpointed.

    Args:
        model: Any module.
        enabled: Whether its converted layers cast.
        calibrating: Whether each stored amax only rises, as in `qat.calibrate`.
    """
    before = {m: (m.enabled, m.calibrating) for m in quantized_layers(model).values()}
    try:
        for layer in before:
            layer.enabled, layer.calibrating = enabled, calibrating or layer.calibrating
        yield
    finally:
        for layer, flags in before.items():
            layer.enabled, layer.calibrating = flags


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
