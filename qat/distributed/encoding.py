"""A cast, a codec or neither, as one way to turn a stack of pieces into rows of bytes and back."""

import math
import warnings
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from qat.wire import Codec
from qat_kernels import Cast
from qat_kernels.cast import CastLike
from qat_kernels.functional import checked_amax, default_backend, unrotated_cast
from qat_kernels.ops.packing import pack_stack, unpack_stack
from qat_kernels.packed import packed_nbytes

EncodingLike: TypeAlias = CastLike | Codec | None


class Encoding(NamedTuple):
    """With no `cast`, a piece's own bytes. Each piece is encoded as it would be alone."""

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

    def draw_seeds(self, pieces: int, device: torch.device) -> Tensor | None:
        """A seed for each piece, if the encoding needs any. A codec uses only the first."""
        random = self.cast is not None and self.cast.is_random
        return torch.randint(2**63 - 1, (pieces,), device=device) if random else None

    def encode(self, pieces: Tensor, seeds: Tensor | None) -> Tensor:
        """A row of bytes for each `pieces[i]`."""
        if pieces.numel() == 0:
            return pieces.new_empty(len(pieces), 0, dtype=torch.uint8)
        if isinstance(self.cast, Cast):
            amax, backend = checked_amax(pieces, self.cast, None), default_backend(pieces)
            return pack_stack(as_matrices(pieces), self.cast.key, seeds, amax, None, backend)
        if self.cast is not None:
            pieces = self.cast.encode(pieces, None if seeds is None else seeds[0])
        return _as_rows(pieces, len(pieces), torch.uint8)

    def decode(self, data: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """The stack of pieces, each of `shape`, that `encode` turned into `data`."""
        count, length = len(data), shape[-1]
        if math.prod(shape) == 0:
            return data.new_empty(count, *shape, dtype=dtype)
        rows = math.prod(shape[:-1])
        if isinstance(self.cast, Cast):
            backend = default_backend(data.new_empty(0, dtype=dtype))
            values = unpack_stack(data, self.cast.key, rows, length, dtype, backend)
        elif self.cast is None:
            values = _as_rows(data, count, dtype)
        else:
            encoded = _as_rows(data, count * rows, self.cast.container)
            values = self.cast.restore(encoded, length, dtype, check=False)
        return values.view(count, *shape)

    def warn_if_larger(self, shapes: Sequence[Sequence[int]], dtype: torch.dtype) -> None:
        counts = Counter(map(tuple, shapes)).items()
        sent, held = (
            sum(count * way.nbytes(shape, dtype) for shape, count in counts)
            for way in (self, Encoding(None))
        )
        if sent > held:
            message = (
                f"{self.cast} sends {sent} bytes for a tensor that holds {held}, which is more"
            )
            warnings.warn(f"{message}; use smaller blocks or buckets, or longer rows", stacklevel=3)


def as_matrices(pieces: Tensor) -> Tensor:
    """A stack of pieces as one of matrices, whose rows run along the last dimension."""
    return pieces.reshape(len(pieces), math.prod(pieces.shape[1:-1]), pieces.shape[-1])


def _as_rows(x: Tensor, rows: int, dtype: torch.dtype) -> Tensor:
    """The bytes of `x` as a matrix of `dtype`. `view` alone is particular about strides."""
    return x.contiguous().as_strided((x.numel(),), (1,)).view(dtype).view(rows, -1)
