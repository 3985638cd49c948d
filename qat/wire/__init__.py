"""Wire formats, byte-compatible with FBGEMM's and c10d's on finite input.

Each has a pair of functions, and a codec that holds their arguments, for `Spec.output` and the
collectives. Unlike the originals they respect strides, and NaN or Inf never turns into a number.
"""

import torch
from torch import Tensor

from qat.wire.bf16 import BF16
from qat.wire.codec import Codec
from qat.wire.mx4 import MX4
from qat.wire.rowwise import FP8Rowwise, PaddedFP8Rowwise

__all__ = [
    "BF16",
    "MX4",
    "Codec",
    "FP8Rowwise",
    "PaddedFP8Rowwise",
    "from_bf16",
    "from_fp8_rowwise",
    "from_mx4",
    "from_padded_fp8_rowwise",
    "to_bf16",
    "to_fp8_rowwise",
    "to_mx4",
    "to_padded_fp8_rowwise",
]


def to_padded_fp8_rowwise(x: Tensor, forward: bool = True, row_dim: int = 256) -> Tensor:
    """Each row as buckets of `row_dim` codes, an fp32 scale and an int32 pad word."""
    return PaddedFP8Rowwise(forward, row_dim).encode(x)


def from_padded_fp8_rowwise(
    data: Tensor, forward: bool = True, row_dim: int = 256, dtype: torch.dtype = torch.float32
) -> Tensor:
    """The values, less their padding. Pieces may be concatenated along the last dimension."""
    return PaddedFP8Rowwise(forward, row_dim).decode(data, dtype)


def to_fp8_rowwise(x: Tensor, forward: bool = True) -> Tensor:
    """Each row as its codes, zeros up to a multiple of four, an fp32 scale and four zero bytes."""
    return FP8Rowwise(forward).encode(x)


def from_fp8_rowwise(
    data: Tensor, forward: bool = True, dtype: torch.dtype = torch.float32
) -> Tensor:
    """The values, with zeros up to a multiple of four."""
    return FP8Rowwise(forward).decode(data, dtype)


def to_mx4(x: Tensor, group_size: int = 32, scale_rounding: str = "even") -> Tensor:
    """Each row as groups of e2m1 codes, two to a byte, and an e8m0 scale."""
    return MX4(group_size, scale_rounding).encode(x)


def from_mx4(
    data: Tensor,
    group_size: int = 32,
    scale_rounding: str = "even",
    dtype: torch.dtype = torch.float32,
) -> Tensor:
    """The values, with zeros up to a whole group. The scale rule does not change them."""
    return MX4(group_size, scale_rounding).decode(data, dtype)


def to_bf16(x: Tensor) -> Tensor:
    """The bits of bf16, rounded with ties away from zero, in a float16 container."""
    return BF16().encode(x)


def from_bf16(data: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    return BF16().decode(data, dtype)
