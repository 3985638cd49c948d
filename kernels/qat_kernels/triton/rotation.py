"""The signed Hadamard rotation of a tile."""

import triton
import triton.language as tl

from qat_kernels.cast import HADAMARD_SIZES
from qat_kernels.lowering.plan import HADAMARD_SIGNS
from qat_kernels.triton.numbers import bits_of, constant, float_of

_SIGNS = tl.constexpr(HADAMARD_SIGNS)
_STAGES = tl.constexpr(max(HADAMARD_SIZES).bit_length() - 1)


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
            x = _butterfly(x, (1 if AXIS == 1 else x.shape[1]) << stage, stage < 5)
    if INVERSE:
        x = x * factor
    return x


@triton.jit
def _butterfly(x: tl.tensor, DISTANCE: tl.constexpr, IN_A_WARP: tl.constexpr) -> tl.tensor:
    """Replace each pair of elements `DISTANCE` apart by their sum and their difference."""
    pairs = tl.reshape(x, (x.numel // (2 * DISTANCE), 2, DISTANCE))
    if IN_A_WARP:
        # A pair's bits, summed, less one's own are the other's. That compiles to nothing within a
        # thread and to one shuffle between two, where a split goes through shared memory.
        other = float_of(tl.sum(bits_of(pairs), 1, keep_dims=True) - bits_of(pairs))
        pairs = other + pairs * tl.where(tl.arange(0, 2) == 0, 1.0, -1.0)[None, :, None]
    else:
        first, second = tl.split(tl.permute(pairs, (0, 2, 1)))
        pairs = tl.permute(tl.join(first + second, first - second), (0, 2, 1))
    return tl.reshape(pairs, x.shape)
