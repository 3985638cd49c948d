"""Writing a buffer of rounded values as packed codes, and the kernel that reads them back."""

from numba import float32, int32, uint8, uint16

from qat_kernels.cpu.intrinsics import bits_of, float_of, pointer, stack
from qat_kernels.cpu.job import BUFFER, E8M0_SCALE, FP32_SCALE, NO_SCALE, PIECE, Pointer, Struct
from qat_kernels.cpu.memory import INF, MAGNITUDE, NAN, SIGN, store
from qat_kernels.cpu.panels import Panel, locate, offset, spread
from qat_kernels.cpu.runtime import inlined, routine
from qat_kernels.cpu.scales import tensor_level, two_level_decode
from qat_kernels.lowering.plan import SCALE_GRID

_SCALE_CODING = SCALE_GRID.normal, SCALE_GRID.anchor, SCALE_GRID.rebias, SCALE_GRID.precision
_SCALE_NAN = SCALE_GRID.nan_code


@inlined
def _magnitude_code(magnitude: int, normal: int, anchor: int, rebias: int, precision: int) -> int:
    small = int32(bits_of(float_of(magnitude) + float_of(anchor)) - anchor)
    return (
        small
        if magnitude < int32(normal)
        else int32(int32(magnitude - rebias) >> ((23 - precision) & 31))
    )


@inlined
def _first_scale(job: Struct, panel: Panel) -> int:
    band, block = panel.top // job.block_lines, panel.left // job.block_width
    return 0 if job.whole else band * job.blocks_per_band + block


@routine
def write_scales(job: Struct, panel: Panel, stored: Pointer) -> None:
    if job.scale == NO_SCALE or (job.whole and panel.top + panel.left > 0):
        return
    if job.packed_amax and panel.top + panel.left == 0:
        pointer(job.packed_amax, int32)[0] = job.tensor_amax
    first = _first_scale(job, panel)
    singles, codes = pointer(job.scales + 4 * first, float32), pointer(job.scales + first, uint8)
    for i in range(panel.blocks):
        bits = bits_of(stored[i])
        if job.scale == FP32_SCALE:
            singles[i] = stored[i]
        elif job.scale == E8M0_SCALE:
            codes[i] = bits >> 23
        else:
            codes[i] = _SCALE_NAN if bits > INF else _magnitude_code(bits, *_SCALE_CODING)


@inlined
def _code_address(job: Struct, line: int, column: int) -> int:
    return job.codes + line * ((job.width * job.slot + 7) >> 3) + (column * job.slot >> 3)


@routine
def write_codes(job: Struct, line: int, column: int, count: int, values: Pointer) -> None:
    codes, coding = stack(BUFFER, int32), (job.normal, job.anchor, job.rebias, job.precision)
    sign, inf_code, nan_code = int32(1 << job.bits - 1), int32(job.top_code + 1), job.nan_code
    is_integer = job.is_integer != 0
    for i in range(count):
        bits = bits_of(values[i])
        magnitude = int32(bits & MAGNITUDE)
        code = inf_code if magnitude == int32(INF) else int32(_magnitude_code(magnitude, *coding))
        negated = int32(2 * sign - code) if is_integer else int32(code | sign)
        codes[i] = nan_code if magnitude > int32(INF) else negated if bits < int32(0) else code

    # Codes at the end of a line that do not fill a group of four follow the others, bit by bit.
    address, grouped = _code_address(job, line, column), count & ~3
    if job.slot < 8:
        rest, tail = 0, pointer(address + (grouped * job.slot >> 3), uint8)
        for i in range(count - grouped):
            rest |= codes[grouped + i] << i * job.slot
        for i in range(((count - grouped) * job.slot + 7) >> 3):
            tail[i] = rest >> 8 * i
    out, halves, words = pointer(address, uint8), pointer(address, uint16), pointer(address, int32)
    if job.slot == 2:
        for i in range(count // 4):
            out[i] = (
                codes[4 * i] | codes[4 * i + 1] << 2 | codes[4 * i + 2] << 4 | codes[4 * i + 3] << 6
            )
    elif job.slot == 4:
        for i in range(count // 2):
            out[i] = codes[2 * i] | codes[2 * i + 1] << 4
    elif job.slot == 6:
        for i in range(count // 4):
            word = int32(
                codes[4 * i]
                | codes[4 * i + 1] << 6
                | codes[4 * i + 2] << 12
                | codes[4 * i + 3] << 18
            )
            out[3 * i], out[3 * i + 1], out[3 * i + 2] = word, word >> 8, word >> 16
    elif job.slot == 8:
        for i in range(count):
            out[i] = codes[i]
    elif job.slot == 16:
        for i in range(count):
            halves[i] = codes[i]
    else:
        for i in range(count):
            words[i] = codes[i]


def unpack_panels(begin: int, end: int, job: Struct) -> None:
    codes, values, decode = stack(BUFFER, int32), stack(BUFFER, float32), stack(BUFFER, float32)
    for index in range(begin, end):
        panel = locate(job, index)
        _read_scales(job, panel, decode)
        spread(panel, decode)
        for line in range(panel.top, panel.bottom):
            for column in range(panel.left, panel.right, PIECE):
                count, start = min(PIECE, panel.right - column), offset(job, panel, line, column)
                _read_codes(job, line, column, count, codes)
                _decode(job, count, codes, decode, values)
                store(job.dtype, job.result, start, count, values)


@routine
def _read_scales(job: Struct, panel: Panel, decode: Pointer) -> None:
    """What each block's elements are multiplied by."""
    first = _first_scale(job, panel)
    singles, codes = pointer(job.scales + 4 * first, float32), pointer(job.scales + first, uint8)
    if job.scale == NO_SCALE:
        decode[0] = 1
    elif job.scale == FP32_SCALE:
        for i in range(panel.blocks):
            decode[i] = singles[i]
    elif job.scale == E8M0_SCALE:
        for i in range(panel.blocks):
            code = int32(codes[i])
            decode[i] = float_of(NAN if code == 255 else max(code << 23, 1 << 22))
    else:
        top, boost, peak = tensor_level(job, pointer(job.packed_amax, int32)[0] & MAGNITUDE)
        per_top, unboost = float32(1) / top, float32(1) / boost
        _, anchor, rebias, precision = _SCALE_CODING
        for i in range(panel.blocks):
            code = int32(codes[i] & 0x7F)
            small = float_of(anchor + code) - float_of(anchor)
            stored = small if code < 1 << precision else float_of((code << 23 - precision) + rebias)
            stored = float_of(NAN) if code == _SCALE_NAN else stored
            scale = two_level_decode(stored, peak, per_top, unboost)
            decode[i] = -scale if codes[i] > 0x7F else scale


@routine
def _read_codes(job: Struct, line: int, column: int, count: int, codes: Pointer) -> None:
    address, grouped = _code_address(job, line, column), count & ~3
    if job.slot < 8:
        rest, tail = 0, pointer(address + (grouped * job.slot >> 3), uint8)
        for i in range(((count - grouped) * job.slot + 7) >> 3):
            rest |= int32(tail[i]) << 8 * i
        for i in range(count - grouped):
            codes[grouped + i] = rest >> i * job.slot & (1 << job.slot) - 1
    data, halves, words = pointer(address, uint8), pointer(address, uint16), pointer(address, int32)
    if job.slot == 2:
        for i in range(count // 4):
            byte = int32(data[i])
            codes[4 * i], codes[4 * i + 1] = byte & 3, byte >> 2 & 3
            codes[4 * i + 2], codes[4 * i + 3] = byte >> 4 & 3, byte >> 6
    elif job.slot == 4:
        for i in range(count // 2):
            byte = int32(data[i])
            codes[2 * i], codes[2 * i + 1] = byte & 15, byte >> 4
    elif job.slot == 6:
        for i in range(count // 4):
            word = int32(
                int32(data[3 * i]) | int32(data[3 * i + 1]) << 8 | int32(data[3 * i + 2]) << 16
            )
            codes[4 * i], codes[4 * i + 1] = word & 63, word >> 6 & 63
            codes[4 * i + 2], codes[4 * i + 3] = word >> 12 & 63, word >> 18
    elif job.slot == 8:
        for i in range(count):
            codes[i] = data[i]
    elif job.slot == 16:
        for i in range(count):
            codes[i] = halves[i]
    else:
        for i in range(count):
            codes[i] = words[i]


@routine
def _decode(job: Struct, count: int, codes: Pointer, decode: Pointer, values: Pointer) -> None:
    sign, shift, is_integer = (
        int32(1 << job.bits - 1),
        int32(23 - job.precision),
        job.is_integer != 0,
    )
    first_normal = int32(MAGNITUDE if is_integer else 1 << job.precision)
    last_finite = int32(MAGNITUDE if is_integer else job.top_code)
    inf_code = int32(job.top_code + 1 if job.has_inf else -1)
    nan_code = int32(job.nan_code if job.nan_code else -1)
    anchor, rebias, limit = job.anchor, job.rebias, job.limit
    for i in range(count):
        code = codes[i]
        negative = code >= sign
        magnitude = (
            (int32(2 * sign - code) if is_integer else int32(code - sign)) if negative else code
        )
        small = float_of(anchor + magnitude) - float_of(anchor)
        value = (
            small if magnitude < first_normal else float_of((magnitude << (shift & 31)) + rebias)
        )
        value = float_of(NAN) if (magnitude > last_finite) | (code == nan_code) else value
        value = float_of(INF) if magnitude == inf_code else value
        cap, restored = value if magnitude == inf_code else limit, value * decode[i]
        bits = bits_of(cap if restored > cap else restored)
        values[i] = float_of(bits ^ SIGN if negative else bits)
