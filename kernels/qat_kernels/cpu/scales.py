"""The scales of a row of blocks, from the bits of their largest magnitudes."""

import numpy as np
from numba import float32, int32

from qat_kernels.cpu.intrinsics import bits_of, float_of
from qat_kernels.cpu.job import E4M3_SCALE, E8M0_SCALE, NO_SCALE, Pointer, Struct
from qat_kernels.cpu.memory import INF, NAN
from qat_kernels.cpu.rounding import round_magnitude
from qat_kernels.cpu.runtime import inlined, routine
from qat_kernels.lowering.plan import BOOST, E8M0_LIMIT, FP32_MAX, SCALE_GRID

FRACTION = 0x7FFFFF
_SCALE_LARGEST = SCALE_GRID.largest
_SCALE_GRID = (
    *map(
        np.int32,
        ((SCALE_GRID.low + 127) << 23, (SCALE_GRID.high + 127) << 23, SCALE_GRID.reciprocal),
    ),
    *map(np.float32, (SCALE_GRID.step, 2.0**-SCALE_GRID.headroom)),
)


@inlined
def boost_of(job: Struct) -> float:
    return _boost(job.tensor_amax) if job.scale == E4M3_SCALE else float32(1)


@inlined
def _boost(amax: int) -> float:
    return float32(BOOST) if float_of(amax) < float32(1 / BOOST) else float32(1)


@routine
def choose_scales(
    job: Struct,
    count: int,
    amax: Pointer,
    bump_from: Pointer,
    target: float,
    encode: Pointer,
    decode: Pointer,
    stored: Pointer,
) -> None:
    """An e8m0 scale goes up where amax's fraction reaches `bump_from`; an e4m3fn one maps amax
    to `target`. A block with NaN or Inf gets NaN, which then reaches each of its elements."""
    given = int32(job.tensor_amax)
    if job.scale == NO_SCALE:
        encode[0] = decode[0] = 1
        return
    if job.scale == E4M3_SCALE:
        _two_level(job, count, amax, target, encode, decode, stored)
    elif job.scale == E8M0_SCALE:
        emax = job.emax
        for i in range(count):
            shared = _shared_exponent(amax[i] if given < 0 else given, emax, bump_from[i])
            encode[i], decode[i] = _power_of_two(-shared), _power_of_two(shared)
    else:
        largest = job.largest
        for i in range(count):
            value = float_of(amax[i] if given < 0 else given)
            scale = float32(1) if value == float32(0) else _quotient(largest, value)
            encode[i], decode[i] = scale, _quotient(float32(1), scale)
    kept = stored if job.scale == E4M3_SCALE else decode
    for i in range(count):
        poisoned = max(amax[i], given) >= int32(INF)
        encode[i] = float_of(NAN) if poisoned else encode[i]
        stored[i] = float_of(NAN) if poisoned else kept[i]
        decode[i] = float_of(NAN) if poisoned else decode[i]


@inlined
def _shared_exponent(amax: int, emax: int, bump_from: int) -> int:
    subnormal = amax <= int32(FRACTION)
    # As an integer, a subnormal counts units of 2^-149; converting it normalises it.
    bits = bits_of(float32(amax)) if subnormal else amax
    exponent = int32((bits >> 23) - (127 + 149 if subnormal else 127))
    shared = int32(exponent - emax + (int32(bits & FRACTION) >= bump_from))
    return min(max(shared, int32(-E8M0_LIMIT)), int32(E8M0_LIMIT))


@inlined
def _power_of_two(exponent: int) -> float:
    return float_of(max(int32((exponent + 127) << 23), int32(1 << 22)))


@inlined
def _capped(value: float, cap: float) -> float:
    return float32(cap) if value > float32(cap) else value


@inlined
def _quotient(numerator: float, denominator: float) -> float:
    return _capped(numerator / denominator, FP32_MAX)


@inlined
def _two_level(
    job: Struct,
    count: int,
    amax: Pointer,
    target: float,
    encode: Pointer,
    decode: Pointer,
    kept: Pointer,
) -> None:
    one = float32(1)
    top, boost, tensor_amax = tensor_level(job, job.tensor_amax)
    tensor_scale = _quotient(top, tensor_amax)
    per_amax, inverse = tensor_scale * (one / target), _quotient(one, tensor_scale)
    per_top, unboost = one / top, one / boost
    for i in range(count):
        wanted = _capped((float_of(amax[i]) * boost) * per_amax, _SCALE_LARGEST)
        stored = round_magnitude(wanted, _SCALE_GRID, False, one)
        encode[i], kept[i] = _quotient(one, stored * inverse), stored
        decode[i] = two_level_decode(stored, tensor_amax, per_top, unboost)


@inlined
def tensor_level(job: Struct, amax: int) -> tuple[float, float, float]:
    """The largest product of scale and element, the boost, and the amax that maps to it."""
    top, boost = float32(_SCALE_LARGEST) * job.target, _boost(amax)
    return top, boost, top if amax == 0 else float_of(amax) * boost


@inlined
def two_level_decode(stored: float, peak: float, per_top: float, unboost: float) -> float:
    """What an element is multiplied by, given the magnitude of its block's e4m3fn scale."""
    scale = (stored * peak) * per_top
    scale = stored * (peak * per_top) if scale > float32(FP32_MAX) else scale
    return _capped(scale * unboost, FP32_MAX)
