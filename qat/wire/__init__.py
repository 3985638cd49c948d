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
    """Encode as FBGEMM's padded FP8 rowwise format.

    Args:
        x: An fp32, fp16 or bf16 tensor. Rows run along its last dimension.
        forward: True for the format of activations, with four exponent bits and three mantissa
            bits; False for that of gradients, with five and two.
        row_dim: The codes in a bucket, a multiple of 4.

    Returns:
        uint8 rows of buckets, each with its codes, an fp32 scale and an int32 pad word.

    Raises:
        TypeError: `x` has another dtype.
        ValueError: A layout argument is wrong.

    Example:
        >>> data = qat.wire.to_padded_fp8_rowwise(torch.ones(2, 300))
        >>> data.shape, qat.wire.from_padded_fp8_rowwise(data).shape
        (torch.Size([2, 528]), torch.Size([2, 300]))
    """
    return PaddedFP8Rowwise(forward, row_dim).encode(x)


def from_padded_fp8_rowwise(
    data: Tensor, forward: bool = True, row_dim: int = 256, dtype: torch.dtype = torch.float32
) -> Tensor:
    """Decode the padded FP8 rowwise format. Pieces may be joined along the last dimension.

    Args:
        data: What `to_padded_fp8_rowwise` returned.
        forward: As in encoding.
        row_dim: As in encoding.
        dtype: The dtype of the result: fp32, fp16 or bf16.

    Returns:
        The values, less their padding.

    Raises:
        TypeError: `data` has another dtype.
        ValueError: `data` is cut short or damaged.
    """
    return PaddedFP8Rowwise(forward, row_dim).decode(data, dtype)


def to_fp8_rowwise(x: Tensor, forward: bool = True) -> Tensor:
    """Encode as FBGEMM's FP8 rowwise format, which has one scale for each row.

    Args:
        x: An fp32, fp16 or bf16 tensor. Rows run along its last dimension.
        forward: True for the format of activations, with four exponent bits and three mantissa
            bits; False for that of gradients, with five and two.

    Returns:
        uint8 rows: the codes, zeros up to a multiple of four, an fp32 scale and four zero bytes.

    Raises:
        TypeError: `x` has another dtype.
    """
    return FP8Rowwise(forward).encode(x)


def from_fp8_rowwise(
    data: Tensor, forward: bool = True, dtype: torch.dtype = torch.float32
) -> Tensor:
    """Decode the FP8 rowwise format.

    Args:
        data: What `to_fp8_rowwise` returned.
        forward: As in encoding.
        dtype: The dtype of the result: fp32, fp16 or bf16.

    Returns:
        The values, with zeros up to a multiple of four.

    Raises:
        TypeError: `data` has another dtype.
        ValueError: `data` is cut short or damaged.
    """
    return FP8Rowwise(forward).decode(data, dtype)


def to_mx4(x: Tensor, group_size: int = 32, scale_rounding: str = "even") -> Tensor:
    """Encode as FBGEMM's MX4.

    Args:
        x: An fp32, fp16 or bf16 tensor. Rows run along its last dimension.
        group_size: The codes that share a scale, an even number.
        scale_rounding: FBGEMM's rule: "floor", "ceil", "nearest", "even" or "stochastic".

    Returns:
        uint8 rows of groups, each with its e2m1 codes, two to a byte, and an e8m0 scale.

    Raises:
        TypeError: `x` has another dtype.
        ValueError: A layout argument is wrong.
    """
    return MX4(group_size, scale_rounding).encode(x)


def from_mx4(
    data: Tensor,
    group_size: int = 32,
    scale_rounding: str = "even",
    dtype: torch.dtype = torch.float32,
) -> Tensor:
    """Decode MX4.

    Args:
        data: What `to_mx4` returned.
        group_size: As in encoding.
        scale_rounding: As in encoding. It does not change the values.
        dtype: The dtype of the result: fp32, fp16 or bf16.

    Returns:
        The values, with zeros up to a whole group.

    Raises:
        TypeError: `data` has another dtype.
        ValueError: `data` is cut short or damaged.
    """
    return MX4(group_size, scale_rounding).decode(data, dtype)


def to_bf16(x: Tensor) -> Tensor:
    """Encode as c10d's bf16, which rounds ties away from zero.

    Args:
        x: An fp32, fp16 or bf16 tensor. Rows run along its last dimension.

    Returns:
        The bits of bf16, in a float16 tensor.

    Raises:
        TypeError: `x` has another dtype.
    """
    return BF16().encode(x)


def from_bf16(data: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """Decode c10d's bf16.

    Args:
        data: What `to_bf16` returned.
        dtype: The dtype of the result: fp32, fp16 or bf16.

    Returns:
        The values.

    Raises:
        TypeError: `data` has another dtype.
    """
    return BF16().decode(data, dtype)
