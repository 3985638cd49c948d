"""The scales of blocks, from the bits of their largest magnitudes."""

import triton
import triton.language as tl

from qat_kernels.lowering import plan
from qat_kernels.triton.numbers import (
    FP32_MAX,
    FRACTION,
    INF,
    NAN,
    bits_of,
    capped,
    constant,
    float_of,
    quotient,
)
from qat_kernels.triton.rounding import round_magnitude

_BOOST = tl.constexpr(plan.BOOST)
_E8M0_LIMIT = tl.constexpr(plan.E8M0_LIMIT)


@triton.jit
def boosted(x: tl.tensor, tensor_amax: tl.tensor, PLAN: tl.constexpr) -> tl.tensor:
    if PLAN.scale == "e4m3fn":
        x = x * tl.where(float_of(tensor_amax) < 1 / _BOOST, _BOOST, 1.0)
    return x


@triton.jit
def in_scale_units(
    x: tl.tensor, encode: tl.tensor, tensor_amax: tl.tensor, PLAN: tl.constexpr
) -> tl.tensor:
    return tl.div_rn(x, encode) if PLAN.half_scale else boosted(x, tensor_amax, PLAN) * encode


@triton.jit
def choose_scales(
    amax: tl.tensor,
    tensor_amax: tl.tensor,
    bump_from: tl.tensor,
    TARGET: tl.constexpr,
    PLAN: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """An e8m0 scale goes up where amax's fraction reaches `bump_from`; an e4m3fn one maps amax
    to `TARGET`. A block with NaN or Inf gets NaN, which then reaches each of its elements."""
    source, worst = amax, amax
    if tensor_amax is not None:
        source, worst = tensor_amax, tl.maximum(amax, tensor_amax)
    if PLAN.scale == "e4m3fn":
        encode, decode, stored = _two_level(amax, tensor_amax, TARGET, PLAN)
    elif PLAN.scale == "e8m0":
        encode, decode = power_of_two_scales(source, bump_from, PLAN.grid.emax)
    elif PLAN.scale == "fp32":
        encode = tl.where(source == 0, 1.0, quotient(PLAN.grid.largest, float_of(source)))
        decode = quotient(1.0, encode)
    elif PLAN.half_scale:
        encode = _half(source, PLAN)
        decode = encode
    else:
        encode = tl.full(amax.shape, 1.0, tl.float32)
        decode = encode
    if PLAN.scale != "e4m3fn":
        stored = decode
    if PLAN.scale != "none":
        nan = float_of(tl.full((), NAN, tl.int32))
        encode, stored = tl.where(worst >= INF, nan, encode), tl.where(worst >= INF, nan, stored)
    return encode, decode, stored


@triton.jit
def power_of_two_scales(
    amax: tl.tensor, bump_from: tl.tensor, EMAX: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    offset = 127 + EMAX
    if EMAX < 1:
        # Only here can a subnormal amax escape the clamp. As an integer, it counts units of
        # 2^-149, and converting it normalises it.
        offset = tl.where(amax <= FRACTION, offset + 149, offset)
        amax = tl.where(amax <= FRACTION, bits_of(amax.to(tl.float32)), amax)
    shared = (amax >> 23) + ((amax & FRACTION) >= bump_from).to(tl.int32) - offset
    shared = tl.minimum(tl.maximum(shared, -_E8M0_LIMIT), _E8M0_LIMIT)
    encode = tl.maximum((127 - shared) << 23, 1 << 22)
    return float_of(encode), float_of(tl.maximum((127 + shared) << 23, 1 << 22))


@triton.jit
def e8m0_value(codes: tl.tensor) -> tl.tensor:
    return float_of(tl.where(codes == 255, NAN, tl.maximum(codes << 23, 1 << 22)))


@triton.jit
def _half(amax: tl.tensor, PLAN: tl.constexpr) -> tl.tensor:
    GRID: tl.constexpr = PLAN.scale_grid
    wanted = tl.div_rn(float_of(amax), constant(PLAN.grid.largest))
    wanted = tl.minimum(tl.maximum(wanted, constant(PLAN.least_scale)), constant(GRID.largest))
    return round_magnitude(wanted, constant(0.0), GRID)


@triton.jit
def _two_level(
    amax: tl.tensor, tensor_amax: tl.tensor, TARGET: tl.constexpr, PLAN: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    GRID: tl.constexpr = PLAN.scale_grid
    TOP: tl.constexpr = GRID.largest * PLAN.target
    tensor_scale = quotient(TOP, _peak(tensor_amax, PLAN))
    wanted = boosted(float_of(amax), tensor_amax, PLAN) * (tensor_scale * constant(1 / TARGET))
    stored = round_magnitude(capped(wanted, constant(GRID.largest)), None, GRID)
    encode = quotient(1.0, stored * quotient(1.0, tensor_scale))
    return encode, two_level_decode(stored, tensor_amax, PLAN), stored


@triton.jit
def _peak(tensor_amax: tl.tensor, PLAN: tl.constexpr) -> tl.tensor:
    """The amax that maps to the largest product of scale and element."""
    TOP: tl.constexpr = PLAN.scale_grid.largest * PLAN.target
    return tl.where(tensor_amax == 0, TOP, boosted(float_of(tensor_amax), tensor_amax, PLAN))


@triton.jit
def two_level_decode(stored: tl.tensor, tensor_amax: tl.tensor, PLAN: tl.constexpr) -> tl.tensor:
    """What an element is multiplied by, given the magnitude of its block's e4m3fn scale."""
    TOP: tl.constexpr = PLAN.scale_grid.largest * PLAN.target
    peak = _peak(tensor_amax, PLAN)
    decode = (stored * peak) * constant(1 / TOP)
    decode = tl.where(decode > FP32_MAX, stored * (peak * constant(1 / TOP)), decode)
    decode = decode * tl.where(float_of(tensor_amax) < 1 / _BOOST, 1 / _BOOST, 1.0)
    return capped(decode, constant(FP32_MAX))
