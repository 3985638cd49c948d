"""The wire codecs: one kernel that encodes, decodes, or does both without writing the bytes."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from qat_kernels.cpu.codes import decode_values, load_codes, nearest_codes, store_codes
from qat_kernels.cpu.memory import INF, MAGNITUDE, NAN, SIGN, Elements, Known, widened
from qat_kernels.cpu.noise import random_fraction
from qat_kernels.cpu.panels import Lines, Panel, Place, Task, panels
from qat_kernels.cpu.rounding import limited, round_scaled, signed
from qat_kernels.cpu.scales import e8m0_scales, e8m0_value, poisoned
from qat_kernels.cpu.tiling import Shape, Sizes
from qat_kernels.cpu.vectors import (
    F32,
    I8,
    I16,
    I32,
    I64,
    Operand,
    Pointer,
    Value,
    lane_numbers,
    loop,
    vectors,
    when,
    where,
)
from qat_kernels.lowering.plan import FP32_MAX, Plan
from qat_kernels.lowering.wire import (
    FP8_EPSILON,
    MX4_HIGHEST_EXPONENT,
    MX4_THRESHOLDS,
    WirePlan,
)


class Variant(NamedTuple):
    """What one codec kernel is compiled for. `stage` is as in `WireCall`."""

    stage: str
    plan: WirePlan
    dtype: torch.dtype
    shape: Shape


class Arguments(NamedTuple):
    """Three addresses, and how an encoded row is laid out.

    Attributes:
        padding: The values that a row's last group lacks.
        countdown: What is taken from each pad word of a row but its last.
    """

    source: Any
    result: Any
    seed: Any
    groups_per_row: Any
    group_bytes: Any
    padding: Any
    countdown: Any


def grouped_task(variant: Variant, number: Value, sizes: Sizes, arguments: Arguments) -> None:
    """A task of MX4 or of FP8 rowwise, whose groups are the blocks of the panels."""
    task = Task.numbered(number, sizes)
    known: Known = None
    if variant.stage == "round_trip":
        # Under MX4's own scale a bf16 value stays one, and FP8's scale is at most 1e20.
        known = "exact" if variant.plan.kind == "mx4" else "normal"
    source, result = (
        task.lines_of(Elements.at(address, variant.dtype), sizes) for address in arguments[:2]
    )
    for panel in panels(task, variant.shape, sizes):
        groups = (_MX4 if variant.plan.kind == "mx4" else _FP8)(variant, panel, sizes, arguments)
        if variant.stage == "decode":
            groups.read_scales()
        else:
            groups.choose_scales(source)
        values_in, values_out = source(panel.top), result(panel.top)
        for place in panel.places(panel.top):
            if variant.stage == "encode":
                groups.write_codes(groups.scaled(values_in, place), place)
                continue
            if variant.stage == "decode":
                magnitude, sign = groups.read_codes(place)
            else:
                scaled = groups.scaled(values_in, place)
                magnitude, sign = round_scaled(scaled, groups.write), scaled.view(I32) & SIGN
            values = groups.restored(magnitude, sign, place)
            values_out.store(place.column, place.used, values, known)
        if variant.stage == "encode":
            groups.finish()


def bf16_task(variant: Variant, number: Value, sizes: Sizes, arguments: Arguments) -> None:
    task = Task.numbered(number, sizes)
    for index, count in vectors(task.left, task.right, variant.shape.ragged):
        if variant.stage == "decode":
            halves = (Pointer(arguments.source, I16) + index).load(count)
        else:
            bits = Elements.at(arguments.source, variant.dtype).load(index, count).view(I32)
            # Half a step more carries a tie away from zero. c10d keeps the sign of NaN.
            halves = (where(bits & MAGNITUDE > INF, bits & SIGN | NAN, bits + 0x8000) >> 16).to(I16)
        if variant.stage == "encode":
            (Pointer(arguments.result, I16) + index).store(halves, count)
            continue
        values = widened(halves, torch.bfloat16)
        values = _within(values, variant.plan.read) if variant.dtype == torch.float16 else values
        Elements.at(arguments.result, variant.dtype).store(index, count, values, "exact")


def _within(values: Value, plan: Plan) -> Value:
    """Finite values held within the plan's limit."""
    if plan.limit == FP32_MAX:
        return values
    return signed(limited(abs(values), abs(values), plan, True), values.view(I32) & SIGN)


class _Groups(ABC):
    """Emits what the formats share for a panel. A group's codes come first, and then its scale."""

    def __init__(self, variant: Variant, panel: Panel, sizes: Sizes, arguments: Arguments) -> None:
        self.variant, self.panel, self.sizes, self.arguments = variant, panel, sizes, arguments
        self.write, self.read = variant.plan.write, variant.plan.read
        self.slot = self.write.grid.bits
        self.encode, self.decode = panel.per_block(F32), panel.per_block(F32)
        # The number of the panel's first group in the whole tensor.
        self.first = panel.top * sizes.blocks_per_band + panel.first_block
        address = arguments.source if variant.stage == "decode" else arguments.result
        self.data = Pointer(address, I8) + self.first * arguments.group_bytes

    def scaled(self, source: Elements, place: Place) -> Value:
        (source.pointer + (place.column + self.sizes.ahead)).prefetch()
        return source.load(place.column, place.used) * self.encode[place.block]

    def read_codes(self, place: Place) -> tuple[Value, Value]:
        codes = load_codes(self._codes(place), place.used, self.slot)
        return decode_values(codes, self.read.grid)

    def write_codes(self, scaled: Value, place: Place) -> None:
        store_codes(self._codes(place), nearest_codes(scaled, self.write), place.used, self.slot)

    def finish(self) -> None:
        """Write each group's scale, and zeros for padding and for a group with NaN or Inf."""
        panel, width = self.panel, self.sizes.block_width
        for block, group in self.groups():
            self.write_scale(block, self.trailer(group))
            with when(self.encode[block] != self.encode[block]):
                self._clear(group, width & 0)
        with when((panel.right == self.sizes.width) & (self.arguments.padding > 0)):
            last = self.data + (panel.blocks - 1) * self.arguments.group_bytes
            self._clear(last, width - self.arguments.padding)

    def groups(self) -> Iterator[tuple[Value, Pointer]]:
        for block in loop(0, self.panel.blocks):
            yield block, self.data + block * self.arguments.group_bytes

    def trailer(self, group: Pointer) -> Pointer:
        return group + (self.sizes.block_width * self.slot >> 3)

    @abstractmethod
    def choose_scales(self, source: Lines) -> None: ...

    @abstractmethod
    def read_scales(self) -> None: ...

    @abstractmethod
    def write_scale(self, block: Value, trailer: Pointer) -> None: ...

    @abstractmethod
    def restored(self, magnitude: Value, sign: Value, place: Place) -> Value: ...

    def _clear(self, group: Pointer, first_code: Value) -> None:
        for byte in loop(first_code * self.slot + 7 >> 3, self.sizes.block_width * self.slot >> 3):
            group[byte] = 0

    def _codes(self, place: Place) -> Pointer:
        within = place.column - self.panel.left - place.block * self.panel.block_width
        return self.data + (place.block * self.arguments.group_bytes + (within * self.slot >> 3))


class _FP8(_Groups):
    """The stored scale is what the values were multiplied by, and so what they are divided by."""

    def choose_scales(self, source: Lines) -> None:
        amax_at = self.panel.amax(source)
        for index in self.panel.block_vectors():
            amax = amax_at(index)
            scales = self.write.grid.largest / (amax.view(F32) + FP8_EPSILON)
            (self.encode + index).store(where(amax >= INF, math.nan, scales))

    def read_scales(self) -> None:
        for block, group in self.groups():
            scale = self.trailer(group).view(F32)[0]
            self.encode[block] = where(scale != scale, math.nan, scale)  # with no payload

    def write_scale(self, block: Value, trailer: Pointer) -> None:
        trailer.view(F32)[0], trailer.view(I32)[1] = self.encode[block], 0
        if self.variant.plan.kind == "padded_fp8_rowwise":
            *_, count, _, padding, countdown = self.arguments
            after = count - 1 - (self.first + block) % count
            trailer.view(I32)[1] = where(after == 0, padding, 0 - after - countdown).to(I32)

    def restored(self, magnitude: Value, sign: Value, place: Place) -> Value:
        values = signed(magnitude, sign) / self.encode[place.block]
        # A round trip gives back no more than the group's amax, once that is rounded.
        return values if self.variant.stage == "round_trip" else _within(values, self.read)


class _MX4(_Groups):
    def choose_scales(self, source: Lines) -> None:
        amax_at = self.panel.amax(source)
        for index in self.panel.block_vectors():
            amax, emax = amax_at(index), self.write.grid.emax
            scales = e8m0_scales(amax, self._bump_from(index), emax, MX4_HIGHEST_EXPONENT)
            encode, decode, _ = poisoned(scales, amax)
            (self.encode + index).store(encode)
            (self.decode + index).store(decode)

    def read_scales(self) -> None:
        for block, group in self.groups():
            self.decode.view(I32)[block] = self.trailer(group)[0].to(I32)
        for index in self.panel.block_vectors():
            stored = (self.decode.view(I32) + index).load()
            (self.decode + index).store(e8m0_value(stored))

    def write_scale(self, block: Value, trailer: Pointer) -> None:
        trailer[0] = (self.decode.view(I32)[block] >> 23).to(I8)

    def restored(self, magnitude: Value, sign: Value, place: Place) -> Value:
        restored = magnitude * self.decode[place.block]
        return signed(limited(restored, magnitude, self.read, False), sign)

    def _bump_from(self, index: Value) -> Operand:
        if self.write.rule != "stochastic":
            return self.write.threshold_bits
        groups, count = self.first + index + lane_numbers(I64), self.arguments.groups_per_row
        seed = Pointer(self.arguments.seed, I64)[0]
        fraction = random_fraction(seed, groups // count, groups % count)
        threshold = MX4_THRESHOLDS["stochastic"] + fraction.to(F32) * 2.0**-24
        return threshold.view(I32) - (127 << 23) + 1
