"""Filling each stored amax from data, without training."""

from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor, nn

from qat.distributed.gathering import gathering, is_part_of_unit
from qat.distributed.peers import Peers
from qat.layers.base import QuantLayer, quantized_layers
from qat.model.batches import check_batches, run_batch, without_logits
from qat.model.modes import evaluating, switched
from qat.model.padding import PaddingHider
from qat.ops.amax_sync import sync_amax
from qat.spec import FORWARD_ROLES

_UNEVEN = "the ranks have different numbers of batches"


def calibrate(
    model: nn.Module, batches: Iterable[Any], forward: Callable[[Any], object] | None = None
) -> nn.Module:
    """Set each amax of the forward pass to the largest magnitude of its tensor on `batches`.

    The model runs once on each batch, in eval mode and without gradients. Its casts are on, but
    for those of the activations being measured, so the result does not depend on how examples are
    batched. Positions that an `attention_mask` marks as padding do not count. What the backward
    pass has stored is kept. A model whose forward pass stores no amax is not run. After an error,
    each stored amax is as it was.

    A sharded model is gathered block by block. Every rank must call this, with as many batches.
    They may be different ones, and each amax is the largest on any rank.

    Args:
        model: A prepared model.
        batches: Each is moved to the model's device. A mapping is passed as keyword arguments,
            a tuple or list as positional arguments, and anything else as the one argument.
        forward: Runs the model on one batch, where that is done in some other way.

    Returns:
        The model.

    Raises:
        ValueError: The model is not prepared, no batch reached a layer, or the ranks have
            different numbers of batches.
        RuntimeError: Another rank failed.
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
    if not any(map(_forward_buffers, layers)):
        return model
    forward = forward or without_logits(model)
    if is_part_of_unit(model):  # `forward` runs the whole, and FSDP2 gathers it
        fill_amaxes(model, batches, forward, Peers())
    else:
        with gathering(model, mixed_precision=True) as weights:
            fill_amaxes(model, batches, forward, weights.peers)
    return model


def fill_amaxes(
    model: nn.Module, batches: Iterable[Any], forward: Callable[[Any], object], peers: Peers
) -> None:
    """`calibrate`, within `gathering`."""
    buffers = [x for layer in quantized_layers(model).values() for x in _forward_buffers(layer)]
    if not buffers:
        return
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
                peers.agree("a batch", _UNEVEN)
                padding.start(batch)
                run_batch(model, batch, forward, peers.device or buffers[0].device)
        peers.agree("no more batches", _UNEVEN)
        for group in peers.groups:
            sync_amax(model, group)
        if not any(buffer.any() for buffer in buffers):
            raise ValueError(
                "no batch reached a layer with finite, non-zero values; is batches empty?"
            )
    except BaseException:
        for buffer, values in zip(buffers, before, strict=True):
            buffer.copy_(values)
        raise


def _forward_buffers(layer: QuantLayer) -> list[Tensor]:
    names = {q.stored.buffer for q in layer.quantizers if q.stored and q.role in FORWARD_ROLES}
    return [buffer for name, buffer in layer.amax_buffers.items() if name in names]
