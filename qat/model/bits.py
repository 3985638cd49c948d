"""How many bits a model's weights take."""

import math

from torch import nn

from qat.layers.base import QuantLayer
from qat.model.summary import own_weights
from qat_kernels import Cast
from qat_kernels.packed import packed_nbytes

# A weight left in float ships in 16 bits.
FLOAT_BITS = 16


def layer_size(layer: nn.Module, tensor_scales: bool = True) -> tuple[int, int]:
    """Work out how much a layer's own matrices take once they are packed.

    Args:
        layer: Any module. A weight in float counts as 16 bits.
        tensor_scales: Whether to count the few bytes of a scale that a whole tensor shares.

    Returns:
        Their elements, and their bits with those of the scales.
    """
    elements = sum(weight.numel() for weight in own_weights(layer) if weight.dim() > 1)
    if not isinstance(layer, QuantLayer) or layer.spec.weight is None or not layer.weight_parts():
        return elements, FLOAT_BITS * elements
    shapes = [
        part.matrix(getattr(layer, part.name).detach().to("meta")).shape
        for part in layer.weight_parts()
    ]
    cast = layer.spec.weight
    left_out = 0 if tensor_scales else _tensor_scale_nbytes(cast)
    bits = sum(8 * (packed_nbytes(cast, shape) - left_out) for shape in shapes)
    return sum(map(math.prod, shapes)), bits


def _tensor_scale_nbytes(cast: Cast) -> int:
    if cast.block == "tensor":  # eight codes take as many bytes as one has bits
        return packed_nbytes(cast, (1, 8)) - cast.format.bits
    return packed_nbytes(cast, (0, 0))
