"""Filling each stored amax from data, without training."""

from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor, nn

from qat.layers.base import QuantLayer, quantized_layers
from qat.model.batches import check_batches, run_batch
from qat.model.modes import evaluating, switched
from qat.model.padding import PaddingHider
from qat.spec import FORWARD_ROLES


def calibrate(
    model: nn.Module, batches: Iterable[Any], forward: Callable[[Any], object] | None = None
) -> nn.Module:
    """Set each amax of the forward pass to the largest magnitude of its tensor on `batches`.

    The model runs once on each batch, in eval mode and without gradients. Its casts are on, but
    for those of the activations being measured, so the result does not depend on how examples are
    batched. Positions that an `attention_mask` marks as padding do not count. What the backward
    pass has stored is kept. A model whose forward pass stores no amax is not run. After an error,
    each stored amax is as it was.

    Args:
        model: A prepared model.
        batches: Each is moved to the model's device. A mapping is passed as keyword arguments,
            a tuple or list as positional arguments, and anything else as the one argument.
        forward: Runs the model on one batch, where that is done in some other way.

    Returns:
        The model.

    Raises:
        ValueError: The model is not prepared, or no batch reached a layer.
        TypeError: `batches` is one batch, and not an iterable of them.

    Example:
        >>> layer = qat.prepare(torch.nn.Linear(64, 16), "fp8")
        >>> qat.calibrate(layer, [torch.full((2, 64), 3.0), torch.ones(2, 64)]).input_amax
        tensor(3.)
    """
    check_batches(batches)
    layers = quantized_layers(model).values()
    if not layers:
        raise ValueError("the model has no quantized layer; call qat.prepare before qat.calibrate")
    buffers = [buffer for layer in layers for buffer in _forward_buffers(layer)]
    if not buffers:
        return model
    before = [buffer.clone() for buffer in buffers]
    padding = PaddingHider()
    try:
        for buffer in buffers:
            buffer.zero_()
        with (
            switched(model, enabled=True, calibrating=True),
            evaluating(model),
            padding.attached(model),
        ):
            for batch in batches:
                padding.start(batch)
                run_batch(model, batch, forward, buffers[0].device)
        if not any(buffer.any() for buffer in buffers):
            raise ValueError(
                "no batch reached a layer with finite, non-zero values; is batches empty?"
            )
    except BaseException:
        for buffer, values in zip(buffers, before, strict=True):
            buffer.copy_(values)
        raise
    return model


def _forward_buffers(layer: QuantLayer) -> list[Tensor]:
    names = {q.stored.buffer for q in layer.quantizers if q.stored and q.role in FORWARD_ROLES}
    return [buffer for name, buffer in layer.amax_buffers.items() if name in names]
