"""A cast, a codec or neither, as one way to turn a tensor into flat bytes and back."""

import math
import warnings
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from qat.wire import Codec
from qat_kernels import Cast, Packed, pack
from qat_kernels.cast import CastLike
from qat_kernels.functional import unrotated_cast
from qat_kernels.ops.packing import reinterpreted
from qat_kernels.packed import packed_nbytes

EncodingLike: TypeAlias = CastLike | Codec | None


class Encoding(NamedTuple):
    """With no `cast`, a tensor's own bytes."""

    cast: Cast | Codec | None

    @classmethod
    def of(cls, value: EncodingLike) -> "Encoding":
        if value is None or isinstance(value, Codec):
            return cls(value)
        cast = unrotated_cast(value)
        if cast.block is None and not cast.format.has_nan:
            # Refusing NaN on one rank, later, would leave the others waiting.
            raise ValueError(
                f"{cast} could not send NaN; give it a block, or use a format that has NaN"
            )
        return cls(cast)

    def nbytes(self, shape: Sequence[int], dtype: torch.dtype) -> int:
        if self.cast is None or math.prod(shape) == 0:
            return math.prod(shape) * dtype.itemsize
        return (
            self.cast.nbytes(shape)
            if isinstance(self.cast, Codec)
            else packed_nbytes(self.cast, shape)
        )

    def encode(self, x: Tensor, seed: Tensor | None = None) -> Tensor:
        if x.numel() == 0:
            return x.new_empty(0, dtype=torch.uint8)
        if isinstance(self.cast, Cast):
            return pack(x, self.cast, seed=seed).to_bytes()
        encoded = x if self.cast is None else self.cast.encode(x)
        return encoded.flatten().contiguous().view(torch.uint8)

    def decode(self, data: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        if self.cast is None or math.prod(shape) == 0:
            return reinterpreted(data, dtype).view(*shape)
        if isinstance(self.cast, Cast):
            return Packed.from_bytes(data, self.cast, shape, dtype).unpack()
        rows = reinterpreted(data, self.cast.container).view(*shape[:-1], -1)
        return self.cast.restore(rows, shape[-1], dtype)

    def warn_if_larger(self, shapes: Sequence[Sequence[int]], dtype: torch.dtype) -> None:
        sent, held = (
            sum(way.nbytes(shape, dtype) for shape in shapes) for way in (self, Encoding(None))
        )
        if sent > held:
            message = (
                f"{self.cast} sends {sent} bytes for a tensor that holds {held}, which is more"
            )
            warnings.warn(f"{message}; use smaller blocks or buckets, or longer rows", stacklevel=3)
