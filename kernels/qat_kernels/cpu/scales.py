"""The scales of blocks, from the bits of their largest magnitudes."""

import math
from typing import NamedTuple

from qat_kernels.cpu.memory import FRACTION, INF
from qat_kernels.cpu.rounding import round_magnitude
from qat_kernels.cpu.vectors import F32, I32, Operand, Value, constant, maximum, minimum, where
from qat_kernels.lowering.plan import BOOST, E8M0_LIMIT, FP32_MAX, SCALE_GRID, Plan


class Scales(NamedTuple):
    """x becomes round((x * boost) * encode) * decode. Packing keeps `stored`.

    Under a 16-bit scale, x is divided by `encode` instead.
    """

    encode: Value
    decode: Value
    stored: Value


def boost_of(tensor_amax: Value) -> Value:
    return where(tensor_amax.view(F32) < 1 / BOOST, constant(BOOST, F32), 1)


def choose_scales(
    amax: Value, tensor_amax: Value | None, bump_from: Operand, target: float, plan: Plan
) -> Scales:
    """An e8m0 scale goes up where amax's fraction reaches `bump_from`; an e4m3fn one maps amax
    to `target`. A block with NaN or Inf gets NaN, which then reaches each of its elements."""
    source = amax if tensor_amax is None else tensor_amax
    if plan.scale == "e4m3fn":
        scales = _two_level(amax, source, target, plan)
    elif plan.scale == "e8m0":
        scales = e8m0_scales(source, bump_from, plan.grid.emax, E8M0_LIMIT)
    elif plan.half_scale:
        scales = _half(source, plan)
    else:
        encode = where(source == 0, 1, _quotient(plan.grid.largest, source.view(F32)))
        scales = Scales(encode, decode := _quotient(1, encode), decode)
    return poisoned(scales, maximum(amax, source))


def poisoned(scales: Scales, amax: Value) -> Scales:
    return Scales(*(where(amax >= INF, math.nan, part) for part in scales))


def e8m0_scales(amax: Value, bump_from: Operand, emax: int, highest: int) -> Scales:
    offset = constant(127 + emax, I32)
    if emax < 1:
        # Only here can a subnormal amax escape the clamp. As an integer, it counts units of
        # 2^-149, and converting it normalises it.
        offset = where(amax <= FRACTION, offset + 149, offset)
        amax = where(amax <= FRACTION, amax.to(F32).view(I32), amax)
    shared = (amax >> 23) + ((amax & FRACTION) >= bump_from).to(I32) - offset
    shared = minimum(maximum(shared, -E8M0_LIMIT), highest)
    return Scales(power_of_two(0 - shared), decode := power_of_two(shared), decode)


def power_of_two(exponent: Value) -> Value:
    return maximum((exponent + 127) << 23, 1 << 22).view(F32)


def e8m0_value(stored: Value) -> Value:
    """The scale that each stored byte stands for."""
    return where(stored == 255, math.nan, power_of_two(stored.to(I32) - E8M0_LIMIT))


def two_level_decode(stored: Value, tensor_amax: Value, plan: Plan) -> Value:
    """What an element is multiplied by, given its block's e4m3fn scale."""
    top, boost, peak = _tensor_level(tensor_amax, plan)
    decode = (stored * peak) * (1 / top)
    decode = where(decode > FP32_MAX, stored * (peak * (1 / top)), decode)
    return minimum(FP32_MAX, decode * (1 / boost))


def _half(amax: Value, plan: Plan) -> Scales:
    wanted = maximum(plan.least_scale, amax.view(F32) / plan.grid.largest)
    wanted = minimum(plan.scale_grid.largest, wanted)
    stored = round_magnitude(wanted, plan.scale_grid, threshold=constant(0, F32))
    return Scales(stored, stored, stored)


def _two_level(amax: Value, tensor_amax: Value, target: float, plan: Plan) -> Scales:
    top, boost, peak = _tensor_level(tensor_amax, plan)
    overall = _quotient(top, peak)
    wanted = (amax.view(F32) * boost) * (overall * (1 / target))
    stored = round_magnitude(minimum(SCALE_GRID.largest, wanted), SCALE_GRID)
    encode = _quotient(1, stored * _quotient(1, overall))
    return Scales(encode, two_level_decode(stored, tensor_amax, plan), stored)


def _tensor_level(tensor_amax: Value, plan: Plan) -> tuple[float, Value, Value]:
    """The largest product of scale and element, the boost, and the amax that maps to it."""
    top, boost = SCALE_GRID.largest * plan.target, boost_of(tensor_amax)
    return top, boost, where(tensor_amax == 0, top, tensor_amax.view(F32) * boost)


def _quotient(numerator: float, denominator: Value) -> Value:
    return minimum(FP32_MAX, numerator / denominator)
