"""The "mse" rule: of two scales, each block takes the one with the lower squared error."""

from numba import boolean, float32, int32, int64

from qat_kernels.cpu.intrinsics import float_of, pointer, stack
from qat_kernels.cpu.job import BUFFER, DIRECTED, MEASURE_GAIN, PIECE, Pointer, Struct
from qat_kernels.cpu.memory import INF
from qat_kernels.cpu.panels import Panel, read, spread
from qat_kernels.cpu.rounding import round_values, thresholds_by_sign
from qat_kernels.cpu.runtime import inlined
from qat_kernels.cpu.scales import FRACTION, boost_of, choose_scales


@inlined
def prefer_lower_error(
    job: Struct, panel: Panel, amax: Pointer, encode: Pointer, decode: Pointer, stored: Pointer
) -> int:
    """Put the second scale in place of the first where it gains. Return the first block's gain."""
    other_encode, other_decode = stack(BUFFER, float32), stack(BUFFER, float32)
    other_stored = stack(BUFFER, float32)
    always, norm, gains = stack(BUFFER, int32), stack(BUFFER, float32), stack(BUFFER, int64)
    for i in range(panel.blocks):
        always[i] = 0
        norm[i] = float_of(INF - max(int32(amax[i] & INF), int32(FRACTION + 1)))
    choose_scales(
        job, panel.blocks, amax, always, job.second_target, other_encode, other_decode, other_stored
    )
    spread(panel, other_encode)
    spread(panel, other_decode)
    spread(panel, norm)

    for i in range(panel.blocks * panel.run):
        gains[i] = 0
    if job.whole and job.stage != MEASURE_GAIN:
        gains[0] = pointer(job.measured_gain, int64)[0]
    else:
        _add_gains(job, panel, norm, (encode, decode), (other_encode, other_decode), gains)

    gain = 0
    for block in range(panel.blocks - 1, -1, -1):
        gain = 0
        for i in range(block * panel.run, (block + 1) * panel.run):
            gain += gains[i]
        if gain > 0:
            stored[block] = other_stored[block]
            for i in range(block * panel.run, (block + 1) * panel.run):
                encode[i], decode[i] = other_encode[i], other_decode[i]
    return gain


@inlined
def _add_gains(
    job: Struct,
    panel: Panel,
    norm: Pointer,
    first: tuple[Pointer, Pointer],
    second: tuple[Pointer, Pointer],
    gains: Pointer,
) -> None:
    """Add up, for each column, how much lower the squared error is under the second scale."""
    buffer, thresholds = stack(BUFFER, float32), stack(BUFFER, float32)
    before, after = stack(BUFFER, float32), stack(BUFFER, float32)
    boost, directed, unit = boost_of(job), job.rounding == DIRECTED, float32(job.gain_unit)
    for line in range(panel.top, panel.bottom):
        for column in range(panel.left, panel.right, PIECE):
            count = min(PIECE, panel.right - column)
            values = read(job, panel, line, column, count, buffer)
            if directed:
                thresholds_by_sign(job, count, values, thresholds)
            for scale, result in ((first, before), (second, after)):
                mode = directed, thresholds, boolean(True), job.limit
                round_values(job, count, values, boost, scale[0], scale[1], *mode, result)
            for i in range(count):
                old, new = (values[i] - before[i]) * norm[i], (values[i] - after[i]) * norm[i]
                gain = (old - new) * (old + new)
                gain = gain if gain < float32(16) else float32(16)
                gains[i] += int64((gain if gain > float32(-16) else float32(-16)) * unit)
