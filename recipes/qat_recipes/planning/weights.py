"""The size of a model's weights, as one device holds them and as FSDP2 gathers them."""

from collections.abc import Collection
from typing import NamedTuple

import torch
from torch import Tensor, nn

import qat
from qat.distributed import sharded_units
from qat.utils import packed_nbytes

FP32 = 4


class Unit(NamedTuple):
    """The bytes of weights that FSDP2 gathers together, and of those among them that train."""

    whole: int
    trained: int


class Weights(NamedTuple):
    """Bytes on one tensor-parallel rank, before any sharding.

    Attributes:
        trained: The weights that train. Their gradients take as much.
        frozen: The others, as they are stored.
        widest_frozen: The largest of those while it is used, if it is stored in less.
        outer: What FSDP2 keeps gathered for a whole step, such as the head.
        block: The largest block.
        table: The token embeddings, if they are gathered apart.
    """

    trained: int
    frozen: int
    widest_frozen: int
    outer: Unit
    block: Unit
    table: Unit


class CastWeight(NamedTuple):
    """A parameter that holds one or more matrices of a shape, and their cast."""

    weight: Tensor
    shape: torch.Size
    cast: qat.Cast

    def packed(self, cast: qat.Cast) -> int:
        """Its bytes as the codes and scales of any cast."""
        return self.weight.numel() // max(self.shape.numel(), 1) * packed_nbytes(cast, self.shape)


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
    values: dict[Tensor, int] = {
        x: x.numel() // (ranks if name in split else 1) for name, x in model.named_parameters()
    }
    wide = {x: count * max(x.itemsize, FP32 * x.requires_grad) for x, count in values.items()}
    frozen = {x: n * (stored or x.itemsize) for x, n in values.items() if not x.requires_grad}
    if base is not None:
        frozen |= {x.weight: x.packed(base) for x in cast_weights(model) if x.weight in frozen}

    def total(weights: Collection[Tensor]) -> Unit:
        return Unit(sum(wide[x] for x in weights), sum(wide[x] for x in weights if x.requires_grad))

    def largest(is_table: bool) -> Unit:
        sizes = (total(units[x]) for x in units if isinstance(x, nn.Embedding) is is_table)
        return max(sizes, default=Unit(0, 0))

    units = {unit: set(unit.parameters()) for unit in sharded_units(model)}
    return Weights(
        trained=total(values).trained,
        frozen=sum(frozen.values()) + sum(x.nbytes for x in model.buffers()),
        widest_frozen=max((wide[x] for x, size in frozen.items() if size < wide[x]), default=0),
        outer=total(values.keys() - set().union(*units.values())),
        block=largest(is_table=False),
        table=largest(is_table=True),
    )


def cast_weights(model: nn.Module) -> list[CastWeight]:
    """Each weight that the model casts."""
    found = []
    for layer in qat.quantized_layers(model).values():
        if layer.quantizing and (cast := layer.spec.weight) is not None:
            for name, part in {part.name: part for part in layer.weight_parts()}.items():
                weight = getattr(layer, name)
                found.append(CastWeight(weight, part.matrix(weight.detach()).shape, cast))
    return found
