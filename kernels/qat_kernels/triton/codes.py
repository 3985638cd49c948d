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
    narrowed,
    store_rounded,
    widened,
)
from qat_kernels.triton.places import (
    as_index,
    block_numbers,
    by_block,
    ends_before,
    multiple_of,
    places,
    slice_of,
)
from qat_kernels.triton.scales import e8m0_value, two_level_decode
from qat_kernels.triton.words import joined, load_words, parted, store_words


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
def _magnitudes(codes: tl.tensor, GRID: tl.constexpr) -> tl.tensor:
    """The magnitude of each code's value."""
    SIGN_BIT: tl.constexpr = 1 << (GRID.bits - 1)
    anchor = tl.full((), GRID.anchor, tl.int32)
    if GRID.is_integer:
        magnitude = tl.where(codes >= SIGN_BIT, -codes + 2 * SIGN_BIT, codes)
    else:
        magnitude = codes & (SIGN_BIT - 1)
    if not GRID.is_integer and GRID.low <= 1:
        # The format's subnormals line up with fp32's, so one exact product covers every code.
        values = float_of(magnitude << (23 - GRID.precision)) * constant(2.0 ** (GRID.low + 126))
    else:
        values = float_of(anchor + magnitude) - float_of(anchor)
    if not GRID.is_integer and GRID.low > 1:
        normal = float_of((magnitude << (23 - GRID.precision)) + GRID.rebias)
        values = tl.where(magnitude < (1 << GRID.precision), values, normal)
    if GRID.nan_code != 0:
        is_nan = (magnitude > GRID.top_code) | (codes == GRID.nan_code)
        values = tl.where(is_nan, float_of(tl.full((), NAN, tl.int32)), values)
    if GRID.has_inf:
        values = tl.where(magnitude == GRID.top_code + 1, constant(float("inf")), values)
    return values


@triton.jit
def decode_values(codes: tl.tensor, decode: tl.tensor, PLAN: tl.constexpr) -> tl.tensor:
    """The value of each code, times any `decode`."""
    GRID: tl.constexpr = PLAN.grid
    SIGN_BIT: tl.constexpr = 1 << (GRID.bits - 1)
    values, limit = _magnitudes(codes, GRID), constant(PLAN.limit)
    if decode is not None:
        if GRID.has_inf:
            limit = tl.where(bits_of(values) == INF, values, limit)
        values = capped(values * decode, limit)
    return float_of(bits_of(values) ^ ((codes & SIGN_BIT) << (32 - GRID.bits)))


@triton.jit
def _groups(
    start: tl.tensor,
    line: tl.tensor,
    line_ok: tl.tensor,
    program: tl.tensor,
    width: tl.tensor,
    block: tl.tensor,
    GROUP: tl.constexpr,
    SLOT: tl.constexpr,
    ALIGNED: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """The `start`, `index`, `mask` and `end` of the words that the tile's groups of codes fill."""
    if COLUMNS.exact:
        # Counted in groups from the start, so that Triton sees consecutive words.
        COUNT: tl.constexpr = COLUMNS.places // GROUP
        group = program.to(tl.int64) * COUNT + tl.arange(0, COUNT)
        inside = group < (width // GROUP if ALIGNED else (width - 1) // GROUP + 1)
    else:
        first, inside = places(program, width, block, COLUMNS, GROUP)
        group = first.to(tl.int64) // GROUP
    mask = line_ok[:, None] & inside[None, :]
    if ALIGNED:
        index, end = line * (width // GROUP) + group[None, :], 0
    else:
        end = (tl.cast(width, tl.int64) * SLOT + 7) // 8
        start, index = start + line * end, group[None, :]
    return start, index, mask, end


@triton.jit
def store_codes(
    data: tl.tensor,
    start: tl.tensor,
    codes: tl.tensor,
    line: tl.tensor,
    line_ok: tl.tensor,
    program: tl.tensor,
    width: tl.tensor,
    block: tl.tensor,
    SLOT: tl.constexpr,
    ALIGNED: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """A group of codes fills one word of `data`. Its lines count from the byte `start`."""
    GROUP: tl.constexpr = 4 if SLOT == 6 else 8 if SLOT < 8 else 1
    start, index, mask, end = _groups(
        start, line, line_ok, program, width, block, GROUP, SLOT, ALIGNED, COLUMNS
    )
    words = joined(codes, SLOT, GROUP)
    if ALIGNED:
        store_words(data, start, index, words, mask, GROUP * SLOT // 8, True)
    else:
        store_words(data, start, index, words, mask, GROUP * SLOT // 8, False, end)


@triton.jit
def unpack_tiles(
    result: tl.tensor,
    data: tl.tensor,
    scales: tl.tensor,
    packed_amax: tl.tensor,
    lines: tl.tensor,
    width: tl.tensor,
    block_lines: tl.tensor,
    block_width: tl.tensor,
    bands: tl.tensor,
    per_band: tl.tensor,
    line_programs: tl.tensor,
    column_programs: tl.tensor,
    numel: tl.tensor,
    code_stride: tl.tensor,
    scale_stride: tl.tensor,
    SLOT: tl.constexpr,
    ALIGNED: tl.constexpr,
    PLAN: tl.constexpr,
    TILING: tl.constexpr,
) -> None:
    LINES: tl.constexpr = TILING.lines
    COLUMNS: tl.constexpr = TILING.columns
    GROUP: tl.constexpr = 4 if SLOT == 6 else 8 if SLOT < 8 else 1
    width = multiple_of(width, TILING.width_multiple)
    block_width = multiple_of(block_width, TILING.block_multiple)
    band, program = tl.program_id(0) // column_programs, tl.program_id(0) % column_programs
    batch, line_program = 0, band
    if TILING.batched:
        batch, line_program = as_index(band // line_programs, LINES), band % line_programs
    line, line_ok = places(line_program, lines, block_lines, LINES, 1)
    line_slice, own_line = slice_of(batch, line[:, None], lines, TILING)
    start = line_slice * code_stride
    start, index, mask, end = _groups(
        start, own_line, line_ok, program, width, block_width, GROUP, SLOT, ALIGNED, COLUMNS
    )
    if ALIGNED:
        words = load_words(data, start, index, mask, GROUP * SLOT // 8, True)
    else:
        words = load_words(data, start, index, mask, GROUP * SLOT // 8, False, end)
    codes = by_block(parted(words, SLOT, GROUP, PLAN.grid.bits), TILING)

    decode = 1.0
    if PLAN.scale != "none":
        down = block_numbers(line_program, block_lines, LINES)[:, None, None, None]
        along = block_numbers(program, block_width, COLUMNS)[None, None, :, None]
        band_slice, own_band = slice_of(batch, down, bands, TILING)
        cell, exists = own_band * per_band + along, (down < bands) & (along < per_band)
        decode = _load_scales(
            scales, packed_amax, band_slice * scale_stride, cell, exists, PLAN, ALIGNED
        )
    column, column_ok = places(program, width, block_width, COLUMNS, 1)
    values = tl.reshape(decode_values(codes, decode, PLAN), (LINES.places, COLUMNS.places))
    offsets, inside = (
        ((batch * lines + line) * width)[:, None] + column,
        line_ok[:, None] & column_ok,
    )
    if not TILING.short or ends_before(numel, batch * lines, line_program, program, width, TILING):
        store_rounded(result + offsets, values, inside)
    else:
        store_rounded(result + offsets, values, inside & (offsets < numel))


@triton.jit
def store_scales(
    scales: tl.tensor,
    start: tl.tensor,
    cell: tl.tensor,
    stored: tl.tensor,
    mask: tl.tensor,
    PLAN: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> None:
    GRID: tl.constexpr = PLAN.scale_grid
    if PLAN.scale == "fp32":
        words = bits_of(stored)
    elif PLAN.scale == "e8m0":
        words = bits_of(stored) >> 23
    elif PLAN.half_scale:
        HALF: tl.constexpr = tl.bfloat16 if PLAN.scale == "bf16" else tl.float16
        words = narrowed(stored, HALF).to(tl.int16, bitcast=True).to(tl.int32)
    else:
        words = encode_values(stored, GRID)
    store_words(scales, start, cell, words, mask, PLAN.scale_bytes, ALIGNED)


@triton.jit
def _load_scales(
    scales: tl.tensor,
    packed_amax: tl.tensor,
    start: tl.tensor,
    cell: tl.tensor,
    mask: tl.tensor,
    PLAN: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> tl.tensor:
    """What each block's elements are multiplied by."""
    GRID: tl.constexpr = PLAN.scale_grid
    words = load_words(scales, start, cell, mask, PLAN.scale_bytes, ALIGNED)
    if PLAN.scale == "e8m0":
        words = bits_of(e8m0_value(words))
    elif PLAN.scale == "e4m3fn":
        amax = load_words(packed_amax, start, 0, True, 4, False) & MAGNITUDE
        decode = two_level_decode(_magnitudes(words, GRID), amax, PLAN)
        words = bits_of(decode) ^ ((words & 0x80) << 24)
    elif PLAN.half_scale:
        HALF: tl.constexpr = tl.bfloat16 if PLAN.scale == "bf16" else tl.float16
        words = bits_of(widened(words.to(tl.int16).to(HALF, bitcast=True)))
    return float_of(words)
