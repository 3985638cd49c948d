"""The signed Hadamard rotation of a tensor seen as [runs, size, inner]."""

import triton
import triton.language as tl

from qat_kernels.lowering.plan import HADAMARD_SIGNS
from qat_kernels.triton.numbers import constant, load_fp32, store_rounded

_SIGNS = tl.constexpr(HADAMARD_SIGNS)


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

    negative = ((_SIGNS >> (place % SIZE % 16)) ^ (_SIGNS >> (place % SIZE // 16))) & 1
    factor = tl.where(negative == 1, constant(-(SIZE**-0.5)), constant(SIZE**-0.5))
    factor = factor[None, :] if COLUMNS == 1 else factor[:, None]
    x = load_fp32(source + offsets, mask)
    if not INVERSE:
        x = x * factor
    for stage in tl.static_range(STAGES):
        x = _butterfly(x, COLUMNS << stage)
    if INVERSE:
        x = x * factor
    store_rounded(result + offsets, x, mask)


@triton.jit
def _butterfly(x: tl.tensor, DISTANCE: tl.constexpr) -> tl.tensor:
    """Replace each pair of elements `DISTANCE` apart by their sum and their difference."""
    pairs = tl.reshape(x, (x.numel // (2 * DISTANCE), 2, DISTANCE))
    first, second = tl.split(tl.permute(pairs, (0, 2, 1)))
    return tl.reshape(tl.permute(tl.join(first + second, first - second), (0, 2, 1)), x.shape)
