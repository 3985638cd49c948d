"""The kernels beside the cast: a tensor's amax, a rotation by itself, and unpacking."""

from typing import Any, NamedTuple

import torch

from qat_kernels.cpu.codes import Packed, decode_values, load_codes
from qat_kernels.cpu.memory import MAGNITUDE, NAN, Elements, narrowed, widened
from qat_kernels.cpu.panels import Task, panels
from qat_kernels.cpu.rotation import rotated_vectors
from qat_kernels.cpu.rounding import limited, signed
from qat_kernels.cpu.scales import e8m0_value, two_level_decode
from qat_kernels.cpu.tiling import Shape, Sizes
from qat_kernels.cpu.vectors import (
    F32,
    I8,
    I16,
    I32,
    I64,
    LANES,
    Pointer,
    Value,
    Variable,
    constant,
    intrinsic,
    loop,
    maximum,
    vectors,
    when,
    where,
)
from qat_kernels.lowering.plan import SCALE_DTYPES, SCALE_GRID, Plan


class Arguments(NamedTuple):
    """The addresses of a call's tensors."""

    source: Any
    result: Any
    rows: Any


def amax_task(
    dtype: torch.dtype,
    gathered: bool,
    stacked: bool,
    number: Value,
    sizes: Sizes,
    arguments: Arguments,
) -> None:
    task, lanes = Task.numbered(number, sizes), 4 * LANES
    tensor = Elements.at(arguments.source, dtype)
    source = task.lines_of(tensor, sizes)
    peak = Variable(constant(0, tensor.pointer.element, lanes))
    for line in loop(task.top, task.bottom):
        values = source(Pointer(arguments.rows, I64)[line] if gathered else line)
        for column, count in vectors(task.left, task.right, True, lanes):
            peak.set(maximum(peak.get(), values.magnitudes(column, count, lanes)))
    address = arguments.result + 4 * task.batch if stacked else arguments.result
    _raise_amax(address, _largest_lane(peak.get()), dtype)


def rotated_amax_task(
    dtype: torch.dtype, size: int, shape: Shape, number: Value, sizes: Sizes, arguments: Arguments
) -> None:
    task, peak = Task.numbered(number, sizes), Variable(constant(0, I32, LANES))
    source = task.lines_of(Elements.at(arguments.source, dtype), sizes)
    for line, column, _, values in rotated_vectors(source, task, size, shape.across, shape.ragged):
        (source(line).pointer + (column + sizes.ahead)).prefetch()
        peak.set(maximum(peak.get(), values.view(I32) & MAGNITUDE))
    raise_amax_of_rounded(arguments.result, peak.get(), dtype)


def rotate_task(
    dtype: torch.dtype,
    size: int,
    inverse: bool,
    shape: Shape,
    number: Value,
    sizes: Sizes,
    arguments: Arguments,
) -> None:
    task = Task.numbered(number, sizes)
    source, result = (task.lines_of(Elements.at(each, dtype), sizes) for each in arguments[:2])
    turned = rotated_vectors(source, task, size, shape.across, shape.ragged, inverse)
    for line, column, count, values in turned:
        (source(line).pointer + (column + sizes.ahead)).prefetch()
        result(line).store(column, count, values)


def unpack_task(
    dtype: torch.dtype,
    plan: Plan,
    slot: int,
    shape: Shape,
    number: Value,
    sizes: Sizes,
    arguments: Arguments,
    packed: Packed,
) -> None:
    task = Task.numbered(number, sizes)
    result = task.lines_of(Elements.at(arguments.result, dtype), sizes)
    packed = packed.slice(task.batch)
    for panel in panels(task, shape, sizes):
        decode = panel.per_block(F32)
        cell = 0 if shape.whole else panel.band * sizes.blocks_per_band + panel.first_block
        if plan.scale != "none":
            table = Pointer(packed.scales, {1: I8, 2: I16, 4: F32}[plan.scale_bytes]) + cell
            for index in panel.block_vectors():
                stored = (table + index).load(panel.blocks - index)
                (decode + index).store(_decode_of(stored, packed.amax, plan))
        for line in panel.lines():
            for place in panel.places(line):
                data = packed.codes_at(line, place.column, sizes.width, slot)
                magnitude, sign = decode_values(load_codes(data, place.used, slot), plan.grid)
                restored = (
                    magnitude if plan.scale == "none" else magnitude * panel.at(decode, place)
                )
                restored = limited(restored, magnitude, plan, plan.grid.has_inf)
                result(line).store(place.column, place.used, (restored.view(I32) ^ sign).view(F32))


def _decode_of(stored: Value, tensor_amax: Value, plan: Plan) -> Value:
    """What the elements of each block are multiplied by, from its stored scale."""
    if plan.scale == "e8m0":
        return e8m0_value(stored)
    if plan.scale == "e4m3fn":
        amax = Pointer(tensor_amax, I32)[0] & MAGNITUDE
        stored = two_level_decode(signed(*decode_values(stored.to(I32), SCALE_GRID)), amax, plan)
    elif plan.half_scale:
        stored = widened(stored, SCALE_DTYPES[plan.scale])
    return where(stored != stored, constant(NAN, I32).view(F32), stored)


def raise_amax_of_rounded(address: Value, peaks: Value, dtype: torch.dtype) -> None:
    """Raise an amax to the largest of these fp32 magnitudes, as `dtype` would store it."""
    # Rounding keeps their order, so only the largest need be rounded to the dtype.
    _raise_amax(address, narrowed(_largest_lane(peaks).view(F32), dtype), dtype)


def _largest_lane(values: Value) -> Value:
    return intrinsic("vector.reduce.smax", values, result=values.element)


def _raise_amax(address: Value, magnitude: Value, dtype: torch.dtype) -> None:
    amax, bits = Pointer(address, I32), widened(magnitude, dtype).view(I32)
    with when(bits > amax[0]):  # threads would otherwise contend for it at every task
        amax.atomic("max", bits)
