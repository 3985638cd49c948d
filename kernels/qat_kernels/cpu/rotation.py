"""The signed Hadamard rotation, in registers."""

from collections.abc import Callable, Iterator
from functools import partial

import torch

from qat_kernels.cpu.memory import Elements
from qat_kernels.cpu.panels import Lines, Task
from qat_kernels.cpu.tiling import ROTATED_ELEMENTS, Sizes
from qat_kernels.cpu.vectors import (
    F32,
    I16,
    I32,
    I64,
    LANES,
    Value,
    buffer,
    constant,
    intrinsic,
    lane_numbers,
    loop,
    vectors,
    where,
)
from qat_kernels.lowering.plan import HADAMARD_SIGNS

# The lines that fit in the registers at once.
_RADIX = 16


def rotated_vectors(
    source: Lines, task: Task, size: int, across: bool, ragged: bool, inverse: bool = False
) -> Iterator[tuple[Value, Value, Value | None, Value]]:
    """The line, column, count and values of each vector of the task, once rotated."""
    if across:
        for top in loop(task.top, task.bottom, size):
            for column, count in vectors(task.left, task.right, ragged):
                load = partial(_load, source, top, column, count)
                for line, values in _rotated_across(load, size, inverse):
                    yield top + line, column, count, values
        return
    starts, step = range(0, size, LANES), max(size, LANES)
    factors = [_factor((lane_numbers() + start) % size, size) for start in starts]
    for line in loop(task.top, task.bottom):
        for left, count in vectors(task.left, task.right, ragged and size < LANES, step):
            run = [source(line).load(left + start, count) for start in starts]
            if not inverse:
                run = [values * factor for values, factor in zip(run, factors, strict=True)]
            run = _butterflies([_lane_butterflies(values, min(size, LANES)) for values in run])
            for start, values, factor in zip(starts, run, factors, strict=True):
                yield line, left + start, count, values * factor if inverse else values


def rotated_task(
    source: Lines, task: Task, sizes: Sizes, size: int, across: bool, ragged: bool
) -> Lines:
    """Rotate a task into a buffer of the tensor's dtype, from which it is then cast."""
    dtype = source(task.top).dtype
    room = buffer(I32 if dtype == torch.float32 else I16, 2 * ROTATED_ELEMENTS)
    # Long lines are set apart, or a column of them would fall in one set of the cache.
    stride = sizes.task_width + where(sizes.task_width < 256, sizes.width & 0, 2 * LANES)

    def rotated(line: Value) -> Elements:
        return Elements(room + ((line - task.top) * stride - task.left), dtype)

    for line, column, count, values in rotated_vectors(source, task, size, across, ragged):
        (source(line).pointer + (column + sizes.ahead)).prefetch()
        rotated(line).store(column, count, values)
    return rotated


def _load(source: Lines, top: Value, column: Value, count: Value | None, line: Value) -> Value:
    return source(top + line).load(column, count)


def _rotated_across(
    load: Callable[[Value], Value], size: int, inverse: bool
) -> Iterator[tuple[Value, Value]]:
    """Each line of a run, and its vector. A long run goes through a buffer between two rounds."""

    def first_round(start: Value) -> list[Value]:
        lines = [start + i for i in range(min(size, _RADIX))]
        return _butterflies([load(i) if inverse else load(i) * _factor(i, size) for i in lines])

    def finished(line: Value, values: Value) -> tuple[Value, Value]:
        return line, values * _factor(line, size) if inverse else values

    if size <= _RADIX:
        for i, values in enumerate(first_round(constant(0, I64))):
            yield finished(constant(i, I64), values)
        return
    halfway = buffer(F32, size * LANES)
    for group in loop(0, constant(size // _RADIX, I64)):
        for i, values in enumerate(first_round(group * _RADIX)):
            (halfway + (group * _RADIX + i) * LANES).store(values)
    for first in loop(0, constant(_RADIX, I64)):
        lines = [first + i for i in range(0, size, _RADIX)]
        run = _butterflies([(halfway + line * LANES).load() for line in lines])
        yield from map(finished, lines, run)


def _factor(position: Value, size: int) -> Value:
    """The sign of a position in a run, over the square root of its size."""
    signs = constant(HADAMARD_SIGNS, position.element)
    negative = (signs >> (position & 15) ^ signs >> (position >> 4)) & 1
    return where(negative != 0, constant(-(size**-0.5), F32), size**-0.5)


def _lane_butterflies(values: Value, size: int) -> Value:
    """The product of each run of `size` lanes with Sylvester's matrix."""
    for stage in range(size.bit_length() - 1):
        partners = values.take(lane ^ 1 << stage for lane in range(LANES))
        signs = constant([-1 if lane >> stage & 1 else 1 for lane in range(LANES)], F32)
        # A product with ±1 is exact, so it does not matter whether this is fused.
        values = intrinsic("fmuladd", values, signs, partners)
    return values


def _butterflies(run: list[Value]) -> list[Value]:
    """The same product for a run that has one vector for each position."""
    for stage in range(len(run).bit_length() - 1):
        pairs = [(run[i & ~(1 << stage)], run[i | 1 << stage]) for i in range(len(run))]
        run = [a - b if i >> stage & 1 else a + b for i, (a, b) in enumerate(pairs)]
    return run
