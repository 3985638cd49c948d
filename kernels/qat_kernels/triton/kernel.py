"""The cast kernel. Every option is a compile-time constant, so each cast pays only for itself."""

import triton
import triton.language as tl

from qat_kernels.triton.codes import encode_values, store_codes, store_scales
from qat_kernels.triton.lowest_error import second_scale_gain
from qat_kernels.triton.noise import grouped_noise, random_fraction, scattered_noise
from qat_kernels.triton.numbers import (
    MAGNITUDE,
    bits_of,
    constant,
    load_fp32,
    narrowed,
    store_rounded,
    widened,
)
from qat_kernels.triton.places import (
    as_index,
    block_numbers,
    by_block,
    by_element,
    dealt_places,
    ends_before,
    multiple_of,
    places,
    reordered,
    slice_of,
    swapped,
)
from qat_kernels.triton.rotation import rotated
from qat_kernels.triton.rounding import directed_threshold, round_scaled
from qat_kernels.triton.scales import choose_scales, in_scale_units
from qat_kernels.triton.words import store_words


# Sizes are not annotated `int`, which Triton would take for 32 bits whatever their value.
@triton.jit
def cast_tiles(
    source: tl.tensor,
    result: tl.tensor,
    grad: tl.tensor,
    rows: tl.tensor,
    seed: tl.tensor,
    tensor_amax: tl.tensor,
    amax_table: tl.tensor,
    gain_table: tl.tensor,
    scales: tl.tensor,
    packed_amax: tl.tensor,
    lines: tl.tensor,
    width: tl.tensor,
    block_lines: tl.tensor,
    block_width: tl.tensor,
    bands: tl.tensor,
    per_band: tl.tensor,
    table_rows: tl.tensor,
    line_programs: tl.tensor,
    column_programs: tl.tensor,
    gain_unit: float,
    numel: tl.tensor,
    code_stride: tl.tensor,
    scale_stride: tl.tensor,
    SLOT: tl.constexpr,
    ALIGNED: tl.constexpr,
    PLAN: tl.constexpr,
    TILING: tl.constexpr,
    STAGE: tl.constexpr,
    PLACED: tl.constexpr,
) -> None:
    """STAGE is "cast", "clip" or "pack"; or "amax" or "gain", which fill large blocks' tables; or
    "rotate" or "unrotate", which cast nothing. With PLACED, an `Origin` follows the seed."""
    # Triton 3.6 passes a nested dataclass on only once it has been named as a constant.
    GRID: tl.constexpr = PLAN.grid
    LINES: tl.constexpr = TILING.lines
    COLUMNS: tl.constexpr = TILING.columns
    ROTATES_ONLY: tl.constexpr = STAGE == "rotate" or STAGE == "unrotate"
    HANDS: tl.constexpr = TILING.hands(source.dtype.element_ty.primitive_bitwidth)
    width = multiple_of(width, TILING.width_multiple)
    block_width = multiple_of(block_width, TILING.block_multiple)
    if amax_table is not None:
        amax_table = amax_table.to(tl.pointer_type(tl.int32))
    program = tl.program_id(0)
    band = program // column_programs
    batch, line_program = 0, band
    if TILING.batched:
        batch, line_program = as_index(band // line_programs, LINES), band % line_programs
    column_program = program % column_programs
    line, line_ok = places(line_program, lines, block_lines, LINES, 1)
    column, column_ok = places(column_program, width, block_width, COLUMNS, 1)
    dealt, dealt_ok = dealt_places(line_program, lines, block_lines, LINES, HANDS)
    offsets = ((batch * lines + dealt) * width)[:, None] + column[None, :]
    if TILING.in_pairs:
        offsets = tl.max_contiguous(offsets, [1, 2])
    mask = dealt_ok[:, None] & column_ok[None, :]
    if TILING.short:
        if ends_before(numel, batch * lines, line_program, column_program, width, TILING):
            x = _load(source, offsets, mask, TILING)
        else:
            x = _load(source, offsets, mask & (offsets < numel), TILING)
    elif rows is None:
        x = _load(source, offsets, mask, TILING)
    else:
        line = tl.load(rows + line, line_ok, other=0)
        # The launcher's check of the rows does not wait for the device, so guard them here too.
        in_table = mask & ((line >= 0) & (line < table_rows))[:, None]
        x = _load(source, (line.to(tl.int64) * width)[:, None] + column, in_table, TILING)
    x = reordered(x, HANDS, False)
    if PLAN.hadamard != 0:
        x = rotated(x, PLAN.hadamard, 0 if TILING.across else 1, STAGE == "unrotate")
        if not ROTATES_ONLY:
            x = widened(narrowed(x, source.dtype.element_ty))
    x = by_block(x, TILING)

    # The tile's blocks: where each lies, and its cell in the tables.
    down = block_numbers(line_program, block_lines, LINES)[:, None, None, None]
    along = block_numbers(column_program, block_width, COLUMNS)[None, None, :, None]
    matrix = 0 if TILING.whole and TILING.slices == "" else batch
    cell, exists = (matrix * bands + down) * per_band + along, (down < bands) & (along < per_band)

    # A slice of a stack has its own seed and amax, and counts its rows from zero.
    band_slice, own_band = slice_of(batch, down, bands, TILING)
    line_slice, own_line = slice_of(batch, line[:, None], lines, TILING)
    own_batch = batch if TILING.slices == "" else 0
    own_matrix = matrix if TILING.slices == "" else 0

    if TILING.one_pass or STAGE == "amax":
        # Magnitudes compare as their bits do, and an integer maximum keeps NaN.
        amax = tl.max(tl.max(bits_of(x) & MAGNITUDE, 3, keep_dims=True), 1, keep_dims=True)
    elif not ROTATES_ONLY:
        amax = tl.load(amax_table + cell, exists, other=0)
    if tensor_amax is not None:
        tensor_amax = bits_of(tl.load(tensor_amax + band_slice)) & MAGNITUDE

    if ROTATES_ONLY:
        store_rounded(result + offsets, reordered(tl.reshape(x, mask.shape), HANDS, True), mask)
    elif STAGE == "amax" and TILING.one_pass:
        tl.store(amax_table + cell, amax, exists)
    elif STAGE == "amax":
        tl.atomic_max(amax_table + cell, amax, exists, sem="relaxed")
    elif STAGE == "gain":
        gain = second_scale_gain(x, amax, tensor_amax, gain_unit, PLAN)
        tl.atomic_add(gain_table + cell, gain, exists, sem="relaxed")
    else:
        bump_from = PLAN.threshold_bits
        if PLAN.rule == "stochastic" and PLACED:
            first_band, first_block = tl.load(seed + 3), tl.load(seed + 4)
            if TILING.across:
                band_number, block_number = own_matrix * per_band + along, down
            else:
                band_number, block_number = own_band, along
            bump_from = random_fraction(
                tl.load(seed), band_number + first_band, block_number + first_block
            )
        elif PLAN.rule == "stochastic" and TILING.across:
            bump_from = random_fraction(
                tl.load(seed + band_slice), own_matrix * per_band + along, down
            )
        elif PLAN.rule == "stochastic" and rows is not None and not TILING.whole:
            bump_from = random_fraction(tl.load(seed), line[:, None, None, None], along)
        elif PLAN.rule == "stochastic":
            bump_from = random_fraction(tl.load(seed + band_slice), own_band, along)
        encode, decode, stored = choose_scales(amax, tensor_amax, bump_from, PLAN.target, PLAN)
        if PLAN.rule == "mse":
            if TILING.one_pass:
                gain = second_scale_gain(x, amax, tensor_amax, gain_unit, PLAN)
            else:
                gain = tl.load(gain_table + cell, exists, other=0)
            other = choose_scales(amax, tensor_amax, 0, PLAN.second_target, PLAN)
            encode = tl.where(gain > 0, other[0], encode)
            decode = tl.where(gain > 0, other[1], decode)
            stored = tl.where(gain > 0, other[2], stored)
        scaled = tl.reshape(in_scale_units(x, encode, tensor_amax, PLAN), mask.shape)
        decode = by_element(decode, TILING)

        # An fp32 scale from an amax that covers the block neither clips nor overflows.
        fits = tl.full((), PLAN.scale == "fp32", tl.int1)
        if PLAN.scale == "fp32" and tensor_amax is not None:
            if TILING.slices == "lines":
                fits = by_element(amax <= tensor_amax, TILING)
            else:
                fits = tl.load(amax_table + band_slice) <= tensor_amax

        threshold = directed_threshold(scaled, PLAN)
        if PLAN.rounding == "stochastic" and TILING.across:
            starts, _ = places(line_program, lines, block_lines, LINES, 8)
            threshold = _noise(
                seed + line_slice,
                own_batch * width + column,
                line,
                starts,
                LINES,
                GRID,
                True,
                PLACED,
            )
        elif PLAN.rounding == "stochastic":
            starts, _ = places(column_program, width, block_width, COLUMNS, 8)
            row = line * 0 if TILING.slices == "lines" else line
            threshold = _noise(seed + line_slice, row, column, starts, COLUMNS, GRID, False, PLACED)

        if STAGE == "clip":
            clipped = (tl.abs(scaled) > constant(GRID.largest)) & ~fits
            passed = tl.where(reordered(clipped, HANDS, True), 0.0, load_fp32(grad + offsets, mask))
            store_rounded(result + offsets, passed, mask)
        elif STAGE == "pack":
            if PLAN.scale != "none":
                start, own_cell = band_slice * scale_stride, own_band * per_band + along
                store_scales(scales, start, own_cell, stored, exists, PLAN, ALIGNED)
                if packed_amax is not None:
                    first = exists & (own_cell == 0)
                    store_words(packed_amax, start, own_cell, tensor_amax, first, 4, False)
            codes = encode_values(round_scaled(scaled, None, threshold, fits, PLAN), GRID)
            if not ALIGNED:
                codes = tl.where(mask, codes, 0)  # a line's last byte is padded with zeros
            store_codes(
                result,
                line_slice * code_stride,
                codes,
                own_line,
                line_ok,
                column_program,
                width,
                block_width,
                SLOT,
                ALIGNED,
                COLUMNS,
            )
        else:
            values = round_scaled(scaled, decode, threshold, fits, PLAN)
            store_rounded(result + offsets, reordered(values, HANDS, True), mask)


@triton.jit
def _load(
    source: tl.tensor, offsets: tl.tensor, mask: tl.tensor, TILING: tl.constexpr
) -> tl.tensor:
    if TILING.in_eights:
        THREADS: tl.constexpr = 32 * TILING.warps
        x = load_fp32(source + swapped(offsets, THREADS, 8), swapped(mask, THREADS, 8))
        x = tl.reshape(swapped(x, 8, THREADS), mask.shape)
    else:
        x = load_fp32(source + offsets, mask)
    return x


@triton.jit
def _noise(
    seed: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    group_starts: tl.tensor,
    SIDE: tl.constexpr,
    GRID: tl.constexpr,
    ACROSS: tl.constexpr,
    PLACED: tl.constexpr,
) -> tl.tensor:
    if PLACED:
        first_row, first_column = tl.load(seed + 1), tl.load(seed + 2)
        rows, columns = rows + first_row, columns + first_column
        group_starts = group_starts + first_column
    if SIDE.grouped:
        noise = grouped_noise(tl.load(seed), rows, group_starts, GRID, ACROSS)
    elif ACROSS:
        noise = scattered_noise(tl.load(seed), rows[None, :], columns[:, None], GRID)
    else:
        noise = scattered_noise(tl.load(seed), rows[:, None], columns[None, :], GRID)
    return noise
