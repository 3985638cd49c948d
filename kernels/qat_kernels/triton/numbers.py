"""Bit-level helpers, and the conversions between a tensor's dtype and fp32."""

import triton
import triton.language as tl

from qat_kernels.lowering import plan

# Read once, as Triton reads it when each kernel is defined.
INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)

SIGN = tl.constexpr(-0x80000000)
MAGNITUDE = tl.constexpr(0x7FFFFFFF)
FRACTION = tl.constexpr(0x7FFFFF)
INF = tl.constexpr(0x7F800000)
NAN = tl.constexpr(0x7FC00000)
FP32_MAX = tl.constexpr(plan.FP32_MAX)


@triton.jit
def bits_of(value: tl.tensor) -> tl.tensor:
    return value.to(tl.int32, bitcast=True)


@triton.jit
def float_of(bits: tl.tensor) -> tl.tensor:
    return tl.cast(bits, tl.float32, bitcast=True)


@triton.jit
def constant(value: tl.constexpr) -> tl.tensor:
    """A number as fp32. Left alone, Triton makes some constants fp64."""
    return tl.full((), value, tl.float32)


@triton.jit
def capped(value: tl.tensor, cap: tl.tensor) -> tl.tensor:
    return tl.minimum(value, cap, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def quotient(numerator: tl.constexpr, denominator: tl.tensor) -> tl.tensor:
    """A correctly rounded, finite quotient. On NVIDIA, `/` is approximate."""
    full = tl.full(denominator.shape, numerator, tl.float32)
    return capped(tl.div_rn(full, denominator), constant(FP32_MAX))


@triton.jit
def load_fp32(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Masked places read as zero, which changes no maximum and no error."""
    return widened(tl.load(pointers, mask, other=0.0))


@triton.jit
def widened(stored: tl.tensor) -> tl.tensor:
    if stored.dtype == tl.bfloat16:
        # The interpreter's own conversion gets subnormals wrong.
        values = float_of(stored.to(tl.int16, bitcast=True).to(tl.int32) << 16)
    else:
        values = stored.to(tl.float32)
    return values


@triton.jit
def narrowed(values: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Round to `DTYPE`, ties to even."""
    if INTERPRETED:
        values = tl.where(values == values, values, float_of(tl.full((), NAN, tl.int32)))
    if INTERPRETED and tl.bfloat16 == DTYPE:
        # The interpreter truncates, where hardware rounds.
        bits = bits_of(values)
        halves = ((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16).to(tl.int16)
        stored = halves.to(tl.bfloat16, bitcast=True)
    else:
        stored = values.to(DTYPE)
    return stored


@triton.jit
def store_rounded(pointers: tl.tensor, values: tl.tensor, mask: tl.tensor) -> None:
    tl.store(pointers, narrowed(values, pointers.dtype.element_ty), mask)
