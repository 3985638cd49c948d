"""A model's tensors, or stand-ins of their shapes, so that a check needs no weights."""

from collections.abc import Callable, Iterable, Iterator
from functools import cache
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from qat.exporting.state import ModelState, meta_copy
from qat.exporting.weights import QuantizedWeight
from qat.layers.base import WeightPart, quantized_layers
from qat_kernels import Cast, Packed, pack


class Values(NamedTuple):
    """What an export reads of a model.

    Attributes:
        weights: Each cast matrix, with its layer's name and its part of that layer.
        read: Gives the entry of the state dict that has a key.
        device: Where they all are.
    """

    weights: Iterable[tuple[str, WeightPart, Packed]]
    read: Callable[[str], Tensor]
    device: str

    @classmethod
    def of(cls, state: ModelState, weights: Iterable[QuantizedWeight]) -> Self:
        """The values themselves, on the CPU."""
        return cls(((x.name, x.part, x.pack_finite()) for x in weights), state.copy, "cpu")

    @classmethod
    def on_meta(cls, model: Any) -> Self:
        """Stand-ins on the meta device."""
        state = model.state_dict()
        return cls(_meta_weights(model), lambda key: meta_copy(state[key]), "meta")


def _meta_weights(model: Any) -> Iterator[tuple[str, WeightPart, Packed]]:
    @cache
    def packed(shape: torch.Size, cast: Cast) -> Packed:
        matrix = torch.empty(shape, dtype=torch.float32, device="meta")
        return pack(matrix, cast.replace(hadamard=None))

    for name, layer in quantized_layers(model).items():
        for part in layer.weight_parts() if layer.quantizing else ():
            shape = part.matrix(meta_copy(getattr(layer, part.name))).shape
            yield name, part, packed(shape, layer.spec.weight.replace(amax="current"))  # type: ignore[union-attr]
