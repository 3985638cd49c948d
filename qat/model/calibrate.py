"""Filling each stored amax from data, without training."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from qat.model.prepare import quant_layers


def calibrate(
    model: nn.Module, batches: Iterable[Any], forward: Callable[[Any], object] | None = None
) -> nn.Module:
    """Set every stored amax to the largest magnitude that its tensor has on `batches`.

    The model runs in eval mode with its casts on, and without gradients. A model that stores no
    amax is not run. After an error, each stored amax is as it was.

    Args:
        model: A prepared model.
        batches: Each is moved to the model's device. A mapping is passed as keyword arguments,
            a tuple or list as positional arguments, and anything else as the one argument.
        forward: Runs the model on one batch, where that is done in some other way.
    """
    if isinstance(batches, Tensor | Mapping):
        raise TypeError(
            f"batches must be an iterable of batches, as in [batch]; got a {type(batches).__name__}"
        )
    layers = quant_layers(model).values()
    if not layers:
        raise ValueError("the model has no quantized layer; call qat.prepare before qat.calibrate")
    records = [record for layer in layers for record in layer.amax_records.values()]
    if not records:
        return model
    before, settings = [record.clone() for record in records], [layer.enabled for layer in layers]
    try:
        for layer in layers:
            layer.enabled = layer.calibrating = True
        for record in records:
            record.zero_()
        with evaluating(model):
            for batch in batches:
                _run(model, batch, forward, records[0].device)
        if not any(record.any() for record in records):
            raise ValueError(
                "no batch reached a layer with finite, non-zero values; is batches empty?"
            )
    except BaseException:
        for record, values in zip(records, before, strict=True):
            record.copy_(values)
        raise
    finally:
        for layer, enabled in zip(layers, settings, strict=True):
            layer.enabled, layer.calibrating = enabled, False
    return model


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Eval mode without gradients, after which each module has the mode that it had."""
    modes = {module: module.training for module in model.modules()}
    try:
        model.eval()
        with torch.no_grad():
            yield
    finally:
        for module, training in modes.items():
            module.training = training


def _run(
    model: nn.Module, batch: Any, forward: Callable[[Any], object] | None, device: torch.device
) -> None:
    batch = tree_map_only(
        Tensor, lambda x: x.to(device), dict(batch) if isinstance(batch, Mapping) else batch
    )
    if forward is not None:
        forward(batch)
    elif isinstance(batch, Mapping):
        model(**batch)
    elif isinstance(batch, tuple | list):
        model(*batch)
    else:
        model(batch)
