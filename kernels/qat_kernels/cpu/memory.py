"""Moving a run of elements between a tensor and an fp32 buffer."""

from numba import float32, int32, uint16

from qat_kernels.cpu.intrinsics import bits_of, float_of, pointer
from qat_kernels.cpu.job import BF16, FP32, Pointer
from qat_kernels.cpu.runtime import inlined, routine

SIGN = -0x80000000
MAGNITUDE = 0x7FFFFFFF
INF = 0x7F800000
NAN = 0x7FC00000
# fp32's exponent bias less fp16's, and fp16's smallest normal number, as fp32 bits.
_REBIAS = 112 << 23
_FP16_NORMAL = 113 << 23


@routine
def load(dtype: int, address: int, start: int, count: int, buffer: Pointer) -> Pointer:
    """The elements as fp32: where they lie if they are that already, and otherwise in `buffer`."""
    if dtype == FP32:
        return pointer(address + 4 * start, float32)
    halves = pointer(address + 2 * start, uint16)
    if dtype == BF16:
        for i in range(count):
            buffer[i] = float_of(int32(halves[i]) << 16)
    else:
        for i in range(count):
            buffer[i] = _from_fp16(int32(halves[i]))
    return buffer


@routine
def store(dtype: int, address: int, start: int, count: int, values: Pointer) -> None:
    """Round to the dtype, ties to even. Every NaN becomes the same quiet NaN."""
    if dtype == FP32:
        words = pointer(address + 4 * start, int32)
        for i in range(count):
            words[i] = _quiet_bits(values[i])
        return
    halves = pointer(address + 2 * start, uint16)
    if dtype == BF16:
        for i in range(count):
            halves[i] = _shift_to_nearest(_quiet_bits(values[i]), 16)
    else:
        for i in range(count):
            halves[i] = _to_fp16(_quiet_bits(values[i]))


@inlined
def _quiet_bits(value: float) -> int:
    return bits_of(value) if value == value else int32(NAN)


@inlined
def _shift_to_nearest(bits: int, shift: int) -> int:
    return int32(bits + ((1 << shift - 1) - 1) + ((bits >> shift) & 1)) >> shift


# fp16 goes through integers because LLVM's half type needs F16C, or a library that Numba lacks.
@inlined
def _from_fp16(half: int) -> float:
    magnitude = int32(half & 0x7FFF)
    bits = int32((magnitude << 13) + _REBIAS)
    bits = int32(bits | INF) if magnitude >= 0x7C00 else bits
    bits = bits_of(float32(magnitude) * float32(2.0**-24)) if magnitude < 0x400 else bits
    return float_of(bits | (half << 16) & SIGN)


@inlined
def _to_fp16(bits: int) -> int:
    magnitude = int32(bits & MAGNITUDE)
    half = min(int32(_shift_to_nearest(int32(magnitude - _REBIAS), 13)), int32(0x7C00))
    # Next to 0.5, fp32 values lie as far apart as fp16's subnormals.
    subnormal = int32(bits_of(float_of(magnitude) + float32(0.5)) - bits_of(float32(0.5)))
    half = subnormal if magnitude < _FP16_NORMAL else half
    half = int32(0x7E00) if magnitude > INF else half
    return half | (bits >> 16) & 0x8000
