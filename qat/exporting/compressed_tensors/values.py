"""A model's tensors, or stand-ins of their shapes, so that a check needs no weights."""

from collections.abc import Callable, Iterable, Iterator
from functools import cache
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from qat.exporting.exporter import Keep
from qat.exporting.state import ModelState, meta_copy
from qat.layers.base import WeightPart, quantized_layers
from qat_kernels import Cast, Packed, pack


class Values(NamedTuple):
    """What an export reads of a model.

    Attributes:
        weights: Each cast matrix, with its layer's name and its part of that layer.
        read: Gives the entry of the state dict that has a key.
        keep: Takes each tensor that is ready for the files.
    """

    weights: Iterable[tuple[str, WeightPart, Packed]]
    read: Callable[[str], Tensor]
    keep: Keep

    @classmethod
    def of(cls, state: ModelState, keep: Keep) -> Self:
        """The values themselves, on the CPU."""
        weights = ((x.name, x.part, x.pack_finite()) for x in state.weights())
        return cls(weights, lambda key: state.values(key).cpu(), keep)

    @classmethod
    def on_meta(cls, model: Any) -> Self:
        """Stand-ins on the meta device."""
        state = model.state_dict()
        return cls(_meta_weights(model), lambda key: meta_copy(state[key]), meta_copy)


def _meta_weights(model: Any) -> Iterator[tuple[str, WeightPart, Packed]]:
    @cache
    def packed(shape: torch.Size, cast: Cast) -> Packed:
        matrix = torch.empty(shape, dtype=torch.float32, device="meta")
        return pack(matrix, cast.replace(hadamard=None))

    for name, layer in quantized_layers(model).items():
        for part in layer.weight_parts() if layer.quantizing else ():
            shape = part.matrix(meta_copy(getattr(layer, part.name))).shape
            yield name, part, packed(shape, layer.spec.weight.replace(amax="current"))  # type: ignore[union-attr]
