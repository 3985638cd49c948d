"""Panels, the unit of work: where one lies, and the amax and the scales of its blocks."""

from typing import NamedTuple

from numba import int32, int64, uint32

from qat_kernels.cpu.intrinsics import (
    advance,
    pointer,
    reinterpret,
    stack,
    vector_amax,
    vector_fill,
)
from qat_kernels.cpu.job import BUFFER, PIECE, Pointer, Struct
from qat_kernels.cpu.memory import MAGNITUDE, load
from qat_kernels.cpu.noise import NOISE_WORDS, generate
from qat_kernels.cpu.runtime import inlined, routine


class Panel(NamedTuple):
    """Lines [top, bottom) and columns [left, right) of a matrix, holding `blocks` blocks.

    It is at most a piece wide, unless it is a single block. Within a piece, a block is `run` long.
    """

    batch: int
    top: int
    bottom: int
    left: int
    right: int
    blocks: int
    run: int


@inlined
def locate(job: Struct, index: int) -> Panel:
    band, left = index // job.panels_per_band, index % job.panels_per_band * job.panel_width
    top = band % job.bands * job.block_lines
    right = min(left + job.panel_width, job.width)
    blocks = (right - left + job.block_width - 1) // job.block_width
    bottom = min(top + job.block_lines, job.lines)
    return Panel(band // job.bands, top, bottom, left, right, blocks, min(job.block_width, PIECE))


@inlined
def offset(job: Struct, panel: Panel, line: int, column: int) -> int:
    return (panel.batch * job.lines + line) * job.width + column


@inlined
def source_line(job: Struct, line: int) -> int:
    """The line of the source that a line of the result comes from."""
    return pointer(job.rows, int64)[line] if job.rows else line


@inlined
def read(job: Struct, panel: Panel, line: int, column: int, count: int, buffer: Pointer) -> Pointer:
    start = offset(job, panel, source_line(job, line), column)
    return load(job.dtype, job.source, start, count, buffer)


@routine
def block_amax(job: Struct, panel: Panel, buffer: Pointer, amax: Pointer) -> None:
    """Magnitudes compare as their bits do, and an integer maximum keeps NaN.

    A panel of one piece that had to be widened to fp32 is left in `buffer`.
    """
    places = panel.blocks * panel.run
    if panel.bottom - panel.top == 1 and panel.right - panel.left == places:
        columns = reinterpret(read(job, panel, panel.top, panel.left, places, buffer), int32)
    else:
        columns = stack(BUFFER, int32)
        for i in range(places):
            columns[i] = 0
        for line in range(panel.top, panel.bottom):
            for column in range(panel.left, panel.right, PIECE):
                count = min(PIECE, panel.right - column)
                bits = reinterpret(read(job, panel, line, column, count, buffer), int32)
                for i in range(count):
                    columns[i] = max(columns[i], int32(bits[i] & MAGNITUDE))

    for block in range(panel.blocks):
        run = advance(columns, block * panel.run)
        if panel.run == 32:
            amax[block] = vector_amax(run, 32)
        elif panel.run == 16:
            amax[block] = vector_amax(run, 16)
        elif panel.run == 1:
            amax[block] = run[0] & MAGNITUDE
        else:
            peak = int32(0)
            for i in range(panel.run):
                peak = max(peak, int32(run[i] & MAGNITUDE))
            amax[block] = peak


@routine
def spread(panel: Panel, values: Pointer) -> None:
    """Turn a value for each block into a value for each column, in place."""
    if panel.run == 1:
        return
    for block in range(panel.blocks - 1, -1, -1):
        value, run = values[block], advance(values, block * panel.run)
        if panel.run == 32:
            vector_fill(run, 32, value)
        elif panel.run == 16:
            vector_fill(run, 16, value)
        else:
            for i in range(panel.run):
                run[i] = value


@inlined
def random_fractions(job: Struct, panel: Panel, fractions: Pointer) -> None:
    """An integer in [1, 2^23] for each block, to compare with the fraction bits of its amax."""
    words = stack(NOISE_WORDS, uint32)
    band, first = panel.top // job.block_lines, panel.left // job.block_width
    if job.whole:
        row, block = int64(0), int64(0)
    elif job.across:
        row, block = panel.batch * job.blocks_per_band + first, band
    else:
        row, block = source_line(job, band), first
    generate(job.seed, row, job.across, ~block, job.across - 1, panel.blocks, words)
    for i in range(panel.blocks):
        fractions[i] = (words[4 * i] >> 9) + 1
