"""The signed Hadamard rotation."""

import torch
from torch import Tensor

from qat_kernels.lowering.plan import HADAMARD_SIGNS
from qat_kernels.reference.cast import to_dtype


def rotate(x: Tensor, size: int, dim: int, inverse: bool) -> Tensor:
    """Multiply each run of `size` along `dim` by diag(signs) H / sqrt(size), or by its inverse."""
    runs = x.movedim(dim, -1).unflatten(-1, (-1, size))
    runs = runs.to(torch.promote_types(x.dtype, torch.float32))
    position = torch.arange(size, device=x.device)
    negative = ((HADAMARD_SIGNS >> (position % 16)) ^ (HADAMARD_SIGNS >> (position // 16))) & 1
    factor = (1 - 2 * negative).to(runs.dtype) * size**-0.5
    runs = _butterflies(runs) * factor if inverse else _butterflies(runs * factor)
    return to_dtype(runs.flatten(-2).movedim(-1, dim), x.dtype)


def _butterflies(runs: Tensor) -> Tensor:
    """The product with Sylvester's matrix, summed in the order that every back end follows."""
    distance = 1
    while distance < runs.shape[-1]:
        first, second = runs.unflatten(-1, (-1, 2, distance)).unbind(-2)
        runs = torch.stack([first + second, first - second], dim=-2).flatten(-3)
        distance *= 2
    return runs
