"""A cast as a layer applies it: with its rotation, its stored or shared amax, and its seed."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from qat.ops.amax import Memory
from qat.wire import Codec
from qat_kernels import Cast
from qat_kernels.functional import clip_gradient, draw_seed, quantize, rotate, tensor_amax


class Caster(NamedTuple):
    """One tensor's cast in one call.

    Attributes:
        shared_amax: The current amax, where it covers more than the tensor being cast.
        codec: A wire format that stands in place of an output's cast.
        observer: Is shown the tensor, its cast, and where it was clipped.
    """

    cast: Cast | None = None
    memory: Memory | None = None
    shared_amax: Tensor | None = None
    codec: Codec | None = None
    observer: Callable[[Tensor, Tensor, Tensor], None] | None = None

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
        return self.run(x, dim, *self.draw(x))

    def run(self, x: Tensor, dim: int, seed: Tensor | None, amax: Tensor | None) -> Tensor:
        assert self.cast is not None
        result = quantize(x, self.cast, dim, seed=seed, amax=amax)
        self.show(x, result, dim, seed=seed, amax=amax)
        return result

    def show(self, x: Tensor, result: Tensor, dim: int, **draws: Tensor | None) -> None:
        if self.observer is not None and self.cast is not None and x.dim() > 0:
            clipping, rows = self.cast.replace(gradient="clipped"), draws.get("rows")
            passed = clip_gradient(torch.ones_like(result), x, clipping, dim, **draws)
            self.observer(x if rows is None else x[rows], result, passed == 0)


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
