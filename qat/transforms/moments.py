"""What GPTQ needs to know of a product's inputs."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from qat._utils import compat
from qat.layers.base import QuantLayer
from qat.ops.quantizer import Quantizer
from qat.ops.rotation import rotated
from qat_kernels.functional import default_backend

# Gives, for each batch, the inputs whose product is wanted and the cast ones that stand in for
# them, as [tokens, groups, inputs].
Pairs = Callable[[], Iterable[tuple[Tensor, Tensor]]]

# A token counts as if its norm were at most this many times the median. Otherwise the few with
# huge activations, such as an attention sink, would be all that is fitted.
_LARGEST_NORM = 2.0


class Moments(NamedTuple):
    """How to solve a weight. The matrices are [groups, inputs, inputs].

    Attributes:
        correction: On cast inputs, W + W @ correction comes closest to W on the wanted ones.
        order: Each group's inputs, the largest first, while most others can make up for them.
        feedback: In that order, the upper Cholesky factor of the inverse Hessian, with rows scaled
            to a unit diagonal. Row j says how the later weights make up for an error in weight j.
    """

    correction: Tensor
    order: Tensor
    feedback: Tensor


def moments_of(pairs: Pairs, damping: float) -> Moments | None:
    """None if the inputs are all zero, or there are none. ValueError if they are not finite."""
    norms = [torch.maximum(*(x.float().flatten(1).norm(dim=1) for x in pair)) for pair in pairs()]
    every = torch.cat(norms)
    if not every.isfinite().all():
        raise ValueError("its inputs hold NaN or Inf")
    if not (tokens := int(every.count_nonzero())):
        return None
    limit = _LARGEST_NORM * every[every > 0].median()
    hessian: Any = 0
    cross: Any = 0
    for pair, norm in zip(pairs(), norms, strict=True):
        divisor = norm.clamp(min=limit)[:, None, None]
        wanted, cast = ((x / divisor).float().transpose(0, 1) for x in pair)
        hessian += cast.mT @ cast
        cross += (wanted - cast).mT @ cast
    diagonal = hessian.diagonal(dim1=1, dim2=2)
    mean = diagonal.mean(1, keepdim=True)
    # With few tokens for its width, as a rare expert has, a layer stays closer to its weights.
    diagonal += torch.where(mean > 0, mean, 1) * max(damping, 0.1 * diagonal.shape[1] / tokens)
    order = diagonal.argsort(dim=1, descending=True, stable=True)
    # Each matrix is dropped as soon as it can be, as one takes 3 GB in a model of 70B parameters.
    del diagonal, wanted, cast, pair
    # Factoring in reverse order gives the inverse's factor without forming the inverse.
    hessian = _columns(_columns(hessian, order.flip(1)).mT, order.flip(1)).mT.double()
    lower = torch.linalg.cholesky(hessian)
    del hessian
    upper = lower.float().flip(1, 2)
    del lower
    identity = torch.eye(upper.shape[1], dtype=upper.dtype, device=upper.device)
    factor = torch.linalg.solve_triangular(upper, identity, upper=True)
    del upper, identity
    unsorted = _columns(factor, order.argsort())
    cross = cross @ unsorted.mT
    factor /= factor.diagonal(dim1=1, dim2=2)[..., None].clone()
    return Moments(cross @ unsorted, order, factor)


def _columns(matrices: Tensor, order: Tensor) -> Tensor:
    """Each matrix with its columns in its own order. `take_along_dim` would copy out the index."""
    return matrices.gather(2, order[:, None].expand_as(matrices))


def wanted_and_cast(
    layer: QuantLayer, quantizer: Quantizer | None, wanted: Tensor, x: Tensor
) -> tuple[Tensor, Tensor]:
    """`wanted` after any rotation, and the input `x` after its cast too."""
    if quantizer is None or x.numel() == 0:
        return wanted, x
    operand, backend = quantizer.operand(x, -1), default_backend(x)
    cast = quantizer.values(operand, -1, quantizer.state(operand, layer, "eval", backend), backend)
    return rotated(wanted, quantizer.cast, -1), cast


def channels_last(convolution: Any, x: Tensor) -> Tensor:
    """A convolution's padded input as [batch, *positions, groups, channels]."""
    x = x[None] if x.dim() < convolution.weight.dim() else x
    mode = "constant" if convolution.padding_mode == "zeros" else convolution.padding_mode
    x = functional.pad(x, compat.explicit_padding(convolution), mode)
    return x.movedim(1, -1).unflatten(-1, (convolution.groups, -1))


def patches(convolution: Any, x: Tensor) -> Tensor:
    """From `channels_last`, what each output reads: [outputs, groups, kernel * channels]."""
    sides = zip(convolution.kernel_size, convolution.stride, convolution.dilation, strict=True)
    for dim, (size, stride, dilation) in enumerate(sides, 1):
        x = x.unfold(dim, (size - 1) * dilation + 1, stride)[..., ::dilation]
    rank = len(convolution.kernel_size)
    return x.movedim(rank + 2, -1).flatten(0, rank).flatten(2)
