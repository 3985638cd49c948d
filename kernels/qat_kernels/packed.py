"""`pack` and `Packed`: a tensor as the codes and scales that hardware would hold."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from qat_kernels.cast import Cast, CastLike
from qat_kernels.checks import integer
from qat_kernels.functional import (
    DTYPES,
    check_dense,
    checked_amax,
    checked_backend,
    checked_dim,
    seed_for,
    tensor_amax,
    unrotated_cast,
)
from qat_kernels.ops import packing
from qat_kernels.ops.packing import reinterpreted


@dataclass(frozen=True, eq=False)
class Packed:
    """A packed tensor, seen as rows that run along `dim`. It is checked when built.

    Attributes:
        codes: uint8, [rows, bytes]. A row's codes lie end to end, lowest bit first, and it is
            padded to a whole byte. Integers are in two's complement.
        scales: [rows of blocks, blocks in a row], as e8m0 or e4m3fn bytes, or as multipliers in
            float32, bfloat16 or, for "fp16" and "e5m7", float16. NaN marks a block that held NaN
            or Inf. Empty for a cast with no scale.
        amax: The fp32 tensor-level amax under e4m3fn scales, and otherwise None.
        cast: The cast that made it.
        shape: The shape of the tensor that was packed.
        dtype: That tensor's dtype.
        dim: Its dimension along which blocks run.
    """

    codes: Tensor
    scales: Tensor
    amax: Tensor | None
    cast: Cast
    shape: tuple[int, ...]
    dtype: torch.dtype
    dim: int

    def __post_init__(self) -> None:
        if self.dtype not in DTYPES:
            raise TypeError(f"dtype must be one of {DTYPES}; got {self.dtype!r}")
        codes, scales, scale_dtype = packing.packed_shapes(
            self.cast, *_as_matrix(self.shape, self.dim)
        )
        expected = {
            "codes": (codes, torch.uint8),
            "scales": (scales, scale_dtype),
            "amax": ((), torch.float32) if self.cast.scale == "e4m3fn" else None,
        }
        for name, wanted in expected.items():
            part = getattr(self, name)
            found = None if part is None else (tuple(part.shape), part.dtype)
            if found != wanted:
                raise ValueError(
                    f"{name} of {self.cast} in shape {self.shape} must be {wanted}; got {found}"
                )
            if part is not None and part.device != self.codes.device:
                raise ValueError(
                    f"{name} must be on {self.codes.device}, with the codes; got {part.device}"
                )

    @property
    def nbytes(self) -> int:
        """The size of the codes, the scales and any amax."""
        return sum(part.nbytes for part in self._parts)

    def unpack(self, backend: str | None = None) -> Tensor:
        """The tensor that `fake_quant` gives, bit for bit. `backend` is as it is there."""
        backend = checked_backend(self.codes.new_empty(0, dtype=self.dtype), backend)
        _, length = _as_matrix(self.shape, self.dim)
        parts = self.codes, self.scales, self.amax
        matrix = packing.unpack(*parts, self.cast.key, length, self.dtype, backend)
        if not self.shape:
            return matrix.view(())
        others = [size for dim, size in enumerate(self.shape) if dim != self.dim]
        return matrix.view(*others, length).movedim(-1, self.dim)

    def to(self, device: torch.device | str) -> Packed:
        """A copy on `device`."""
        amax = None if self.amax is None else self.amax.to(device)
        return replace(self, codes=self.codes.to(device), scales=self.scales.to(device), amax=amax)

    def to_bytes(self) -> Tensor:
        """One flat uint8 tensor: the codes, the scales, then any amax."""
        return torch.cat(
            [part.reshape(-1).view(torch.uint8) for part in self._parts if part.numel()]
            or [self.codes.flatten()]
        )

    @classmethod
    def from_bytes(
        cls, data: Tensor, cast: Cast, shape: Sequence[int], dtype: torch.dtype, dim: int = -1
    ) -> Packed:
        """The inverse of `to_bytes`.

        Args:
            data: A flat uint8 tensor.
            cast: The cast that made it.
            shape: The shape of the tensor that was packed.
            dtype: That tensor's dtype.
            dim: Its dimension along which blocks run.

        Returns:
            The packed tensor.

        Raises:
            ValueError: `data` does not have the size that the cast and the shape give.
        """
        dim = integer("dim", dim, -max(len(shape), 1), max(len(shape), 1) - 1) % max(len(shape), 1)
        sizes = _part_sizes(cast, shape, dim)
        if not isinstance(data, Tensor) or data.dtype != torch.uint8:
            raise TypeError(
                f"data must be a uint8 tensor; got {getattr(data, 'dtype', type(data))}"
            )
        if data.shape != (sum(sizes),):
            raise ValueError(
                f"{cast} in shape {tuple(shape)} takes {sum(sizes)} bytes; got {tuple(data.shape)}"
            )
        code_shape, scale_shape, scale_dtype = packing.packed_shapes(cast, *_as_matrix(shape, dim))
        codes, scales, amax = data.split(sizes)
        return cls(
            codes.reshape(code_shape),
            reinterpreted(scales, scale_dtype).view(scale_shape),
            reinterpreted(amax, torch.float32).view(()) if len(amax) else None,
            *(cast, tuple(shape), dtype, dim),
        )

    @property
    def _parts(self) -> list[Tensor]:
        return [part for part in (self.codes, self.scales, self.amax) if part is not None]


def pack(
    x: Tensor,
    cast: CastLike,
    dim: int = -1,
    backend: str | None = None,
    *,
    amax: Tensor | None = None,
    seed: Tensor | int | None = None,
) -> Packed:
    """Quantize a tensor to codes and scales at their true size.

    Args:
        x: An fp32, bf16, fp16 or fp64 tensor of any shape and strides.
        cast: A `Cast` or the name of a preset.
        dim: The dimension along which blocks run.
        backend: "reference", "cpu" or "triton". By default, the fused one for x's device.
        amax: A one-element tensor to use as the tensor-level amax.
        seed: The seed of a stochastic cast. By default, drawn from torch's generator.

    Returns:
        The packed tensor. Its `unpack()` equals `fake_quant` bit for bit.

    Raises:
        ValueError: As in `fake_quant`; or `x` holds NaN, and the cast cannot.
        TypeError: As in `fake_quant`.

    Example:
        >>> qat.pack(torch.randn(8, 64), "mxfp4").nbytes  # 4 bits each, and a byte for each 32
        272
    """
    check_dense(x)
    cast, backend, dim = unrotated_cast(cast), checked_backend(x, backend), checked_dim(x, dim)
    if cast.block is None and not cast.format.has_nan and x.isnan().any():
        raise ValueError(
            f"x holds NaN, and {cast.format} has no code for it, nor a scale to carry it"
        )
    amax = checked_amax(x, cast, amax)
    if amax is None and cast.scale == "e4m3fn":
        amax = tensor_amax(x, backend)
    matrix = torch.atleast_1d(x.detach()).movedim(dim, -1).reshape(_as_matrix(x.shape, dim))
    codes, scales = packing.pack(matrix, cast.key, seed_for(x, cast, seed), amax, backend)
    kept = amax.abs() if amax is not None and cast.scale == "e4m3fn" else None
    return Packed(codes, scales, kept, cast, tuple(x.shape), x.dtype, dim)


def packed_nbytes(cast: Cast, shape: Sequence[int]) -> int:
    """Work out the size of a tensor once it is packed along its last dimension.

    Args:
        cast: The cast.
        shape: The tensor's shape.

    Returns:
        The bytes of its codes and scales.
    """
    return sum(_part_sizes(cast, shape, max(len(shape) - 1, 0)))


def _part_sizes(cast: Cast, shape: Sequence[int], dim: int) -> list[int]:
    return packing.part_sizes(cast, *_as_matrix(shape, dim))


def _as_matrix(shape: Sequence[int], dim: int) -> tuple[int, int]:
    sizes = [integer("each size in shape", size, 0, 2**48) for size in shape] or [1]
    length = sizes.pop(integer("dim", dim, 0, len(sizes) - 1))
    return math.prod(sizes), length
