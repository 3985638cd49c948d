"""Philox4x32 random bits, at the positions that the reference defines."""

import triton
import triton.language as tl

from qat_kernels.lowering.plan import PHILOX_ROUNDS
from qat_kernels.triton.numbers import constant, float_of

_ROUNDS = tl.constexpr(PHILOX_ROUNDS)


@triton.jit
def _draw(seed: tl.tensor, row: tl.tensor, column: tl.tensor) -> tuple[tl.tensor, ...]:
    """Four words for each (row, column)."""
    row, column = tl.broadcast(row.to(tl.int64), column.to(tl.int64))
    low, high = column.to(tl.uint32), (column >> 32).to(tl.uint32)
    return tl.philox(seed, low, high, row.to(tl.uint32), (row >> 32).to(tl.uint32), _ROUNDS)


@triton.jit
def random_fraction(seed: tl.tensor, row: tl.tensor, block: tl.tensor) -> tl.tensor:
    """An integer in [1, 2^23] for each block, to compare with the fraction bits of its amax."""
    word, _, _, _ = _draw(seed, row, ~block)
    return (word >> 9).to(tl.int32) + 1


@triton.jit
def _uniform(half: tl.tensor, GRID: tl.constexpr) -> tl.tensor:
    """(half + 0.5) / 2^16 steps, by way of a float's fraction bits: conversions are slow."""
    carrier = float_of(half | ((127 + 7 + GRID.headroom - GRID.precision) << 23))
    return carrier - constant((128.0 - 2.0**-17) * GRID.step)


@triton.jit
def _halves(word: tl.tensor, GRID: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    return _uniform(word & 0xFFFF, GRID), _uniform(word >> 16, GRID)


@triton.jit
def grouped_noise(
    seed: tl.tensor,
    rows: tl.tensor,
    group_starts: tl.tensor,
    GRID: tl.constexpr,
    ACROSS: tl.constexpr,
) -> tl.tensor:
    """A tile of thresholds between 0 and a step, for columns in aligned groups of eight."""
    if ACROSS:
        a, b, c, d = _draw(seed, rows[None, :], group_starts[:, None] >> 3)
    else:
        a, b, c, d = _draw(seed, rows[:, None], group_starts[None, :] >> 3)
    # Each join adds a faster-running dimension, so the last one pairs a word's two halves.
    words = tl.join(tl.join(a, c), tl.join(b, d))
    low, high = _halves(words, GRID)
    noise = tl.join(low, high)
    if ACROSS:
        noise = tl.permute(noise, (0, 2, 3, 4, 1))
        noise = tl.reshape(noise, (group_starts.shape[0] * 8, rows.shape[0]))
    else:
        noise = tl.reshape(noise, (rows.shape[0], group_starts.shape[0] * 8))
    return noise


@triton.jit
def scattered_noise(
    seed: tl.tensor, rows: tl.tensor, columns: tl.tensor, GRID: tl.constexpr
) -> tl.tensor:
    """The same thresholds at any positions, with one Philox call for each."""
    a, b, c, d = _draw(seed, rows, columns >> 3)
    second = (columns & 2) != 0
    word = tl.where((columns & 4) != 0, tl.where(second, d, c), tl.where(second, b, a))
    low, high = _halves(word, GRID)
    return tl.where((columns & 1) != 0, high, low)
