"""Walking through a task, its panels and their vectors, and reducing over each block."""

from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeAlias

from qat_kernels.cpu.memory import Elements, widened
from qat_kernels.cpu.tiling import PANEL_BLOCKS, PANEL_COLUMNS, Shape, Sizes
from qat_kernels.cpu.vectors import (
    I32,
    LANES,
    Element,
    Pointer,
    Value,
    Variable,
    buffer,
    constant,
    loop,
    maximum,
    minimum,
    vectors,
    when,
)

# Gives the memory of a line, which a column then indexes.
Lines: TypeAlias = Callable[[Value], Elements]


class Task(NamedTuple):
    """Lines [top, bottom) and columns [left, right) of one matrix."""

    batch: Value
    top: Value
    bottom: Value
    left: Value
    right: Value

    @classmethod
    def numbered(cls, number: Value, sizes: Sizes) -> "Task":
        row = number // sizes.tasks_along
        top = row % sizes.tasks_down * sizes.task_lines
        left = number % sizes.tasks_along * sizes.task_width
        bottom = minimum(top + sizes.task_lines, sizes.lines)
        right = minimum(left + sizes.task_width, sizes.width)
        return cls(row // sizes.tasks_down, top, bottom, left, right)

    def lines_of(self, tensor: Elements, sizes: Sizes) -> Lines:
        """This task's matrix within a dense tensor."""
        return lambda line: tensor._replace(
            pointer=tensor.pointer + (self.batch * sizes.lines + line) * sizes.width
        )


class Place(NamedTuple):
    """A vector, and the number of its block in the panel. `used` is None if all lanes are."""

    line: Value
    column: Value
    used: Value | None
    block: Value


class Panel:
    """One band of a task's blocks, side by side.

    Attributes:
        blocks: How many it holds.
        band: The number of its band in the matrix.
        first_block: The number of its first block in that band.
    """

    def __init__(self, task: Task, top: Value, left: Value, shape: Shape, sizes: Sizes) -> None:
        self.shape, self.top, self.left = shape, top, left
        self.bottom = minimum(top + sizes.block_lines, task.bottom)
        self.right = minimum(left + sizes.panel_width, task.right)
        self.block_width = shape.span or sizes.block_width
        self.blocks = (self.right - left - 1) // self.block_width + 1
        self.band, self.first_block = top // sizes.block_lines, left // self.block_width

    def lines(self) -> Iterator[Value]:
        return loop(self.top, self.bottom) if self.shape.tall else iter([self.top])

    def places(self, line: Value) -> Iterator[Place]:
        """The vectors of a line, from left to right."""
        if self.shape.span == 1:
            for column, count in vectors(self.left, self.right, self.shape.ragged):
                yield Place(line, column, count, column - self.left)
        else:
            for _, places in self._runs(line):
                yield from places

    def per_block(self, element: Element) -> Pointer:
        """A buffer with a value for each block."""
        return buffer(element, PANEL_COLUMNS if self.shape.span == 1 else PANEL_BLOCKS)

    def block_vectors(self) -> Iterator[Value]:
        """Where each vector starts in such a buffer. Lanes past the last block mean nothing."""
        return loop(0, self.blocks, LANES)

    def at(self, values: Pointer, place: Place) -> Value:
        """The value of each lane's block."""
        return (values + place.block).load() if self.shape.span == 1 else values[place.block]

    def reduce(
        self,
        source: Lines,
        term: Callable[[Elements, Place], Value],
        combine: Callable[..., Value],
        element: Element,
    ) -> Callable[[Value], Value]:
        """Combine the terms of each block, from zero. Gives the totals of a `block_vectors`."""
        zeros, by_column = constant(0, element, LANES), self.shape.span == 1
        totals = buffer(element, PANEL_COLUMNS if by_column else PANEL_BLOCKS * LANES)
        if by_column:
            for index in self.block_vectors():
                (totals + index).store(zeros)
            for line in self.lines():
                values = source(line)
                for place in self.places(line):
                    cell = totals + place.block
                    cell.store(combine(cell.load(), term(values, place)))
            return lambda index: (totals + index).load()

        # Each block is reduced to one vector, and then 16 of those to a lane each.
        if self.shape.tall:
            for block in loop(0, self.blocks):
                (totals + block * LANES).store(zeros)
        for line in self.lines():
            values = source(line)
            for block, places in self._runs(line):
                cell = totals + block * LANES
                total = Variable(cell.load() if self.shape.tall else zeros)
                for place in places:
                    total.set(combine(total.get(), term(values, place)))
                cell.store(total.get())
        return lambda index: _lane_for_each(
            [(totals + (index + i) * LANES).load() for i in range(LANES)], combine
        )

    def amax(self, source: Lines) -> Callable[[Value], Value]:
        """As `reduce`, for the fp32 bits of each block's largest magnitude."""
        pointer, dtype = source(self.top)
        totals = self.reduce(
            source, lambda line, at: line.magnitudes(at.column, at.used), maximum, pointer.element
        )
        return lambda index: widened(totals(index), dtype).view(I32)

    def _runs(self, line: Value) -> Iterator[tuple[Value, Iterator[Place]]]:
        """Each block, and its vectors in one line."""
        span = self.shape.span
        if not span:
            for block in loop(0, self.blocks):
                yield block, self._run(line, block)
            return
        full = (self.right - self.left) // span
        for block in loop(0, full):
            start = self.left + block * span
            yield block, (Place(line, start + i, None, block) for i in range(0, span, LANES))
        if self.shape.ragged:
            with when(full < self.blocks):
                yield full, self._run(line, full)

    def _run(self, line: Value, block: Value) -> Iterator[Place]:
        start = self.left + block * self.block_width
        stop = minimum(start + self.block_width, self.right)
        for column, count in vectors(start, stop, self.shape.ragged):
            yield Place(line, column, count, block)


def panels(task: Task, shape: Shape, sizes: Sizes) -> Iterator[Panel]:
    for top in loop(task.top, task.bottom, sizes.block_lines):
        for left in loop(task.left, task.right, sizes.panel_width):
            yield Panel(task, top, left, shape, sizes)


def _lane_for_each(parts: list[Value], combine: Callable[..., Value]) -> Value:
    """Lane i of the result combines the lanes of `parts[i]`. Each step halves their number."""
    while (half := len(parts) // 2) > 0:
        lower = [lane - half + LANES if lane & half else lane for lane in range(LANES)]
        upper = [lane + half for lane in lower]
        pairs = zip(parts[:half], parts[half:], strict=True)
        parts = [combine(a.take(lower, b), a.take(upper, b)) for a, b in pairs]
    return parts[0]
