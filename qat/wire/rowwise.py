"""FBGEMM's FP8 rowwise formats, plain and padded."""

from dataclasses import dataclass

import torch
from torch import Tensor

from qat.wire.codec import Codec, padded_groups
from qat_kernels import Cast, Format, Packed, pack
from qat_kernels.checks import integer
from qat_kernels.packed import reinterpreted

# By `forward`. FBGEMM never writes the top exponent, but it reads those codes as numbers.
_WRITTEN = {True: Cast(Format(4, 3, 15, "ieee")), False: Cast(Format(5, 2, 31, "ieee"))}
_READ = {True: Cast(Format(4, 3, 15)), False: Cast(Format(5, 2, 31))}
_EPSILON = 1e-20
_TRAILER = 8


@dataclass(frozen=True)
class _Rowwise(Codec):
    """Buckets of codes, each followed by the fp32 number that it was multiplied by, and a word."""

    forward: bool = True

    def __post_init__(self) -> None:
        if not isinstance(self.forward, bool):
            raise TypeError(f"forward must be True or False; got {self.forward!r}")
        super().__post_init__()

    def _write(self, groups: Tensor, words: Tensor) -> Tensor:
        cast = _WRITTEN[self.forward]
        amax = torch.linalg.vector_norm(groups, torch.inf, dim=2, keepdim=True)
        scales = torch.full_like(amax, cast.format.max) / (amax + _EPSILON)
        scales = torch.where(amax.isfinite(), scales, torch.nan)
        codes = pack((groups * scales).nan_to_num_(0), cast).codes.view(groups.shape)
        trailers = torch.stack(
            [scales[..., 0].view(torch.int32), words.expand(groups.shape[:2])], 2
        )
        return torch.cat([codes, trailers.view(torch.uint8)], 2)

    def _read(self, buckets: Tensor) -> tuple[Tensor, Tensor]:
        """The values and the word of each bucket."""
        codes, trailers = buckets[..., :-_TRAILER], buckets[..., -_TRAILER:]
        scales, words = reinterpreted(trailers, torch.int32).view(*buckets.shape[:2], 2).unbind(2)
        scales = scales.view(torch.float32)
        if (scales < 0).any():
            raise ValueError(
                f"the buffer holds a negative scale: it is damaged, or was not written by {self}"
            )
        packed = Packed.from_bytes(
            codes.reshape(-1), _READ[self.forward], codes.shape, torch.float32
        )
        return packed.unpack().div_(scales[..., None]), words


@dataclass(frozen=True)
class FP8Rowwise(_Rowwise):
    """FBGEMM's FP8 format with one scale for each row.

    Args:
        forward: True for the format of activations, with four exponent bits and three mantissa
            bits; False for that of gradients, with five and two.
    """

    name = "fp8_rowwise"

    def encoded_width(self, length: int) -> int:
        return length + -length % 4 + _TRAILER

    def _encode(self, rows: Tensor, seed: Tensor | None) -> Tensor:
        groups = padded_groups(rows, self.encoded_width(rows.shape[1]) - _TRAILER)
        return self._write(groups, rows.new_zeros((), dtype=torch.int32))

    def _decode(self, rows: Tensor) -> Tensor:
        if rows.shape[1] < _TRAILER or rows.shape[1] % 4:
            raise ValueError(
                f"a row must be a multiple of 4 bytes, and at least {_TRAILER}; got {rows.shape[1]}"
            )
        values, words = self._read(rows[:, None])
        if words.any():
            raise ValueError(
                "a row does not end in four zero bytes: the buffer is cut short or damaged"
            )
        return values[:, 0]


@dataclass(frozen=True)
class PaddedFP8Rowwise(_Rowwise):
    """FBGEMM's FP8 format with one scale for each bucket of values.

    Args:
        forward: True for the format of activations, with four exponent bits and three mantissa
            bits; False for that of gradients, with five and two.
        row_dim: The codes in a bucket, a multiple of 4.
    """

    name = "padded_fp8_rowwise"
    row_dim: int = 256

    def __post_init__(self) -> None:
        if integer("row_dim", self.row_dim, 4, 2**30) % 4:
            raise ValueError(f"row_dim must be a multiple of 4; got {self.row_dim}")
        super().__post_init__()

    def encoded_width(self, length: int) -> int:
        return -(-length // self.row_dim) * (self.row_dim + _TRAILER)

    def _encode(self, rows: Tensor, seed: Tensor | None) -> Tensor:
        groups, padding = padded_groups(rows, self.row_dim), -rows.shape[1] % self.row_dim
        # The last word counts the padding. The others count down to it, from one further off
        # where several rows fill their buckets exactly, as FBGEMM's do.
        words = torch.arange(1 - groups.shape[1], 1, dtype=torch.int32, device=rows.device)
        words -= int(len(rows) > 1 and padding == 0)
        words[-1:].fill_(padding)
        return self._write(groups, words)

    def _decode(self, rows: Tensor) -> Tensor:
        values, words = self._read(self._split(rows, self.row_dim + _TRAILER, "buckets"))
        if words.numel() == 0:
            return values.flatten(1)
        padding = words.clamp(min=0)
        # A count can point one bucket past the end in a whole buffer, but the last is never one.
        remaining = torch.arange(words.shape[1], 0, -1, device=rows.device)
        cut_short = (words < -remaining).any() | (words[:, -1] < 0).any()
        if cut_short | (padding >= self.row_dim).any() | (padding != padding[0]).any():
            raise ValueError(
                "the pad words do not fit: the buffer is cut short, damaged, or was not "
                f"written by {self}"
            )
        if not padding[0, :-1].any():
            return values.flatten(1)[:, : values[0].numel() - int(padding[0, -1])].contiguous()
        return values[
            :, torch.arange(self.row_dim, device=rows.device) < self.row_dim - padding[0, :, None]
        ]
