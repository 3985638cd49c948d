"""Rounding values to a format's grid, with no loads or stores.

Each magnitude is divided by the power of two that gives the grid a constant step, and is then
rounded by adding and subtracting a constant whose last place is that step.
"""

import triton
import triton.language as tl

from qat_kernels.triton.numbers import FP32_MAX, INF, NAN, SIGN, bits_of, capped, constant, float_of


@triton.jit
def round_magnitude(
    magnitude: tl.tensor, threshold: tl.tensor, GRID: tl.constexpr, NOISE: tl.constexpr = False
) -> tl.tensor:
    """Round to nearest even or, given a `threshold`, away from zero where the excess tops it."""
    step = constant(GRID.step)
    magic = constant(GRID.step * 1.5 * 2**23)
    binade = tl.full((), (GRID.low + 127) << 23, tl.int32)
    if GRID.low != GRID.high:
        binade = tl.maximum(bits_of(magnitude) & INF, binade)
    normalised = magnitude * float_of(-binade + GRID.reciprocal)
    if threshold is None:
        rounded = (normalised + magic) - magic
    elif NOISE and GRID.bits <= 8:
        # Noise has 17 bits and the value at most 7 above them, so the ceiling of this is exact.
        lowered = normalised - threshold
        nearest = (lowered + magic) - magic
        rounded = tl.where(nearest < lowered, nearest + step, nearest)
    else:
        # A value on the grid may land a whole step low; every threshold then lifts it back.
        below = ((normalised - 0.5 * step) + magic) - magic
        rounded = tl.where(normalised - below > threshold, below + step, below)
    return (rounded * 0.5 if GRID.headroom else rounded) * float_of(binade)


@triton.jit
def round_scaled(
    scaled: tl.tensor,
    decode: tl.tensor,
    threshold: tl.tensor,
    fits: tl.tensor,
    PLAN: tl.constexpr,
) -> tl.tensor:
    """round(scaled), times any `decode`. A block that `fits` its scale always saturates."""
    GRID: tl.constexpr = PLAN.grid
    largest, limit = constant(GRID.largest), constant(PLAN.limit)
    # A larger value would overflow just the same, and Inf has no binade to round in.
    beyond = constant(FP32_MAX if GRID.emax == 127 else 2.0 ** (GRID.emax + 1))
    magnitude = capped(tl.abs(scaled), largest if PLAN.overflow == "saturate" else beyond)
    if PLAN.rounding == "nearest_even" or PLAN.rounding == "nearest_away":
        rounded = round_magnitude(_ties_broken(magnitude, PLAN), None, GRID)
    else:
        rounded = round_magnitude(magnitude, threshold, GRID, PLAN.rounding == "stochastic")
    if PLAN.overflow != "saturate":
        past = rounded > largest
        if GRID.emax == 127:
            past = past | (tl.abs(scaled) > magnitude)
        special = float_of(tl.full((), INF if PLAN.overflow == "inf" else NAN, tl.int32))
        rounded = tl.where(past, tl.where(fits, largest, special), rounded)
        limit = tl.where(rounded > largest, rounded, limit)  # an Inf stays one
    sign = bits_of(scaled) & SIGN
    if not GRID.signed_zero:
        sign = tl.where(rounded == 0, 0, sign)
    if decode is not None:
        rounded = capped(rounded * decode, limit)
    return float_of(bits_of(rounded) | sign)


@triton.jit
def nearest_codes(scaled: tl.tensor, PLAN: tl.constexpr) -> tl.tensor:
    """The codes of finite values in a narrow float format that saturates, in one addition.

    The constant's last place is the step of the value's binade, and its own last places hold the
    exponent's share of the code. So the last places of the sum are the code.
    """
    GRID: tl.constexpr = PLAN.grid
    SIGN_BIT: tl.constexpr = 1 << (GRID.bits - 1)
    OFFSET: tl.constexpr = ((23 - GRID.precision) << 23) - ((GRID.low + 127) << GRID.precision)
    magnitude = _ties_broken(tl.minimum(tl.abs(scaled), constant(GRID.largest)), PLAN)
    exponent = tl.maximum(bits_of(magnitude), GRID.normal) >> 23
    magic = float_of(exponent * ((1 << 23) + (1 << GRID.precision)) + OFFSET)
    sign = (bits_of(scaled) >> (32 - GRID.bits)) & SIGN_BIT
    return bits_of(magnitude + magic) & (SIGN_BIT - 1) | sign


@triton.jit
def _ties_broken(magnitude: tl.tensor, PLAN: tl.constexpr) -> tl.tensor:
    """A tie has its last bit clear, so setting that bit sends ties, and nothing else, upward."""
    if PLAN.rounding == "nearest_away":
        magnitude = float_of(bits_of(magnitude) | 1)
    return magnitude


@triton.jit
def directed_threshold(x: tl.tensor, PLAN: tl.constexpr) -> tl.tensor:
    """The threshold of a rounding mode that depends on the sign alone."""
    if PLAN.away_thresholds[0] == PLAN.away_thresholds[1]:
        threshold = constant(PLAN.away_thresholds[0])
    else:
        threshold = tl.where(x < 0, PLAN.away_thresholds[1], PLAN.away_thresholds[0])
    return threshold
