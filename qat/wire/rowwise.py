"""FBGEMM's FP8 rowwise formats, plain and padded."""

from dataclasses import dataclass

import torch
from torch import Tensor

from qat.wire.codec import Codec
from qat_kernels.checks import integer
from qat_kernels.lowering.wire import FP8_TRAILER, WireFormat
from qat_kernels.packed import reinterpreted


@dataclass(frozen=True)
class _Rowwise(Codec):
    """Buckets of codes, each followed by the fp32 number that it was multiplied by, and a word."""

    forward: bool = True

    def __post_init__(self) -> None:
        if not isinstance(self.forward, bool):
            raise TypeError(f"forward must be True or False; got {self.forward!r}")
        super().__post_init__()

    def _wire_format(self) -> WireFormat:
        return WireFormat(self.name, 0, "forward" if self.forward else "backward")

    def _checked_words(self, data: Tensor, count: int, size: int) -> Tensor:
        """The word of each bucket, as [rows, buckets], if the scales are sound."""
        trailers = data.unflatten(-1, (count, size))[..., -FP8_TRAILER:]
        pairs = reinterpreted(trailers, torch.int32).view(data.shape[:-1].numel(), count, 2)
        if (pairs.view(torch.float32)[..., 0] < 0).any():
            raise ValueError(
                f"the buffer holds a negative scale: it is damaged, or was not written by {self}"
            )
        return pairs[..., 1]


@dataclass(frozen=True)
class FP8Rowwise(_Rowwise):
    """FBGEMM's FP8 format with one scale for each row.

    Args:
        forward: True for the format of activations, with four exponent bits and three mantissa
            bits; False for that of gradients, with five and two.
    """

    name = "fp8_rowwise"

    def _checked_length(self, data: Tensor) -> tuple[int, Tensor | None]:
        width = data.shape[-1]
        if width < FP8_TRAILER or width % 4:
            raise ValueError(
                f"a row must be a multiple of 4 bytes, and at least {FP8_TRAILER}; got {width}"
            )
        if self._checked_words(data, 1, width).any():
            raise ValueError(
                "a row does not end in four zero bytes: the buffer is cut short or damaged"
            )
        return width - FP8_TRAILER, None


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

    def _wire_format(self) -> WireFormat:
        return super()._wire_format()._replace(group=self.row_dim)

    def _checked_length(self, data: Tensor) -> tuple[int, Tensor | None]:
        size = self.row_dim + FP8_TRAILER
        count = self._count(data, size, "buckets")
        words, length = self._checked_words(data, count, size), count * self.row_dim
        if words.numel() == 0:
            return length, None
        padding = words.clamp(min=0)
        # A count can point one bucket past the end in a whole buffer, but the last is never one.
        remaining = torch.arange(count, 0, -1, device=data.device)
        cut_short = (words < -remaining).any() | (words[:, -1] < 0).any()
        if cut_short | (padding >= self.row_dim).any() | (padding != padding[0]).any():
            raise ValueError(
                "the pad words do not fit: the buffer is cut short, damaged, or was not "
                f"written by {self}"
            )
        if not padding[0, :-1].any():
            return length - int(padding[0, -1]), None
        places = torch.arange(self.row_dim, device=data.device)
        return length, (places < self.row_dim - padding[0, :, None]).flatten()
