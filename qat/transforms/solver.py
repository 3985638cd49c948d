"""GPTQ on one layer: which kinds it takes, and what each of their products multiplies."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from qat._utils import compat
from qat.exporting.weights import QuantizedWeight, quantized_weights
from qat.layers.conv import QuantConv1d
from qat.layers.huggingface.experts import ExpertsLayer
from qat.layers.huggingface.other_experts import DenseExpertsLayer
from qat.layers.linear import LinearLayer
from qat.transforms.batches import Seen, as_rows
from qat.transforms.moments import (
    Moments,
    channels_last,
    moments_of,
    patches,
    wanted_and_cast,
)
from qat.transforms.rounding import rounded

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_KNOWN_FORWARDS = (LinearLayer.forward, QuantConv1d.forward, ExpertsLayer.forward)


class Call(NamedTuple):
    """One call of a layer.

    Attributes:
        inputs: Its arguments.
        real: An index of the tokens that are not padding, each as many times as it counts.
        wanted: What the first argument should have been.
    """

    inputs: list[Tensor]
    real: Tensor | slice
    wanted: Tensor


def obstacle(layer: Any, owners: Mapping[int, int]) -> str | None:
    """Why a layer cannot be solved, if so. `owners` counts the modules that hold a parameter."""
    if type(layer).forward not in _KNOWN_FORWARDS or isinstance(layer, DenseExpertsLayer):
        return "it is not a linear layer, a convolution or a stack of routed experts"
    cast, own = layer.spec.weight, dict(layer.named_parameters(recurse=False))
    names = {part.name for part in layer.weight_parts()}
    has_adapter = getattr(layer, "lora_link", None) or getattr(layer, "lora_links", None)
    if has_adapter or not names <= own.keys():
        return "its weight is computed, by LoRA or a parametrization"
    if any(owners[id(own[name])] > 1 for name in names):
        return "its weight is tied to another layer's"
    if layer.quantizers.weights_are_precast:
        return "its weight holds cast values already"
    if cast.is_random or not cast.rounding.startswith("nearest"):
        return "its cast does not round to nearest"
    if cast.block is None:
        return "its cast has no scale"
    widths = {part.view(own[part.name]).shape[-1] for part in layer.weight_parts()}
    if any(width % (cast.hadamard or 1) for width in widths):
        return "its rotation pads its inputs, so no weight gives every choice of codes"
    if isinstance(cast.block, tuple) and isinstance(layer, _CONVOLUTIONS):
        return "its tiles span the places of its kernel"
    return None


class Solver:
    """Changes the weights of one layer after another."""

    def __init__(self, damping: float, on_grid: bool) -> None:
        self._damping, self._on_grid = damping, on_grid
        # Siblings such as q, k and v have one input.
        self._last: tuple[object, Seen, Moments | None] | None = None

    def solve(self, layer: Any, calls: list[Call]) -> list[str]:
        """Return what had no inputs to be solved on: "" for the layer, or "[n]" for an expert."""
        if not all(x.isfinite().all() for x in layer.parameters()):
            raise ValueError("its weights hold NaN or Inf")
        if isinstance(layer, ExpertsLayer):
            return self._experts(layer, calls)
        (weight,) = _weights(layer)
        if isinstance(layer, _CONVOLUTIONS):
            moments = moments_of(partial(_convolved, weight, calls), self._damping)
        else:
            moments = self._shared_moments(weight, calls)
        return [] if self._write(weight, moments) else [""]

    def _write(self, weight: QuantizedWeight, moments: Moments | None) -> bool:
        if moments is not None:
            stored = weight.part.view(getattr(weight.layer, weight.part.name))
            stored.copy_(rounded(weight, moments, self._on_grid).matrix.reshape(stored.shape))
        return moments is not None

    def _shared_moments(self, weight: QuantizedWeight, calls: list[Call]) -> Moments | None:
        inputs, cast = [call.inputs[0] for call in calls], weight.layer.spec.input
        if self._last is None or self._last[0] != cast or not self._last[1].are(inputs):
            self._last = None  # its memory is needed now
            self._last = cast, Seen(inputs), self._moments(weight, calls)
        return self._last[2]

    def _moments(self, weight: QuantizedWeight, calls: list[Call]) -> Moments | None:
        def pairs() -> Iterator[tuple[Tensor, Tensor]]:
            for call in calls:
                tokens = (as_rows(x)[call.real] for x in (call.wanted, call.inputs[0]))
                wanted, cast = _operands(weight, *tokens)
                yield wanted[:, None], cast[:, None]

        return moments_of(pairs, self._damping)

    def _experts(self, layer: Any, calls: list[Call]) -> list[str]:
        """Each expert is solved on the tokens that are routed to it."""
        tokens, chosen = _tokens(calls, 0), _tokens(calls, 1)
        weights, idle = _weights(layer), []
        count = len(weights) // 2

        def as_call(x: Tensor) -> Call:
            return Call([x], slice(None), x)

        for expert, (up, down) in enumerate(zip(weights[:count], weights[count:], strict=True)):
            x = tokens[(chosen == expert).any(1)].to(up.matrix)
            if is_solved := self._write(up, self._moments(up, [as_call(x)])):
                bias = getattr(layer, f"{up.part.name}_bias")[expert] if layer.has_bias else None
                x = layer.linear(x, up.matrix, bias, product="up", expert=expert)
                x = compat.expert_activation(layer, x)
                is_solved = self._write(down, self._moments(down, [as_call(x)]))
            if not is_solved:
                idle.append(f"[{expert}]")
        return [""] if len(idle) == count else idle


def _weights(layer: Any) -> list[QuantizedWeight]:
    """In the dtype in which they are stored, whatever FSDP2 would compute in."""
    stored = getattr(layer, layer.weight_parts()[0].name)
    return list(quantized_weights(layer, stored.dtype))


def _tokens(calls: list[Call], argument: int) -> Tensor:
    return torch.cat([as_rows(call.inputs[argument])[call.real] for call in calls])


def _operands(weight: QuantizedWeight, wanted: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
    (quantizer,) = weight.layer.quantizers.products[weight.part.product, weight.part.expert].input
    return wanted_and_cast(weight.layer, quantizer, wanted, x)


def _convolved(weight: QuantizedWeight, calls: list[Call]) -> Iterator[tuple[Tensor, Tensor]]:
    layer = weight.layer
    for call in calls:
        inputs = (channels_last(layer, x) for x in (call.wanted, call.inputs[0]))
        wanted, cast = _operands(weight, *inputs)
        yield patches(layer, wanted), patches(layer, cast)
