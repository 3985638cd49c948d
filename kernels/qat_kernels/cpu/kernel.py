"""The cast kernel. Each panel is measured, given its scales and rounded while it is in cache.

The options are branches around whole loops, so a compilation serves every format and dtype.
"""

from collections.abc import Callable

from numba import float32, int32, int64, uint32

from qat_kernels.cpu.codes import write_codes, write_scales
from qat_kernels.cpu.intrinsics import atomic_add, atomic_max, float_of, pointer, stack
from qat_kernels.cpu.job import (
    BUFFER,
    BY_CHANCE,
    CLIP,
    DIRECTED,
    FP32,
    FP32_SCALE,
    MEASURE_AMAX,
    MEASURE_GAIN,
    NEAREST_EVEN,
    NO_SCALE,
    PIECE,
    STOCHASTIC,
    Pointer,
    Struct,
)
from qat_kernels.cpu.lowest_error import prefer_lower_error
from qat_kernels.cpu.memory import INF, load, store
from qat_kernels.cpu.noise import NOISE_WORDS, random_thresholds
from qat_kernels.cpu.panels import (
    Panel,
    block_amax,
    locate,
    offset,
    random_fractions,
    read,
    source_line,
    spread,
)
from qat_kernels.cpu.rounding import round_nearest_saturating, round_values, thresholds_by_sign
from qat_kernels.cpu.runtime import inlined
from qat_kernels.cpu.scales import boost_of, choose_scales


def cast_kernel(fast_path: bool, by_error: bool, packs: bool) -> Callable[[int, int, Struct], None]:
    """The kernel with only the code that some casts need, so that it compiles quickly.

    Args:
        fast_path: Only nearest-even rounding with saturation, which also runs faster.
        by_error: With the "mse" scale rule.
        packs: Write codes and scales, and not values.
    """
    # Numba drops a branch on whether an argument is None.
    to_codes = True if packs else None

    def cast_panels(begin: int, end: int, job: Struct) -> None:
        buffer, amax = stack(BUFFER, float32), stack(BUFFER, int32)
        encode, decode = stack(BUFFER, float32), stack(BUFFER, float32)
        bump_from, stored = stack(BUFFER, int32), stack(BUFFER, float32)
        measure = job.stage == MEASURE_AMAX or (job.scale != NO_SCALE and not job.whole)
        peak, gain = int32(0), 0
        amax[0] = 0 if measure else pointer(job.measured_amax, int32)[0]
        for index in range(begin, end):
            panel = locate(job, index)
            if measure:
                block_amax(job, panel, buffer, amax)
            if job.stage == MEASURE_AMAX:
                peak = max(peak, amax[0])
                continue
            # A block that spans panels has the same scale in each.
            if measure or job.stage == MEASURE_GAIN or index == begin:
                for i in range(panel.blocks):
                    bump_from[i] = job.threshold
                if not fast_path:  # noqa: SIM102 (Numba drops only a branch on a bare constant)
                    if job.rule == BY_CHANCE:
                        random_fractions(job, panel, bump_from)
                choose_scales(
                    job, panel.blocks, amax, bump_from, job.target, encode, decode, stored
                )
                spread(panel, encode)
                spread(panel, decode)
                if by_error:
                    gain += prefer_lower_error(job, panel, amax, encode, decode, stored)
            if job.stage == MEASURE_GAIN:
                continue
            if packs:
                write_scales(job, panel, stored)
                for i in range(panel.blocks * panel.run):
                    decode[i] = 1
            if fast_path:
                _apply_fast_path(job, panel, buffer, encode, decode)
            else:
                _apply(job, panel, buffer, encode, decode, to_codes)
        if job.stage == MEASURE_AMAX:
            atomic_max(pointer(job.measured_amax, int32), peak)
        elif job.stage == MEASURE_GAIN:
            atomic_add(pointer(job.measured_gain, int64), gain)

    return cast_panels


@inlined
def _apply_fast_path(
    job: Struct, panel: Panel, buffer: Pointer, encode: Pointer, decode: Pointer
) -> None:
    spare = stack(BUFFER, float32)
    one_piece = panel.bottom - panel.top == 1 and panel.right - panel.left <= PIECE
    widened = one_piece and job.dtype != FP32 and not job.whole
    # LLVM would not vectorise a loop that wrote where it reads.
    direct = job.dtype == FP32 and job.source != job.result
    for line in range(panel.top, panel.bottom):
        for column in range(panel.left, panel.right, PIECE):
            count, start = min(PIECE, panel.right - column), offset(job, panel, line, column)
            values = buffer if widened else read(job, panel, line, column, count, buffer)
            result = pointer(job.result + 4 * start, float32) if direct else spare
            round_nearest_saturating(job, count, values, encode, decode, result)
            if not direct:
                store(job.dtype, job.result, start, count, spare)


@inlined
def _apply(
    job: Struct,
    panel: Panel,
    buffer: Pointer,
    encode: Pointer,
    decode: Pointer,
    to_codes: bool | None,
) -> None:
    result, spare, words = (
        stack(BUFFER, float32),
        stack(BUFFER, float32),
        stack(NOISE_WORDS, uint32),
    )
    boost, directed = boost_of(job), job.rounding != NEAREST_EVEN
    # An fp32 scale from an amax that covers the block neither clips nor overflows.
    fits = job.scale == FP32_SCALE and (
        job.tensor_amax < 0 or pointer(job.measured_amax, int32)[0] <= job.tensor_amax
    )
    saturate = fits or job.overflow == job.largest
    # Codes are not scaled back, and so meet no dtype's limit.
    limit = job.limit if to_codes is None else float_of(INF)
    largest = float_of(INF) if fits else job.largest
    for line in range(panel.top, panel.bottom):
        for column in range(panel.left, panel.right, PIECE):
            count, start = min(PIECE, panel.right - column), offset(job, panel, line, column)
            values = read(job, panel, line, column, count, buffer)
            if job.stage == CLIP:
                grad = load(job.dtype, job.grad, start, count, spare)
                for i in range(count):
                    clipped, passed = abs((values[i] * boost) * encode[i]) > largest, grad[i]
                    result[i] = float32(0) if clipped else passed
            else:
                if job.rounding == DIRECTED:
                    thresholds_by_sign(job, count, values, spare)
                elif job.rounding == STOCHASTIC:
                    row = panel.batch * job.width + column if job.across else source_line(job, line)
                    along = line if job.across else column
                    fresh = line == panel.top or panel.right - panel.left > PIECE
                    random_thresholds(job, row, along, count, fresh, words, spare)
                round_values(
                    job,
                    count,
                    values,
                    boost,
                    encode,
                    decode,
                    directed,
                    spare,
                    saturate,
                    limit,
                    result,
                )
            if to_codes is None:
                store(job.dtype, job.result, start, count, result)
            if to_codes is not None:
                write_codes(job, line, column, count, result)
