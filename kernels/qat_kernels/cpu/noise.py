"""Philox4x32 random bits, at the positions that the reference defines."""

from numba import float32, int32, uint16, uint32, uint64

from qat_kernels.cpu.intrinsics import advance, reinterpret
from qat_kernels.cpu.job import PIECE, Pointer, Struct
from qat_kernels.cpu.runtime import inlined, routine
from qat_kernels.lowering.plan import PHILOX_KEY_STEPS, PHILOX_MULTIPLIERS, PHILOX_ROUNDS

NOISE_WORDS = 4 * PIECE


@inlined
def _philox(seed: int, row: int, column: int) -> tuple[int, int, int, int]:
    key0, key1 = uint32(seed), uint32(seed >> 32)
    a, b, c, d = uint32(column), uint32(column >> 32), uint32(row), uint32(row >> 32)
    for _ in range(PHILOX_ROUNDS):
        first = uint64(a) * uint64(PHILOX_MULTIPLIERS[0])
        second = uint64(c) * uint64(PHILOX_MULTIPLIERS[1])
        a, b = uint32(uint32(second >> 32) ^ b ^ key0), uint32(second)
        c, d = uint32(uint32(first >> 32) ^ d ^ key1), uint32(first)
        key0, key1 = uint32(key0 + PHILOX_KEY_STEPS[0]), uint32(key1 + PHILOX_KEY_STEPS[1])
    return a, b, c, d


@routine
def generate(
    seed: int, row: int, row_step: int, column: int, column_step: int, count: int, words: Pointer
) -> None:
    """Four words for each of `count` evenly spaced positions."""
    for i in range(count):
        drawn = _philox(seed, row + i * row_step, column + i * column_step)
        words[4 * i], words[4 * i + 1], words[4 * i + 2], words[4 * i + 3] = drawn


@routine
def random_thresholds(
    job: Struct, row: int, column: int, count: int, fresh: bool, words: Pointer, thresholds: Pointer
) -> None:
    """The thresholds of `count` neighbours in memory, the first of them at (row, column).

    Across lines, one Philox call serves eight lines, so `words` is reused unless `fresh`.
    """
    halves = advance(reinterpret(words, uint16), column & 7)
    unit = job.step * float32(2.0**-16)
    across = job.across
    if not across or fresh or column & 7 == 0:
        groups = count if across else ((column & 7) + count + 7) >> 3
        generate(job.seed, row, across, column >> 3, 1 - across, groups, words)
    if across:
        for i in range(count):
            thresholds[i] = (float32(int32(halves[8 * i])) + float32(0.5)) * unit
    else:
        for i in range(count):
            thresholds[i] = (float32(int32(halves[i])) + float32(0.5)) * unit
