"""Where the places and the blocks of a program's tile lie in the tensor."""

import triton
import triton.language as tl


@triton.jit
def places(
    program: tl.tensor, size: tl.tensor, block: tl.tensor, SIDE: tl.constexpr, EVERY: tl.constexpr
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
