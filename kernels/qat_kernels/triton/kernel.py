"""The cast kernel. Every option is a compile-time constant, so each cast pays only for itself."""

import triton
import triton.language as tl

from qat_kernels.triton.noise import grouped_noise, random_fraction, scattered_noise
from qat_kernels.triton.numbers import (
    FRACTION,
    INF,
    MAGNITUDE,
    bits_of,
    constant,
    float_of,
    load_fp32,
    store_rounded,
)
from qat_kernels.triton.rounding import directed_threshold, round_scaled
from qat_kernels.triton.scales import boosted, choose_scales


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
    lines: int,
    width: int,
    block_lines: int,
    block_width: int,
    table_rows: int,
    bands: int,
    per_band: int,
    line_programs: int,
    column_programs: int,
    gain_unit: float,
    PLAN: tl.constexpr,
    TILING: tl.constexpr,
    STAGE: tl.constexpr,
) -> None:
    """STAGE is "cast" or "clip"; or "amax" or "gain", which fill the tables for large blocks."""
    # Triton 3.6 passes a nested record on only once it has been named as a constant.
    GRID: tl.constexpr = PLAN.grid
    LINES: tl.constexpr = TILING.lines
    COLUMNS: tl.constexpr = TILING.columns
    program = tl.program_id(0)
    band = program // column_programs
    batch, line_program = 0, band
    if TILING.batched:
        batch, line_program = (band // line_programs).to(tl.int64), band % line_programs
    column_program = program % column_programs
    line, line_ok = _places(line_program, lines, block_lines, LINES, 1)
    column, column_ok = _places(column_program, width, block_width, COLUMNS, 1)
    offsets = ((batch * lines + line) * width)[:, None] + column[None, :]
    mask = line_ok[:, None] & column_ok[None, :]
    if rows is None:
        x = _by_block(load_fp32(source + offsets, mask), TILING)
    else:
        line = tl.load(rows + line, line_ok, other=0)
        # The launcher's check of the rows does not wait for the device, so guard them here too.
        in_table = mask & ((line >= 0) & (line < table_rows))[:, None]
        x = _by_block(load_fp32(source + (line * width)[:, None] + column, in_table), TILING)

    # The tile's blocks: where each lies, and its cell in the tables.
    down = _blocks(line_program, block_lines, LINES)[:, None, None, None]
    along = _blocks(column_program, block_width, COLUMNS)[None, None, :, None]
    matrix = 0 if TILING.whole else batch
    cell, exists = (matrix * bands + down) * per_band + along, (down < bands) & (along < per_band)

    if TILING.one_pass or STAGE == "amax":
        # Magnitudes compare as their bits do, and an integer maximum keeps NaN.
        amax = tl.max(tl.max(bits_of(x) & MAGNITUDE, 3, keep_dims=True), 1, keep_dims=True)
    else:
        amax = tl.load(amax_table + cell, exists, other=0)
    if tensor_amax is not None:
        tensor_amax = bits_of(tl.load(tensor_amax)) & MAGNITUDE

    if STAGE == "amax":
        tl.atomic_max(amax_table + cell, amax, exists, sem="relaxed")
    elif STAGE == "gain":
        gain = _gain(x, amax, tensor_amax, gain_unit, PLAN)
        tl.atomic_add(gain_table + cell, gain, exists, sem="relaxed")
    else:
        bump_from = PLAN.threshold_bits
        if PLAN.rule == "stochastic" and TILING.across:
            bump_from = random_fraction(tl.load(seed), matrix * per_band + along, down)
        elif PLAN.rule == "stochastic" and rows is not None and not TILING.whole:
            bump_from = random_fraction(tl.load(seed), line[:, None, None, None], along)
        elif PLAN.rule == "stochastic":
            bump_from = random_fraction(tl.load(seed), down, along)
        encode, decode = choose_scales(amax, tensor_amax, bump_from, PLAN.target, PLAN)
        if PLAN.rule == "mse":
            if TILING.one_pass:
                gain = _gain(x, amax, tensor_amax, gain_unit, PLAN)
            else:
                gain = tl.load(gain_table + cell, exists, other=0)
            other = choose_scales(amax, tensor_amax, 0, PLAN.second_target, PLAN)
            encode, decode = (
                tl.where(gain > 0, other[0], encode),
                tl.where(gain > 0, other[1], decode),
            )
        scaled = tl.reshape(boosted(x, tensor_amax, PLAN) * encode, mask.shape)
        decode = tl.reshape(tl.broadcast_to(decode, x.shape), mask.shape)

        # An fp32 scale from an amax that covers the block neither clips nor overflows.
        fits = tl.full((), PLAN.scale == "fp32", tl.int1)
        if PLAN.scale == "fp32" and tensor_amax is not None:
            fits = tl.load(amax_table) <= tensor_amax

        threshold = directed_threshold(scaled, PLAN)
        if PLAN.rounding == "stochastic" and TILING.across:
            starts, _ = _places(line_program, lines, block_lines, LINES, 8)
            threshold = _noise(seed, batch * width + column, line, starts, LINES, GRID, True)
        elif PLAN.rounding == "stochastic":
            starts, _ = _places(column_program, width, block_width, COLUMNS, 8)
            threshold = _noise(seed, line, column, starts, COLUMNS, GRID, False)

        if STAGE == "clip":
            clipped = (tl.abs(scaled) > constant(GRID.largest)) & ~fits
            y = tl.where(clipped, 0.0, load_fp32(grad + offsets, mask))
        else:
            y = round_scaled(scaled, decode, threshold, fits, PLAN)
        store_rounded(result + offsets, y, mask)


@triton.jit
def _places(
    program: tl.tensor, size: int, block: int, SIDE: tl.constexpr, EVERY: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Where every `EVERY`th place on one side of the tile lies, and whether it is in the tensor."""
    place = tl.arange(0, max(1, SIDE.places // EVERY)) * EVERY
    if SIDE.exact:
        position = program.to(tl.int64) * SIDE.places + place
        inside = position < size
    else:
        if SIDE.chunked:
            chunks = _chunks(block, SIDE)
            index, within = program // chunks, (program % chunks).to(tl.int64) * SIDE.span + place
        else:
            index, within = (
                program.to(tl.int64) * SIDE.count + place // SIDE.span,
                place % SIDE.span,
            )
        position = index.to(tl.int64) * block + within
        inside = (within < block) & (position < size)
    return position, inside


@triton.jit
def _chunks(block: int, SIDE: tl.constexpr) -> tl.tensor:
    """Not `tl.cdiv`, whose sum overflows for a block just under 2^31 long."""
    return ((block - 1) // SIDE.span + 1).to(tl.int32)


@triton.jit
def _blocks(program: tl.tensor, block: int, SIDE: tl.constexpr) -> tl.tensor:
    """The numbers of the blocks on one side of the tile."""
    if SIDE.chunked:
        program = program // _chunks(block, SIDE)
    return program.to(tl.int64) * SIDE.count + tl.arange(0, SIDE.count)


@triton.jit
def _by_block(x: tl.tensor, TILING: tl.constexpr) -> tl.tensor:
    """The tile as [blocks down, lines of a block, blocks along, columns of a block]."""
    return tl.reshape(
        x, (TILING.lines.count, TILING.lines.span, TILING.columns.count, TILING.columns.span)
    )


@triton.jit
def _noise(
    seed: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    group_starts: tl.tensor,
    SIDE: tl.constexpr,
    GRID: tl.constexpr,
    ACROSS: tl.constexpr,
) -> tl.tensor:
    if SIDE.grouped:
        noise = grouped_noise(tl.load(seed), rows, group_starts, GRID, ACROSS)
    elif ACROSS:
        noise = scattered_noise(tl.load(seed), rows[None, :], columns[:, None], GRID)
    else:
        noise = scattered_noise(tl.load(seed), rows[:, None], columns[None, :], GRID)
    return noise


@triton.jit
def _gain(
    x: tl.tensor, amax: tl.tensor, tensor_amax: tl.tensor, unit: float, PLAN: tl.constexpr
) -> tl.tensor:
    """How much lower each block's squared error is under the second scale than the first."""
    before = _error(x, amax, tensor_amax, PLAN.threshold_bits, PLAN.target, PLAN)
    after = _error(x, amax, tensor_amax, 0, PLAN.second_target, PLAN)
    gain = (before - after) * (before + after)
    gain = tl.where(gain < 16.0, tl.maximum(gain, -16.0), 16.0)
    return tl.sum(tl.sum((gain * unit).to(tl.int64), 3, keep_dims=True), 1, keep_dims=True)


@triton.jit
def _error(
    x: tl.tensor,
    amax: tl.tensor,
    tensor_amax: tl.tensor,
    BUMP_FROM: tl.constexpr,
    TARGET: tl.constexpr,
    PLAN: tl.constexpr,
) -> tl.tensor:
    """The error of each element, in units that put its block's amax in [2, 4)."""
    encode, decode = choose_scales(amax, tensor_amax, BUMP_FROM, TARGET, PLAN)
    scaled, threshold = boosted(x, tensor_amax, PLAN) * encode, directed_threshold(x, PLAN)
    TRIAL: tl.constexpr = PLAN.trial
    y = round_scaled(scaled, decode, threshold, True, TRIAL)
    return (x - y) * float_of(INF.value - tl.maximum(amax & INF, FRACTION + 1))
