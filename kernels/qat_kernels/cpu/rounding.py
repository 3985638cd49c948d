"""Rounding vectors to a format's grid, by adding and subtracting a constant whose last place is
the grid's step."""

import math

from qat_kernels.cpu.memory import INF, SIGN
from qat_kernels.cpu.vectors import F32, I32, Value, constant, maximum, minimum, where
from qat_kernels.lowering.plan import FP32_MAX, Grid, Plan


def binade_of(magnitude: Value, grid: Grid) -> Value:
    """The bits of the power of two that sets the grid's step at `magnitude`."""
    lowest = constant((grid.low + 127) << 23, I32)
    return lowest if grid.low == grid.high else maximum(magnitude.view(I32) & INF, lowest)


def magic_for(binade: Value, grid: Grid) -> Value:
    return (binade + ((23 - grid.precision) << 23)).view(F32)


def past_ties(magnitude: Value) -> Value:
    """The last bit of a tie is clear, so setting it makes ties, and nothing else, round up."""
    return (magnitude.view(I32) | 1).view(F32)


def round_magnitude(magnitude: Value, grid: Grid, threshold: Value | None = None) -> Value:
    """Round to nearest even or, given a `threshold`, away from zero where the excess tops it."""
    binade = binade_of(magnitude, grid)
    if threshold is None and grid.emax < 64:
        magic = magic_for(binade, grid)
        return (magnitude + magic) - magic
    # Divided by its binade, each value has the same step, and no constant overflows.
    normalised, step = magnitude * (grid.reciprocal - binade).view(F32), grid.step
    shift = step * 1.5 * 2**23
    if threshold is None:
        rounded = (normalised + shift) - shift
    else:
        # A value on the grid may land a whole step low; every threshold then lifts it back.
        below = ((normalised - 0.5 * step) + shift) - shift
        rounded = where(normalised - below > threshold, below + step, below)
    return (rounded * 0.5 if grid.headroom else rounded) * binade.view(F32)


def round_scaled(
    scaled: Value, plan: Plan, noise: Value | None = None, fits: Value | None = None
) -> Value:
    """The magnitude that `scaled` has on the grid. Where it `fits` its scale, it saturates."""
    grid, saturates = plan.grid, plan.overflow == "saturate"
    # A larger value would overflow just the same, and Inf has no binade to round in.
    beyond = FP32_MAX if grid.emax == 127 else 2.0 ** (grid.emax + 1)
    magnitude = minimum(grid.largest if saturates else beyond, abs(scaled))
    if plan.rounding == "nearest_even":
        rounded = round_magnitude(magnitude, grid)
    elif plan.rounding == "nearest_away" and grid.emax < 64:
        rounded = round_magnitude(past_ties(magnitude), grid)
    elif plan.rounding == "stochastic":
        rounded = round_magnitude(magnitude, grid, noise)
    else:
        positive, negative = (constant(each, F32) for each in plan.away_thresholds)
        rounded = round_magnitude(magnitude, grid, where(scaled < 0, negative, positive))
    if saturates:
        return rounded
    past = rounded > grid.largest
    if grid.emax == 127:
        past = past | (abs(scaled) > magnitude)
    special = constant(math.inf if plan.overflow == "inf" else math.nan, F32)
    return where(past, special if fits is None else where(fits, grid.largest, special), rounded)


def sign_of(scaled: Value, rounded: Value, grid: Grid) -> Value:
    """The sign bit that the result has, which for zero depends on the format."""
    sign = scaled.view(I32) & SIGN
    return sign if grid.signed_zero else where(rounded == 0, 0, sign)


def limited(restored: Value, magnitude: Value, plan: Plan, may_be_inf: bool) -> Value:
    """A `magnitude` that was scaled back, held within the dtype unless it was Inf already."""
    if plan.limit == math.inf:
        return restored
    capped = minimum(plan.limit, restored)
    return where(magnitude == math.inf, restored, capped) if may_be_inf else capped


def signed(magnitude: Value, sign: Value) -> Value:
    return (magnitude.view(I32) | sign).view(F32)


def rescaled(scaled: Value, rounded: Value, decode: Value | None, plan: Plan) -> Value:
    """The result of a cast, from what `round_scaled` made of `scaled`."""
    restored = rounded if decode is None else rounded * decode
    restored = limited(restored, rounded, plan, plan.overflow == "inf")
    return signed(restored, sign_of(scaled, rounded, plan.grid))
