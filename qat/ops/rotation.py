"""A cast's Hadamard rotation, on a dimension of any length."""

import torch
from torch import Tensor

from qat_kernels import Cast
from qat_kernels.functional import rotate


def padded(x: Tensor, cast: Cast, dim: int) -> Tensor:
    """`x` with zeros that fill the last run of the cast's rotation, if it has one."""
    if cast.hadamard is None:
        return x
    padding = -x.shape[dim] % cast.hadamard
    if torch.compiler.is_compiling() or padding:  # a branch on the size would recompile
        x = torch.nn.functional.pad(x, (0, 0) * (x.dim() - 1 - dim % x.dim()) + (0, padding))
    return x


def rotated(x: Tensor, cast: Cast, dim: int) -> Tensor:
    """`x` after the cast's rotation, if any. A short last run is padded with zeros."""
    return x if cast.hadamard is None else rotate(padded(x, cast, dim), cast.hadamard, dim)


def unrotated(x: Tensor, cast: Cast, dim: int, length: int) -> Tensor:
    """The inverse of `rotated`, for a dimension that was `length` long."""
    if cast.hadamard is None:
        return x
    return rotate(x, cast.hadamard, dim, inverse=True).narrow(dim, 0, length)
