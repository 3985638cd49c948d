"""The signed Hadamard rotation of a tensor seen as [runs, size, inner]."""

from numba import float32

from qat_kernels.cpu.intrinsics import advance, stack
from qat_kernels.cpu.job import Pointer, Struct
from qat_kernels.cpu.memory import load, store
from qat_kernels.cpu.runtime import inlined, routine
from qat_kernels.lowering.plan import HADAMARD_SIGNS

# A task turns TILE // size vectors at once, one in each column, so that every sum vectorises.
TILE = 4096


def rotate_tiles(begin: int, end: int, job: Struct) -> None:
    tile, flat = stack(TILE, float32), stack(TILE, float32)
    size, inner, columns = job.size, job.inner, TILE // job.size
    per_run = (inner + columns - 1) // columns
    for index in range(begin, end):
        if inner == 1:
            count, start = min(columns, job.runs - index * columns), index * TILE
            _transpose(load(job.dtype, job.source, start, count * size, flat), count, size, tile)
            _rotate(job, tile, count)
            _transpose(tile, size, count, flat)
            store(job.dtype, job.result, start, count * size, flat)
        else:
            left = index % per_run * columns
            count, start = min(columns, inner - left), index // per_run * size * inner + left
            for line in range(size):
                values = load(job.dtype, job.source, start + line * inner, count, flat)
                for i in range(count):
                    tile[line * count + i] = values[i]
            _rotate(job, tile, count)
            for line in range(size):
                store(
                    job.dtype, job.result, start + line * inner, count, advance(tile, line * count)
                )


@routine
def _transpose(source: Pointer, rows: int, columns: int, result: Pointer) -> None:
    for row in range(rows):
        for column in range(columns):
            result[column * rows + row] = source[row * columns + column]


@routine
def _rotate(job: Struct, tile: Pointer, count: int) -> None:
    if not job.inverse:
        _sign_and_normalise(job, tile, count)
    distance = count
    while distance < job.size * count:
        for start in range(0, job.size * count, 2 * distance):
            first, second = advance(tile, start), advance(tile, start + distance)
            for i in range(distance):
                first[i], second[i] = first[i] + second[i], first[i] - second[i]
        distance *= 2
    if job.inverse:
        _sign_and_normalise(job, tile, count)


@inlined
def _sign_and_normalise(job: Struct, tile: Pointer, count: int) -> None:
    for line in range(job.size):
        negative = ((HADAMARD_SIGNS >> (line & 15)) ^ (HADAMARD_SIGNS >> (line >> 4))) & 1
        factor, values = float32(-job.norm if negative else job.norm), advance(tile, line * count)
        for i in range(count):
            values[i] *= factor
