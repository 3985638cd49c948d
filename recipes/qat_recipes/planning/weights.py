"""The size of a model's weights, as one device holds them and as FSDP2 gathers them."""

from collections.abc import Collection
from typing import NamedTuple

from torch import Tensor, nn

import qat
from qat.distributed import sharded_units
from qat.utils import packed_nbytes

FP32 = 4


class Weights(NamedTuple):
    """Bytes on one tensor-parallel rank, before any sharding.

    Attributes:
        trained: The weights that train. Their gradients take as much.
        frozen: The others, as they are stored.
        widest_frozen: The largest of those while it is used, if it is stored in less.
        outer: What FSDP2 keeps gathered for a whole step, such as the head.
        outer_trained: The part of that which trains.
        unit: The largest part that FSDP2 gathers at once.
        unit_in_backward: The most that such a part takes in the backward pass.
    """

    trained: int
    frozen: int
    widest_frozen: int
    outer: int
    outer_trained: int
    unit: int
    unit_in_backward: int


def weights_of(
    model: nn.Module,
    stored: int | None,
    split: Collection[str] = (),
    ranks: int = 1,
    base: qat.Cast | None = None,
) -> Weights:
    """Count a model's weights.

    Args:
        model: It may be on the meta device.
        stored: The bytes of a frozen value, if it is not kept in its own dtype.
        split: The names of the parameters that are split among `ranks`.
        ranks: The tensor-parallel ones.
        base: The cast in which the frozen weights of quantized layers are packed.
    """
    values = {x: x.numel() // (ranks if n in split else 1) for n, x in model.named_parameters()}
    wide = {x: count * max(x.itemsize, FP32 * x.requires_grad) for x, count in values.items()}
    frozen = {x: n * (stored or x.itemsize) for x, n in values.items() if not x.requires_grad}
    frozen |= {} if base is None else _packed(model, base, frozen)

    def total(weights: Collection[Tensor]) -> tuple[int, int]:
        return sum(map(wide.get, weights)), sum(wide[x] for x in weights if x.requires_grad)  # type: ignore[arg-type]

    units = [set(unit.parameters()) for unit in sharded_units(model)]
    sizes = [total(unit) for unit in units] or [(0, 0)]
    return Weights(
        total(values)[1],
        sum(frozen.values()) + sum(x.nbytes for x in model.buffers()),
        max((wide[x] for x, size in frozen.items() if size < wide[x]), default=0),
        *total(values.keys() - set().union(*units)),
        max(whole for whole, _ in sizes),
        # Its weights and those of the next; its gradients and those being reduced.
        max(2 * whole + 2 * trained for whole, trained in sizes),
    )


def cast_matrices(model: nn.Module) -> list[tuple[Tensor, int, tuple[int, ...]]]:
    """Each weight that is cast, with the number of matrices in it and their shape."""
    found = []
    for layer in qat.quantized_layers(model).values():
        casts_weights = layer.quantizing and layer.spec.weight is not None
        for name, part in {x.name: x for x in layer.weight_parts() if casts_weights}.items():
            weight = getattr(layer, name)
            matrix = part.matrix(weight.detach().to("meta"))
            found.append((weight, weight.numel() // max(matrix.numel(), 1), tuple(matrix.shape)))
    return found


def _packed(model: nn.Module, base: qat.Cast, frozen: Collection[Tensor]) -> dict[Tensor, int]:
    matrices = cast_matrices(model)
    return {x: count * packed_nbytes(base, shape) for x, count, shape in matrices if x in frozen}
