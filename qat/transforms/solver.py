"""GPTQ on one layer: which kinds it takes, and what each of their products multiplies."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from qat._utils import compat
from qat.exporting.weights import QuantizedWeight, quantized_weights
from qat.layers.conv import QuantConv1d
from qat.layers.huggingface.experts import ExpertsLayer
from qat.layers.huggingface.other_experts import DenseExpertsLayer
from qat.layers.linear import LinearLayer
from qat.transforms.batches import as_rows
from qat.transforms.moments import Moments, as_multiplied, channels_last, moments_of, patches
from qat.transforms.rounding import rounded

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_KNOWN_FORWARDS = (LinearLayer.forward, QuantConv1d.forward, ExpertsLayer.forward)


class Call(NamedTuple):
    """One call of a layer.

    Attributes:
        inputs: Its arguments.
        real: An index of the tokens that are not padding.
    """

    inputs: list[Tensor]
    real: Tensor | slice


Calls = list[tuple[Call, Call]]  # for each batch, in the float model and in the quantized one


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

    def __init__(self, damping: float) -> None:
        self._damping = damping
        # Siblings such as q, k and v have one input. Holding it keeps its id from being reused.
        self._last: tuple[object, Calls, Moments | None] | None = None

    def solve(self, layer: Any, calls: Calls) -> list[str]:
        """Return what had no inputs to be solved on: "" for the layer, or "[n]" for an expert."""
        if isinstance(layer, ExpertsLayer):
            return self._experts(layer, calls)
        (weight,) = quantized_weights(layer)
        if isinstance(layer, _CONVOLUTIONS):
            moments = moments_of(partial(_convolved, weight, calls), self._damping)
            return [] if _write(weight, moments) else [""]
        inputs = [call.inputs[0] for pair in calls for call in pair]
        key = layer.spec.input, [(id(x), compat.write_count(x)) for x in inputs]
        if self._last is None or self._last[0] != key:
            self._last = None
            self._last = key, calls, self._moments(weight, _tokens(calls))
        return [] if _write(weight, self._last[2]) else [""]

    def _moments(self, weight: QuantizedWeight, tokens: list[tuple[Tensor, Tensor]]) -> Any:
        def pairs() -> Iterator[tuple[Tensor, Tensor]]:
            for pair in tokens:
                exact, cast = _operands(weight, *pair)
                yield exact[:, None], cast[:, None]

        return moments_of(pairs, self._damping)

    def _experts(self, layer: Any, calls: Calls) -> list[str]:
        """Each expert is solved on the tokens that the quantized model sends it."""
        exact, seen = (torch.cat(each) for each in zip(*_tokens(calls), strict=True))
        chosen = torch.cat([as_rows(call.inputs[1])[call.real] for _, call in calls])
        weights, idle = list(quantized_weights(layer)), []
        count = len(weights) // 2
        for expert, (up, down) in enumerate(zip(weights[:count], weights[count:], strict=True)):
            is_routed = (chosen == expert).any(1)
            wanted, x = exact[is_routed], seen[is_routed]
            bias = getattr(layer, f"{up.part.name}_bias")[expert] if layer.has_bias else None
            hidden = functional.linear(wanted.to(up.matrix.dtype), up.matrix, bias)
            if not _write(up, self._moments(up, [(wanted, x)])):
                idle.append(f"[{expert}]")
                continue
            x = layer.linear(x.to(hidden.dtype), up.matrix, bias, product="up", expert=expert)
            pair = compat.expert_activation(layer, hidden), compat.expert_activation(layer, x)
            if not _write(down, self._moments(down, [pair])):
                idle.append(f"[{expert}]")
        return [""] if len(idle) == count else idle


def _tokens(calls: Calls) -> list[tuple[Tensor, Tensor]]:
    return [(as_rows(a.inputs[0])[b.real], as_rows(b.inputs[0])[b.real]) for a, b in calls]


def _operands(weight: QuantizedWeight, exact: Tensor, seen: Tensor) -> tuple[Tensor, Tensor]:
    (quantizer,) = weight.layer.quantizers.products[weight.part.product, weight.part.expert].input
    return as_multiplied(weight.layer, quantizer, exact, seen)


def _convolved(weight: QuantizedWeight, calls: Calls) -> Iterator[tuple[Tensor, Tensor]]:
    layer = weight.layer
    for pair in calls:
        exact, cast = _operands(weight, *(channels_last(layer, call.inputs[0]) for call in pair))
        yield patches(layer, exact), patches(layer, cast)


def _write(weight: QuantizedWeight, moments: Moments | None) -> bool:
    if moments is None:
        return False
    if not weight.matrix.isfinite().all():
        raise ValueError("its weight holds NaN or Inf")
    stored = weight.part.view(getattr(weight.layer, weight.part.name))
    stored.copy_(rounded(weight, moments).matrix.reshape(stored.shape))
    return True
