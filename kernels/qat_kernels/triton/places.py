"""Where the places and the blocks of a program's tile lie in the tensor."""

import triton
import triton.language as tl


@triton.jit
def places(
    program: tl.tensor, size: tl.tensor, block: tl.tensor, SIDE: tl.constexpr, EVERY: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Where every `EVERY`th place on one side of the tile lies, and whether it is in the tensor."""
    return _located(tl.arange(0, max(1, SIDE.places // EVERY)) * EVERY, program, size, block, SIDE)


@triton.jit
def dealt_places(
    program: tl.tensor, size: tl.tensor, block: tl.tensor, SIDE: tl.constexpr, HANDS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """`places`, in the order in which to load and store lines that `HANDS` threads share.

    Triton deals a tile's lines to the threads in turn. In this order each is dealt consecutive
    ones, so a block's lines, which share a scale, a Philox call or a rotation, are in few threads.
    """
    turn = tl.arange(0, SIDE.places)
    place = turn % HANDS * (SIDE.places // HANDS) + turn // HANDS
    return _located(place, program, size, block, SIDE)


@triton.jit
def reordered(x: tl.tensor, HANDS: tl.constexpr, DEAL: tl.constexpr) -> tl.tensor:
    """A tile's lines into the order of `dealt_places`, or out of it. No data moves."""
    if HANDS > 1:
        FIRST: tl.constexpr = HANDS if DEAL else x.shape[0] // HANDS
        parts = tl.reshape(x, (FIRST, x.shape[0] // FIRST, x.shape[1]))
        x = tl.reshape(tl.permute(parts, (1, 0, 2)), x.shape)
    return x


@triton.jit
def swapped(x: tl.tensor, FIRST: tl.constexpr, SECOND: tl.constexpr) -> tl.tensor:
    """`x` flattened, with each `FIRST` by `SECOND` of its elements transposed."""
    parts = tl.reshape(x, (x.numel // (FIRST * SECOND), FIRST, SECOND))
    return tl.reshape(tl.permute(parts, (0, 2, 1)), (x.numel,))


@triton.jit
def _located(
    place: tl.tensor, program: tl.tensor, size: tl.tensor, block: tl.tensor, SIDE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    program = as_index(program, SIDE)
    if SIDE.exact:
        position = program * SIDE.places + place
        inside = position < size
    else:
        if SIDE.chunked:
            chunks = _chunks(block, SIDE)
            index, within = program // chunks, program % chunks * SIDE.span + place
        else:
            index, within = program * SIDE.count + place // SIDE.span, place % SIDE.span
        position = index * block + within
        inside = (within < block) & (position < size)
        if SIDE.used < SIDE.span:
            inside &= within < SIDE.used
    return position, inside


@triton.jit
def ends_before(
    numel: tl.tensor,
    first_line: tl.tensor,
    line_program: tl.tensor,
    column_program: tl.tensor,
    width: tl.tensor,
    TILING: tl.constexpr,
) -> tl.tensor:
    """Whether the tile surely ends by `numel`. As a bound, an odd one narrows every access."""
    last_line = first_line + (line_program.to(tl.int64) + 1) * TILING.lines.places - 1
    return last_line * width + (column_program.to(tl.int64) + 1) * TILING.columns.places <= numel


@triton.jit
def as_index(number: tl.tensor, SIDE: tl.constexpr) -> tl.tensor:
    return tl.cast(number, tl.int64 if SIDE.huge else tl.int32)


@triton.jit
def _chunks(block: tl.tensor, SIDE: tl.constexpr) -> tl.tensor:
    """Not `tl.cdiv`, whose sum overflows for a block just under 2^31 long."""
    return ((block - 1) // SIDE.span + 1).to(tl.int32)


@triton.jit
def block_numbers(program: tl.tensor, block: tl.tensor, SIDE: tl.constexpr) -> tl.tensor:
    """The numbers of the blocks on one side of the tile."""
    if SIDE.chunked:
        program = program // _chunks(block, SIDE)
    return program.to(tl.int64) * SIDE.count + tl.arange(0, SIDE.count)


@triton.jit
def by_block(x: tl.tensor, TILING: tl.constexpr) -> tl.tensor:
    """The tile as [blocks down, lines of a block, blocks along, columns of a block]."""
    return tl.reshape(
        x, (TILING.lines.count, TILING.lines.span, TILING.columns.count, TILING.columns.span)
    )


@triton.jit
def by_element(values: tl.tensor, TILING: tl.constexpr) -> tl.tensor:
    """A value for each block as one for each element of the tile."""
    LINES: tl.constexpr = TILING.lines
    COLUMNS: tl.constexpr = TILING.columns
    values = tl.broadcast_to(values, (LINES.count, LINES.span, COLUMNS.count, COLUMNS.span))
    return tl.reshape(values, (LINES.places, COLUMNS.places))


@triton.jit
def slice_of(
    batch: tl.tensor, line: tl.tensor, lines: tl.tensor, TILING: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The slice of a stack that each line is in, and the line's number there.

    Lines past the end count as the last slice, so that what a slice has can be read with no mask.
    """
    if TILING.slices == "lines":
        index, line = tl.minimum(line, lines - 1), line * 0
    elif TILING.slices == "batches":
        index = batch
    else:
        index = 0
    # These are multiplied by numbers of bytes, which may pass 32 bits where elements do not.
    return tl.cast(index, tl.int64), line.to(tl.int64)


@triton.jit
def multiple_of(size: tl.tensor, FACTOR: tl.constexpr) -> tl.tensor:
    """`size`, known to be a multiple of `FACTOR`. By itself, Triton notes only multiples of 16."""
    if FACTOR > 1 and FACTOR < 16:
        size = size // FACTOR * FACTOR
    return size
