"""Values as codes and back, and a tile of codes in packed bytes."""

import triton
import triton.language as tl

from qat_kernels.triton.numbers import (
    INF,
    MAGNITUDE,
    NAN,
    bits_of,
    capped,
    constant,
    float_of,
    store_rounded,
)
from qat_kernels.triton.places import block_numbers, by_block, places


@triton.jit
def encode_values(values: tl.tensor, GRID: tl.constexpr) -> tl.tensor:
    """The code of each value of the grid. Integers are in two's complement."""
    bits = bits_of(values)
    magnitude, anchor = bits & MAGNITUDE, tl.full((), GRID.anchor, tl.int32)
    codes = bits_of(float_of(magnitude) + float_of(anchor)) - anchor
    if GRID.is_integer:
        codes = tl.where(bits < 0, -codes + (1 << GRID.bits), codes)
    else:
        codes = tl.where(
            magnitude < GRID.normal, codes, (magnitude - GRID.rebias) >> (23 - GRID.precision)
        )
        if GRID.has_inf:
            codes = tl.where(magnitude == INF, GRID.top_code + 1, codes)
        codes = codes | ((bits >> (32 - GRID.bits)) & (1 << (GRID.bits - 1)))
    return tl.where(magnitude > INF, GRID.nan_code, codes)


@triton.jit
def decode_values(codes: tl.tensor, decode: tl.tensor, PLAN: tl.constexpr) -> tl.tensor:
    """The value of each code, times `decode`."""
    GRID: tl.constexpr = PLAN.grid
    SIGN_BIT: tl.constexpr = 1 << (GRID.bits - 1)
    anchor, limit = tl.full((), GRID.anchor, tl.int32), constant(PLAN.limit)
    if GRID.is_integer:
        magnitude = tl.where(codes >= SIGN_BIT, -codes + 2 * SIGN_BIT, codes)
    else:
        magnitude = codes & (SIGN_BIT - 1)
    values = float_of(anchor + magnitude) - float_of(anchor)
    if not GRID.is_integer:
        normal = float_of((magnitude << (23 - GRID.precision)) + GRID.rebias)
        values = tl.where(magnitude < (1 << GRID.precision), values, normal)
    if GRID.nan_code != 0:
        is_nan = (magnitude > GRID.top_code) | (codes == GRID.nan_code)
        values = tl.where(is_nan, float_of(tl.full((), NAN, tl.int32)), values)
    if GRID.has_inf:
        values = tl.where(magnitude == GRID.top_code + 1, constant(float("inf")), values)
        limit = tl.where(magnitude == GRID.top_code + 1, values, limit)
    return float_of(
        bits_of(capped(values * decode, limit)) ^ ((codes & SIGN_BIT) << (32 - GRID.bits))
    )


@triton.jit
def _words(
    line: tl.tensor,
    line_ok: tl.tensor,
    program: tl.tensor,
    width: tl.tensor,
    block: tl.tensor,
    GROUP: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The number of each group of codes in the tile, and whether it is in the tensor."""
    if COLUMNS.exact:
        # Counted in groups from the start, so that Triton sees consecutive words.
        COUNT: tl.constexpr = COLUMNS.places // GROUP
        group = program.to(tl.int64) * COUNT + tl.arange(0, COUNT)
        inside = group < width // GROUP
    else:
        start, inside = places(program, width, block, COLUMNS, GROUP)
        group = start // GROUP
    return (line * (width // GROUP))[:, None] + group[None, :], line_ok[:, None] & inside[None, :]


@triton.jit
def store_codes(
    data: tl.tensor,
    codes: tl.tensor,
    line: tl.tensor,
    line_ok: tl.tensor,
    program: tl.tensor,
    width: tl.tensor,
    block: tl.tensor,
    SLOT: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """A group of codes fills one word of `data`, or, at six bits each, three bytes."""
    GROUP: tl.constexpr = 4 if SLOT == 6 else 8 if SLOT < 8 else 1
    where, mask = _words(line, line_ok, program, width, block, GROUP, COLUMNS)
    words = tl.reshape(codes, (codes.shape[0], codes.shape[1] // GROUP, GROUP))
    words = tl.sum(words << (tl.arange(0, GROUP) * SLOT), 2)
    if SLOT == 6:
        for byte in tl.static_range(3):
            tl.store(data + 3 * where + byte, (words >> (8 * byte)).to(tl.uint8), mask)
    else:
        tl.store(data + where, words.to(data.dtype.element_ty), mask)


@triton.jit
def unpack_tiles(
    result: tl.tensor,
    data: tl.tensor,
    scales: tl.tensor,
    table: tl.tensor,
    lines: tl.tensor,
    width: tl.tensor,
    block_lines: tl.tensor,
    block_width: tl.tensor,
    bands: tl.tensor,
    per_band: tl.tensor,
    column_programs: tl.tensor,
    SLOT: tl.constexpr,
    PLAN: tl.constexpr,
    TILING: tl.constexpr,
) -> None:
    LINES: tl.constexpr = TILING.lines
    COLUMNS: tl.constexpr = TILING.columns
    GROUP: tl.constexpr = 4 if SLOT == 6 else 8 if SLOT < 8 else 1
    line_program, program = tl.program_id(0) // column_programs, tl.program_id(0) % column_programs
    line, line_ok = places(line_program, lines, block_lines, LINES, 1)
    where, mask = _words(line, line_ok, program, width, block_width, GROUP, COLUMNS)
    if SLOT == 6:
        words = tl.zeros(where.shape, tl.int32)
        for byte in tl.static_range(3):
            words |= tl.load(data + 3 * where + byte, mask, other=0).to(tl.int32) << (8 * byte)
    else:
        words = tl.load(data + where, mask, other=0).to(tl.int32)
    codes = words[:, :, None] >> (tl.arange(0, GROUP) * SLOT)
    codes = by_block(codes & ((1 << PLAN.grid.bits) - 1), TILING)

    decode = 1.0
    if PLAN.scale != "none":
        down = block_numbers(line_program, block_lines, LINES)[:, None, None, None]
        along = block_numbers(program, block_width, COLUMNS)[None, None, :, None]
        decode = tl.load(
            scales + down * per_band + along, (down < bands) & (along < per_band), other=0
        )
        if table is not None:
            decode = tl.load(table + decode.to(tl.int32))
    column, column_ok = places(program, width, block_width, COLUMNS, 1)
    values = tl.reshape(decode_values(codes, decode, PLAN), (LINES.places, COLUMNS.places))
    store_rounded(result + (line * width)[:, None] + column, values, line_ok[:, None] & column_ok)


@triton.jit
def store_scales(
    pointers: tl.tensor, stored: tl.tensor, mask: tl.tensor, PLAN: tl.constexpr
) -> None:
    GRID: tl.constexpr = PLAN.scale_grid
    if PLAN.scale == "fp32":
        tl.store(pointers, stored, mask)
    elif PLAN.scale == "e8m0":
        tl.store(pointers, (bits_of(stored) >> 23).to(tl.uint8), mask)
    else:
        tl.store(pointers, encode_values(stored, GRID).to(tl.uint8), mask)
