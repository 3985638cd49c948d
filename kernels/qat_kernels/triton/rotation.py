"""The signed Hadamard rotation of a tensor seen as [runs, size, inner]."""

import triton
import triton.language as tl

from qat_kernels.cast import HADAMARD_SIZES
from qat_kernels.lowering.plan import HADAMARD_SIGNS
from qat_kernels.triton.numbers import bits_of, constant, float_of, load_fp32, store_rounded

_SIGNS = tl.constexpr(HADAMARD_SIGNS)
_STAGES = tl.constexpr(max(HADAMARD_SIZES).bit_length() - 1)


@triton.jit
def rotate_tiles(
    source: tl.tensor,
    result: tl.tensor,
    lines: tl.tensor,
    inner: tl.tensor,
    column_programs: tl.tensor,
    RUNS: tl.constexpr,
    STAGES: tl.constexpr,
    COLUMNS: tl.constexpr,
    INVERSE: tl.constexpr,
) -> None:
    SIZE: tl.constexpr = 1 << STAGES
    program = tl.program_id(0)
    place = tl.arange(0, RUNS * SIZE)
    line = (program // column_programs).to(tl.int64) * (RUNS * SIZE) + place
    column = (program % column_programs).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)
    if COLUMNS == 1:
        # As a row, so that Triton sees consecutive addresses.
        offsets, mask = line[None, :], (line < lines)[None, :]
    else:
        offsets = (line * inner)[:, None] + column[None, :]
        mask = (line < lines)[:, None] & (column < inner)[None, :]

    x = rotated(load_fp32(source + offsets, mask), SIZE, 1 if COLUMNS == 1 else 0, INVERSE)
    store_rounded(result + offsets, x, mask)


@triton.jit
def rotated(
    x: tl.tensor, SIZE: tl.constexpr, AXIS: tl.constexpr, INVERSE: tl.constexpr
) -> tl.tensor:
    """The rotation of each run of `SIZE` along one side of a tile."""
    place = tl.arange(0, x.shape[AXIS]) % SIZE
    negative = ((_SIGNS >> (place % 16)) ^ (_SIGNS >> (place // 16))) & 1
    factor = tl.where(negative == 1, constant(-(SIZE**-0.5)), constant(SIZE**-0.5))
    factor = tl.expand_dims(factor, 1 - AXIS)
    if not INVERSE:
        x = x * factor
    for stage in tl.static_range(_STAGES):
        if (1 << stage) < SIZE:
            x = _butterfly(x, (1 if AXIS == 1 else x.shape[1]) << stage)
    if INVERSE:
        x = x * factor
    return x


@triton.jit
def _butterfly(x: tl.tensor, DISTANCE: tl.constexpr) -> tl.tensor:
    """Replace each pair of elements `DISTANCE` apart by their sum and their difference.

    A pair's bits, summed, less one's own are the other's. That compiles to nothing within a thread
    and to one shuffle within a warp, where `tl.split` would go through shared memory.
    """
    pairs = tl.reshape(x, (x.numel // (2 * DISTANCE), 2, DISTANCE))
    other = float_of(tl.sum(bits_of(pairs), 1, keep_dims=True) - bits_of(pairs))
    sign = tl.where(tl.arange(0, 2) == 0, 1.0, -1.0)[None, :, None]
    return tl.reshape(other + pairs * sign, x.shape)
