"""How a tensor is cut up: into tasks for the threads, and each task into panels of whole blocks.

A panel is measured, given its scales and rounded while it is in the cache.
"""

import math
from typing import Any, NamedTuple

from qat_kernels.cpu.vectors import LANES
from qat_kernels.lowering.layout import Layout

# The most blocks in a panel; and the most columns, where each is a block.
PANEL_BLOCKS, PANEL_COLUMNS = 64, 1024
# The most elements in a task that is rotated, which waits in a buffer for its cast.
ROTATED_ELEMENTS = 32768
# The elements that a task should have, so that finding it takes little of its time.
_TASK = 4096
# Fewer elements than this are not worth waking another thread for.
_GRAIN = 32768


class Shape(NamedTuple):
    """What a kernel is compiled for. It holds no size that differs from one batch to the next.

    Attributes:
        span: A block's width where that has code of its own, or else 0.
        tall: A block has several lines.
        ragged: A line of a block may end in a short vector.
    """

    span: int
    tall: bool
    ragged: bool
    across: bool
    whole: bool
    stacked: bool


class Sizes(NamedTuple):
    """What a kernel is told at run time: integers here, and `Value`s within it.

    Attributes:
        ahead: How many elements on lies the part of the tensor that a thread reads next.
    """

    lines: Any
    width: Any
    block_lines: Any
    block_width: Any
    blocks_per_band: Any
    panel_width: Any
    task_lines: Any
    task_width: Any
    tasks_down: Any
    tasks_along: Any
    ahead: Any


class Tiling(NamedTuple):
    """A tensor as so many `tasks`, of which a thread should take at least `grain`."""

    shape: Shape
    sizes: Sizes
    tasks: int
    grain: int

    @property
    def holds_rotation(self) -> bool:
        return self.sizes.task_lines * self.sizes.task_width <= ROTATED_ELEMENTS


def tiling_of(layout: Layout, one_scale: bool, threads: int = 1) -> Tiling:
    """With `one_scale`, blocks do not matter, and panels are cut for speed alone."""
    block = _fastest_block(layout) if one_scale else (layout.block_lines, layout.block_width)
    widest = _TASK
    if block[0] > 32:  # tall blocks make few bands; narrower panels keep every thread busy
        widest = 64 * max(1, layout.width * layout.batches * layout.bands // (64 * threads))
    return _tiling(layout, one_scale, block, block, widest)


def rotating_tiling(layout: Layout, one_scale: bool, size: int) -> Tiling:
    """The tiling whose tasks also hold whole runs of a rotation of `size`."""
    lines, width = _fastest_block(layout) if one_scale else (layout.block_lines, layout.block_width)
    if not layout.across:
        return _tiling(layout, one_scale, (lines, width), (lines, math.lcm(width, size)), _TASK)
    if one_scale:
        lines, width = max(lines, size), min(width, ROTATED_ELEMENTS // size)
    task_lines = math.lcm(lines, size)
    widest = ROTATED_ELEMENTS // task_lines
    return _tiling(layout, one_scale, (lines, width), (task_lines, width), widest)


def _fastest_block(layout: Layout) -> tuple[int, int]:
    if layout.across:  # eight lines share their random bits
        return min(8, layout.lines), min(layout.width, PANEL_COLUMNS)
    return 1, min(layout.width, _TASK)


def _tiling(
    layout: Layout, one_scale: bool, block: tuple[int, int], unit: tuple[int, int], widest: int
) -> Tiling:
    """Tasks that are multiples of `unit`, in panels no wider than `widest` or than one block."""
    (block_lines, block_width), (task_lines, step), width = block, unit, layout.width
    span = block_width if block_width in (1, LANES, 2 * LANES) and not one_scale else 0
    widest = min(widest, _TASK, PANEL_COLUMNS if span == 1 else PANEL_BLOCKS * block_width)
    panel_width = step * (widest // step) or block_width * max(1, widest // block_width)
    step = math.lcm(step, panel_width)
    task_width = min(width, step * max(1, _TASK // (task_lines * step)))
    task_lines *= max(1, _TASK // (task_lines * task_width))
    down, along = -(-layout.lines // task_lines), -(-width // task_width)

    ragged = width % max(span, LANES) != 0 or (panel_width if span else block_width) % LANES != 0
    shape = Shape(span, block_lines > 1, ragged, layout.across, layout.whole, layout.stacked)
    ahead = panel_width if panel_width < width else block_lines * width
    blocks = *block, layout.blocks_per_band, panel_width
    sizes = Sizes(layout.lines, width, *blocks, task_lines, task_width, down, along, ahead)
    tasks = layout.batches * down * along
    return Tiling(shape, sizes, tasks, -(-_GRAIN * tasks // layout.numel))
