"""The quantizers that a model is traced with: weights come from their codes, and amaxes are fixed.

Each layer's own forward pass runs, so the graph has whatever it does around its casts.
"""

import copy
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from qat.exporting.weights import QuantizedWeight
from qat.layers.base import QuantLayer, quantized_layers
from qat.ops.quantizer import Quantizer
from qat_kernels import Cast, Packed
from qat_kernels.functional import CastState
from qat_kernels.ops.library import register


def _decoded(
    data: Tensor, rows: Tensor | None, name: str, cast: str, shape: list[int], dim: int
) -> Tensor:
    weight = Packed.from_bytes(data, Cast.from_key(cast), shape, torch.float32, dim).unpack()
    return weight.contiguous() if rows is None else weight[rows]


def _empty(
    data: Tensor, rows: Tensor | None, name: str, cast: str, shape: list[int], dim: int
) -> Tensor:
    sizes = shape if rows is None else [rows.shape[0], shape[1]]
    return data.new_empty(sizes, dtype=torch.float32)


stored_weight = register(
    "stored_weight(Tensor data, Tensor? rows, str name, str cast, int[] shape, int dim) -> Tensor",
    _decoded,
    _empty,
)


class StoredWeight(Quantizer):
    """Gives a weight's trained values from its codes, and reads nothing of the parameter.

    Attributes:
        name: What its tensors are called in the graph.
        packed: The codes and scales.
    """

    def __init__(self, weight: QuantizedWeight) -> None:
        super().__init__("weight", weight.quantizer.cast)
        self.name = ".".join(filter(None, (weight.name, weight.part.name, weight.part.product)))
        packed = replace(weight.pack(), dtype=torch.float32)
        # Some formats have no code for NaN, and some overflow to it.
        if not (weight.matrix.isfinite().all() and packed.unpack().isfinite().all()):
            raise ValueError(f"cannot export {self.name}: it or its cast holds NaN or Inf")
        self._data, self.measures = packed.to_bytes().cpu(), False
        self.packed = Packed.from_bytes(self._data, packed.cast, packed.shape, packed.dtype)
        self._matrix = weight.matrix.cpu()

    def state(self, *_: Any, **__: Any) -> CastState:
        return CastState()

    def values(
        self,
        x: Tensor,
        dim: int,
        state: CastState,
        backend: str,
        rows: Tensor | None = None,
        after: Tensor | None = None,
    ) -> Tensor:
        if not torch.compiler.is_compiling():
            given = x.movedim(dim, -1).reshape(-1, x.shape[dim]).to(self._matrix.dtype)
            if not torch.equal(given, self.operand(self._matrix, -1)):
                raise ValueError(
                    f"cannot export {self.name} to ONNX: its layer casts another tensor than "
                    "weight_parts describes"
                )
        key = self.packed.cast.key
        return stored_weight(self._data, rows, self.name, key, list(x.shape), dim % x.dim())


def cpu_copy(model: nn.Module) -> nn.Module:
    """A copy in CPU memory, whose layers are on or off as the model's are now."""
    moved: dict[int, Any] = {id(x): x.cpu() for x in model.buffers()}
    moved |= {id(x): nn.Parameter(x.detach().cpu(), x.requires_grad) for x in model.parameters()}
    result = copy.deepcopy(model, moved)
    for name, layer in quantized_layers(result).items():
        layer.enabled = model.get_submodule(name).enabled  # type: ignore[assignment]
    return result


@contextmanager
def standing_in(
    model: nn.Module, weights: Iterable[QuantizedWeight]
) -> Iterator[dict[str, Packed]]:
    """Give the model these quantizers within the block. Yields each weight's codes, by name."""
    coded = [(weight, StoredWeight(weight)) for weight in weights if weight.layer.quantizing]
    layers = quantized_layers(model)
    with ExitStack() as undo:

        def put(product: object, role: str, quantizer: object) -> None:
            undo.callback(setattr, product, role, getattr(product, role))
            setattr(product, role, quantizer)

        for weight, stored in coded:
            products = layers[weight.name].quantizers.products
            put(products[weight.part.product, weight.part.expert], "weight", stored)
        for layer in layers.values():
            for product in layer.quantizers.products.values():
                put(product, "input", tuple(_fixed(each, layer) for each in product.input))
                put(product, "output", _fixed(product.output, layer))
        yield {stored.name: stored.packed for _, stored in coded}


def _fixed(quantizer: Quantizer | None, layer: QuantLayer) -> Quantizer | None:
    """With its stored amax as a number, so that the graph holds the scale and measures nothing."""
    if type(quantizer) is not Quantizer or quantizer.stored is None:
        return quantizer
    amax = float(getattr(layer, quantizer.stored.buffer).max())
    return Quantizer(quantizer.role, quantizer.cast.replace(amax=amax or "current"))
