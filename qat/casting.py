"""A cast as a layer applies it: with its rotation, its stored or shared amax, and its seed."""

from typing import NamedTuple

import torch
from torch import Tensor

from qat.stored_amax import Memory
from qat.wire import Codec
from qat_kernels import Cast
from qat_kernels.functional import draw_seed, quantize, rotate, tensor_amax


class Caster(NamedTuple):
    """One tensor's cast in one call.

    Attributes:
        shared_amax: The current amax, where it covers more than the tensor being cast.
        codec: A wire format that stands in place of an output's cast.
    """

    cast: Cast | None = None
    memory: Memory | None = None
    shared_amax: Tensor | None = None
    codec: Codec | None = None

    def draw(self, x: Tensor, in_forward: bool = True) -> tuple[Tensor | None, Tensor | None]:
        """The seed and the amax for casting `x`. With these two, the cast can be repeated."""
        if self.cast is None:
            return None, None
        amax = self.shared_amax
        if self.memory is not None:
            amax = self.memory.amax(tensor_amax(x) if amax is None else amax, in_forward)
        return draw_seed(self.cast, x.device), amax

    def apply(self, x: Tensor, dim: int = -1) -> Tensor:
        """Cast a tensor that meets no other in a product."""
        if self.codec is not None:
            return (
                self.codec(torch.atleast_1d(x).movedim(dim, -1)).movedim(-1, dim).reshape(x.shape)
            )
        if self.cast is None:
            return x
        seed, amax = self.draw(x)
        return quantize(x, self.cast, dim, seed=seed, amax=amax)


def rotated(x: Tensor, cast: Cast | None, dim: int) -> Tensor:
    """`x` after the cast's rotation. A short last run is padded with zeros, which add nothing."""
    if cast is None or cast.hadamard is None:
        return x
    padding = -x.shape[dim] % cast.hadamard
    if torch.compiler.is_compiling() or padding:  # a branch on the size would recompile
        x = torch.nn.functional.pad(x, (0, 0) * (x.dim() - 1 - dim % x.dim()) + (0, padding))
    return rotate(x, cast.hadamard, dim)


def unrotated(x: Tensor, cast: Cast, dim: int, length: int) -> Tensor:
    """The inverse of `rotated`."""
    if cast.hadamard is None:
        return x
    return rotate(x, cast.hadamard, dim, inverse=True).narrow(dim, 0, length)
