"""Values as codes and back, and a vector of codes in packed bytes."""

import math
from typing import Any, NamedTuple

from qat_kernels.cpu.memory import INF, MAGNITUDE, SIGN
from qat_kernels.cpu.rounding import binade_of, magic_for, past_ties
from qat_kernels.cpu.vectors import (
    F32,
    I8,
    I16,
    I32,
    I64,
    LANES,
    Pointer,
    Value,
    constant,
    minimum,
    where,
)
from qat_kernels.lowering.plan import Grid, Plan

_WORDS = {8: I8, 16: I16, 32: I32}


class Packed(NamedTuple):
    """The addresses of a `Packing`, and the bytes from one slice's parts to the next one's."""

    codes: Any
    scales: Any
    amax: Any
    codes_stride: Any
    scales_stride: Any

    def slice(self, number: Value) -> "Packed":
        codes, step = self.codes + number * self.codes_stride, number * self.scales_stride
        return self._replace(codes=codes, scales=self.scales + step, amax=self.amax + step)

    def codes_at(self, line: Value, column: Value, width: Value, slot: int) -> Pointer:
        """Where a vector's codes start. Each line is padded to a whole byte."""
        return Pointer(self.codes, I8) + (line * (width * slot + 7 >> 3) + (column * slot >> 3))


def encode_values(magnitude: Value, sign: Value | None, grid: Grid) -> Value:
    """The code of each value of the grid. Integers are in two's complement."""
    bits, anchor = magnitude.view(I32), constant(grid.anchor, I32)
    codes = (magnitude + anchor.view(F32)).view(I32) - anchor
    if not grid.is_integer:
        codes = where(bits < grid.normal, codes, (bits - grid.rebias) >> (23 - grid.precision))
    if grid.has_inf:
        codes = where(bits == INF, grid.top_code + 1, codes)
    if sign is not None:
        negated = (1 << grid.bits) - codes if grid.is_integer else codes | 1 << grid.bits - 1
        codes = where(sign != 0, negated, codes)
    return where((bits & MAGNITUDE) > INF, grid.nan_code, codes)


def nearest_codes(scaled: Value, plan: Plan) -> Value:
    """Round and encode at once, for a float format that saturates. NaN takes no certain code."""
    grid, magnitude = plan.grid, minimum(abs(scaled), plan.grid.largest)
    binade = binade_of(magnitude, grid)
    magnitude = past_ties(magnitude) if plan.rounding == "nearest_away" else magnitude
    # The low bits of this sum count the steps in the binade, and its exponent lies far above them.
    sign_bit = 1 << grid.bits - 1
    rebias = -((grid.low + 127) << grid.precision) % sign_bit  # even, so ties go the same way
    steps = (magnitude + (magic_for(binade, grid).view(I32) + rebias).view(F32)).view(I32)
    codes = steps + (binade >> 23 - grid.precision)
    return codes & sign_bit - 1 | scaled.view(I32) >> 32 - grid.bits & ~(sign_bit - 1)


def decode_values(codes: Value, grid: Grid) -> tuple[Value, Value]:
    """The magnitude and the sign bit of each code's value."""
    sign_bit, anchor = 1 << grid.bits - 1, constant(grid.anchor, I32)
    if grid.is_integer:
        magnitude = where(codes >= sign_bit, 2 * sign_bit - codes, codes)
    else:
        magnitude = codes & sign_bit - 1
    values = (anchor + magnitude).view(F32) - anchor.view(F32)
    if not grid.is_integer:
        normal = ((magnitude << 23 - grid.precision) + grid.rebias).view(F32)
        values = where(magnitude < 1 << grid.precision, values, normal)
    if grid.nan_code:
        values = where((magnitude > grid.top_code) | (codes == grid.nan_code), math.nan, values)
    if grid.has_inf:
        values = where(magnitude == grid.top_code + 1, math.inf, values)
    return values, (codes << 32 - grid.bits) & SIGN


def store_codes(data: Pointer, codes: Value, count: Value | None, slot: int) -> None:
    """Write codes end to end, `slot` bits to each, from the first bit of `data`."""
    if slot >= 8:
        data.view(_WORDS[slot]).store(codes.to(_WORDS[slot]), count)
        return
    width = slot
    while width % 8:  # join neighbours until they fill whole bytes
        pairs = codes.view(I64)
        codes, width = (pairs | pairs >> 32 - width).to(I32), 2 * width
    used = [4 * lane + byte for lane in range(LANES * slot // width) for byte in range(width // 8)]
    data.store(codes.view(I8).take(used), _bytes(count, slot))


def load_codes(data: Pointer, count: Value | None, slot: int) -> Value:
    """The inverse of `store_codes`, as int32."""
    if slot >= 8:
        return data.view(_WORDS[slot]).load(count).to(I32)
    size, starts = LANES * slot // 8, [lane * slot for lane in range(LANES)]
    loaded = data.load(_bytes(count, slot), size)
    codes = loaded.take(start // 8 for start in starts).to(I32)
    if 8 % slot:  # a code may reach into the next byte
        codes = codes | loaded.take(min(start // 8 + 1, size - 1) for start in starts).to(I32) << 8
    return (codes >> constant([start % 8 for start in starts], I32)) & (1 << slot) - 1


def _bytes(count: Value | None, slot: int) -> Value | None:
    return None if count is None else (count * slot + 7) >> 3
