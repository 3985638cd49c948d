"""Rounding a buffer of values to a format's grid.

Each magnitude is divided by the power of two that gives the grid a constant step, and is then
rounded by adding and subtracting a constant whose last place is that step. Every intermediate
is cut back to 32 bits, since Numba would widen it and halve the vector width.
"""

from typing import Any

from numba import float32, int32

from qat_kernels.cpu.intrinsics import bits_of, float_of
from qat_kernels.cpu.job import Pointer, Struct
from qat_kernels.cpu.memory import INF, SIGN
from qat_kernels.cpu.runtime import inlined, routine


@inlined
def _to_last_place(value: float, magic: float) -> float:
    return (value + magic) - magic


@inlined
def round_magnitude(
    magnitude: float, grid: tuple[Any, ...], directed: bool, threshold: float
) -> float:
    """Round to nearest even or, if `directed`, away from zero where the excess tops `threshold`.

    `grid` holds the bounds of the exponent bits, then `Grid`'s reciprocal, step and 2^-headroom.
    """
    low, high, reciprocal, step, lowering = grid
    binade = min(max(int32(bits_of(magnitude) & INF), low), high)
    normalised, magic = magnitude * float_of(reciprocal - binade), step * float32(1.5 * 2**23)
    rounded = _to_last_place(normalised, magic)
    if directed:
        # A value on the grid may land a whole step low; every threshold then lifts it back.
        rounded = _to_last_place(normalised - float32(0.5) * step, magic)
        rounded += step if normalised - rounded > threshold else float32(0)
    return (rounded * lowering) * float_of(binade)


@routine
def round_nearest_saturating(
    job: Struct, count: int, values: Pointer, encode: Pointer, decode: Pointer, result: Pointer
) -> None:
    """`round_values` in half the instructions, for nearest even with saturation and a scale.

    A saturated value is small enough for the constant to follow its binade, with no division.
    """
    floor, places, zero, largest, limit = job.floor, job.places, job.zero, job.largest, job.limit
    for i in range(count):
        scaled = values[i] * encode[i]
        magnitude = abs(scaled) if abs(scaled) < largest else largest
        magic = float_of(max(int32(bits_of(magnitude) & INF), floor) + places)
        rounded = float_of(bits_of(_to_last_place(magnitude, magic)) | bits_of(scaled) & SIGN)
        restored = (rounded + zero) * decode[i]
        restored = limit if restored > limit else restored
        result[i] = -limit if restored < -limit else restored


@routine
def round_values(
    job: Struct,
    count: int,
    values: Pointer,
    boost: float,
    encode: Pointer,
    decode: Pointer,
    directed: bool,
    thresholds: Pointer,
    saturate: bool,
    limit: float,
    result: Pointer,
) -> None:
    """result = round((values * boost) * encode) * decode."""
    grid = job.low, job.high, job.reciprocal, job.step, job.lowering
    zero, largest = job.zero, job.largest
    overflow = largest if saturate else job.overflow

    def cast(i: int, directed: bool, threshold: float) -> None:
        scaled = (values[i] * boost) * encode[i]
        rounded = round_magnitude(abs(scaled), grid, directed, threshold)
        rounded = overflow if rounded > largest else rounded
        cap = rounded if rounded > largest else limit  # an Inf stays one
        # Adding +0 turns -0 into +0, and adding -0 changes nothing.
        sign = bits_of(float_of(bits_of(rounded) | bits_of(scaled) & SIGN) + zero) & SIGN
        restored = rounded * decode[i]
        result[i] = float_of(bits_of(cap if restored > cap else restored) | sign)

    if directed:
        for i in range(count):
            cast(i, True, thresholds[i])
    else:
        for i in range(count):
            cast(i, False, float32(0))


@routine
def thresholds_by_sign(job: Struct, count: int, values: Pointer, thresholds: Pointer) -> None:
    positive, negative = job.past_positive, job.past_negative
    for i in range(count):
        thresholds[i] = negative if values[i] < float32(0) else positive
