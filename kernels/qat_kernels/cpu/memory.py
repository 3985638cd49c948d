"""Moving vectors between a tensor's dtype and fp32."""

from typing import Literal, NamedTuple, TypeAlias

import torch

from qat_kernels.cpu import runtime
from qat_kernels.cpu.vectors import (
    F16,
    F32,
    I16,
    I32,
    LANES,
    Pointer,
    Value,
    minimum,
    where,
    x86_bf16,
)

SIGN = 0x80000000
MAGNITUDE = 0x7FFFFFFF
FRACTION = 0x7FFFFF
INF = 0x7F800000
NAN = 0x7FC00000
# fp32's exponent bias less fp16's, and fp16's smallest normal number, as fp32 bits.
_REBIAS = 112 << 23
_FP16_NORMAL = 113 << 23

# What shortens the rounding to bf16: that the values are bf16 already, or that none is subnormal.
Known: TypeAlias = Literal["exact", "normal"] | None


class Elements(NamedTuple):
    """Memory that holds values of `dtype`. The pointer is to integers of that size."""

    pointer: Pointer
    dtype: torch.dtype

    @classmethod
    def at(cls, address: Value, dtype: torch.dtype) -> "Elements":
        return cls(Pointer(address, I32 if dtype == torch.float32 else I16), dtype)

    def load(self, index: Value, count: Value | None) -> Value:
        """A vector as fp32. Lanes past `count` are zero, which changes no maximum and no error."""
        return widened((self.pointer + index).load(count), self.dtype)

    def magnitudes(self, index: Value, count: Value | None, lanes: int = LANES) -> Value:
        """Bits less their sign. They compare as magnitudes do, and their maximum keeps NaN."""
        mask = MAGNITUDE if self.dtype == torch.float32 else 0x7FFF
        return (self.pointer + index).load(count, lanes) & mask

    def store(self, index: Value, count: Value | None, values: Value, known: Known = None) -> None:
        """Round to the dtype."""
        (self.pointer + index).store(narrowed(values, self.dtype, known), count)


def widened(bits: Value, dtype: torch.dtype) -> Value:
    """The fp32 values that the bits of `dtype` stand for."""
    if dtype == torch.float32:
        return bits.view(F32)
    if dtype == torch.bfloat16:
        return (bits.to(I32) << 16).view(F32)
    return bits.view(F16).to(F32) if runtime.converts_fp16() else _from_fp16(bits.to(I32))


def narrowed(values: Value, dtype: torch.dtype, known: Known = None) -> Value:
    """The bits in `dtype`, with ties to even. For bf16, the low 16 bits of a NaN must be zero."""
    bits = values.view(I32)
    if dtype == torch.float32:
        return bits
    if dtype == torch.bfloat16:
        if known == "normal" and runtime.has_feature("avx512bf16"):
            return x86_bf16(values)
        return (bits >> 16 if known == "exact" else _shifted_to_nearest(bits, 16)).to(I16)
    return values.to(F16).view(I16) if runtime.converts_fp16() else _to_fp16(bits).to(I16)


def _shifted_to_nearest(bits: Value, shift: int) -> Value:
    below_half = bits + ((1 << shift - 1) - 1)
    return where((bits & 1 << shift) != 0, below_half + 1, below_half) >> shift


def _from_fp16(half: Value) -> Value:
    magnitude = half & 0x7FFF
    bits = (magnitude << 13) + _REBIAS
    bits = where(magnitude >= 0x7C00, bits | INF, bits)
    bits = where(magnitude < 0x400, (magnitude.to(F32) * 2.0**-24).view(I32), bits)
    return (bits | (half << 16) & SIGN).view(F32)


def _to_fp16(bits: Value) -> Value:
    magnitude = bits & MAGNITUDE
    half = minimum(_shifted_to_nearest(magnitude - _REBIAS, 13), 0x7C00)
    # Next to 0.5, fp32 values lie as far apart as fp16's subnormals.
    subnormal = (magnitude.view(F32) + 0.5).view(I32) - (126 << 23)
    half = where(magnitude > INF, 0x7E00, where(magnitude < _FP16_NORMAL, subnormal, half))
    return half | (bits >> 16) & 0x8000
