"""Philox4x32 random bits, at the positions that the reference defines."""

from qat_kernels.cpu.vectors import (
    F32,
    I16,
    I32,
    I64,
    LANES,
    Value,
    Variable,
    buffer,
    constant,
    lane_numbers,
    loop,
    minimum,
    when,
    where,
)
from qat_kernels.lowering.call import Origin
from qat_kernels.lowering.plan import PHILOX_KEY_STEPS, PHILOX_MULTIPLIERS, PHILOX_ROUNDS, Grid

_WORD = 0xFFFFFFFF
# The columns whose random bits are made at a time.
_WINDOW = 1024
# One Philox call serves eight neighbours along the cast's dimension.
_SHARE = 8


def random_fraction(seed: Value, row: Value, block: Value) -> Value:
    """An integer in [0, 2^23) for each block. Negative columns keep it apart from the elements'."""
    return _philox(seed, row, ~block)[0].to(I32) >> 9


class Noise:
    """Thresholds between 0 and a step, for the elements of a panel, which are visited in order.

    Args:
        seed: The cast's seed.
        across: Whether the cast's dimension runs from one line to the next.
        right: Where the panel's columns end.
        origin: Where the tensor starts, if it is a shard.
    """

    def __init__(self, seed: Value, across: bool, right: Value, origin: Origin | None) -> None:
        self._seed, self._across, self._right, self._origin = seed, across, right, origin
        self._plane = _WINDOW + 2 * LANES  # across lines, each of a call's four words has a plane
        self._words = buffer(I32, 4 * self._plane if across else _WINDOW)
        self._start, self._stop = (Variable(constant(0, I64)) for _ in range(2))

    def start_line(self, line: Value, left: Value) -> None:
        """Forget the bits at hand, unless this line shares them with the one before."""
        shared = (line % _SHARE != 0) & (self._start.get() <= left) if self._across else None
        self._stop.set(constant(0, I64) if shared is None else where(shared, self._stop.get(), 0))

    def thresholds(
        self, first_row: Value, line: Value, column: Value, count: Value | None, grid: Grid
    ) -> Value:
        """For a vector of a line. Across lines, column c is the cast's row `first_row + c`."""
        with when(column + (LANES if count is None else count) > self._stop.get()):
            start = column if self._across else column & -_SHARE
            stop = minimum(start + _WINDOW, self._right)
            self._start.set(start)
            self._stop.set(stop)
            if self._across:
                self._fill_planes(first_row + start, line // _SHARE, stop - start)
            else:
                self._fill_row(line, start // _SHARE, stop - start)
        index = column - self._start.get()
        if self._across:
            words = (self._words + (line % _SHARE // 2 * self._plane + index)).load()
            halves = (words >> (line % 2 * 16).to(I32)) & 0xFFFF
        else:
            halves = (self._words.view(I16) + index).load().to(I32)
        # (half + 0.5) / 2^16 steps, by way of a float's fraction bits.
        carrier = (halves | (127 + 7 + grid.headroom - grid.precision) << 23).view(F32)
        return carrier - (128.0 - 2.0**-17) * grid.step

    def _fill_planes(self, row: Value, group: Value, columns: Value) -> None:
        for index in loop(0, columns, LANES):
            for plane, word in enumerate(self._draw(row + index + lane_numbers(I64), group)):
                (self._words + (index + plane * self._plane)).store(word.to(I32))

    def _fill_row(self, row: Value, group: Value, columns: Value) -> None:
        for index in loop(0, (columns + _SHARE - 1) // _SHARE, LANES):
            a, b, c, d = self._draw(row, group + index + lane_numbers(I64))
            first, second = a & _WORD | b << 32, c & _WORD | d << 32
            in_turn = (lane + half for lane in range(LANES) for half in (0, LANES))
            (self._words + 4 * index).store(first.take(in_turn, second).view(I32))

    def _draw(self, row: Value, group: Value) -> tuple[Value, ...]:
        if self._origin is not None:
            row, group = row + self._origin.row, group + self._origin.column // _SHARE
        return _philox(self._seed, row, group)


def _philox(seed: Value, row: Value, column: Value) -> tuple[Value, ...]:
    """Four words, each in the low half of a 64-bit lane, where one instruction multiplies it."""
    keys, a, b, c, d = (seed, seed >> 32), column, column >> 32, row, row >> 32
    for _ in range(PHILOX_ROUNDS):
        first, second = (a & _WORD) * PHILOX_MULTIPLIERS[0], (c & _WORD) * PHILOX_MULTIPLIERS[1]
        a, b, c, d = second >> 32 ^ b ^ keys[0], second, first >> 32 ^ d ^ keys[1], first
        keys = keys[0] + PHILOX_KEY_STEPS[0], keys[1] + PHILOX_KEY_STEPS[1]
    return a, b, c, d
