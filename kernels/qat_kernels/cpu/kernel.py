"""The cast kernel. Every option is a compile-time constant, so each cast pays only for itself."""

import math
import operator
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from qat_kernels.cpu.codes import Packed, encode_values, store_codes
from qat_kernels.cpu.memory import FRACTION, INF, MAGNITUDE, Elements, Known, narrowed
from qat_kernels.cpu.noise import Noise, random_fraction
from qat_kernels.cpu.panels import Lines, Panel, Place, Task, panels
from qat_kernels.cpu.rotation import rotated_task
from qat_kernels.cpu.rounding import rescaled, round_scaled, sign_of
from qat_kernels.cpu.scales import Scales, boost_of, choose_scales
from qat_kernels.cpu.tiling import Shape, Sizes
from qat_kernels.cpu.vectors import (
    F32,
    I8,
    I32,
    I64,
    Operand,
    Pointer,
    Value,
    constant,
    lane_numbers,
    maximum,
    minimum,
    when,
    where,
)
from qat_kernels.lowering.call import Origin
from qat_kernels.lowering.plan import SCALE_DTYPES, SCALE_GRID, Plan


class Variant(NamedTuple):
    """What one cast kernel is compiled for.

    Attributes:
        stage: "cast", "clip" or "pack"; or "gain", which tries both scales of "mse" on a tensor.
        slot: The bits of a packed code.
        gathered: Whether the source is a table, of which some rows are taken.
        has_tensor_amax: Whether an amax is given for the whole tensor.
        moderate: Whether that amax is known to need no boost, and to keep results in range.
        has_origin: Whether the tensor is a shard, whose `Origin` follows its seed.
    """

    stage: str
    plan: Plan
    dtype: torch.dtype
    shape: Shape
    slot: int
    gathered: bool
    has_tensor_amax: bool
    moderate: bool
    has_origin: bool


class Arguments(NamedTuple):
    """The addresses of a call's tensors, and then the bits of `gain_unit` as an fp32."""

    source: Any
    result: Any
    grad: Any
    rows: Any
    seed: Any
    tensor_amax: Any
    own_amax: Any
    gain: Any
    gain_unit: Any


def cast_task(
    variant: Variant, number: Value, sizes: Sizes, arguments: Arguments, packed: Packed
) -> None:
    cast = _Cast(variant, Task.numbered(number, sizes), sizes, arguments, packed)
    for panel in panels(cast.task, variant.shape, sizes):
        scales = None if variant.plan.scale == "none" else cast.scale(panel)
        if variant.stage != "gain":
            cast.apply(panel, scales)


class _Cast:
    """Emits the cast of one task."""

    def __init__(
        self, variant: Variant, task: Task, sizes: Sizes, arguments: Arguments, packed: Packed
    ) -> None:
        self.packed = packed.slice(task.batch)
        self.variant, self.task, self.sizes, self.arguments = variant, task, sizes, arguments
        self.plan, self.shape = plan, shape = variant.plan, variant.shape
        # The matrices of a stack are tensors of their own. Any others continue one tensor's rows.
        zero = constant(0, I64)
        self.slice, self.matrix = (task.batch, zero) if shape.stacked else (zero, task.batch)
        table = self._lines(arguments.source)
        self.source: Lines = lambda line: table(self._source_line(line))
        if plan.hadamard:
            rotation = plan.hadamard, shape.across, shape.ragged
            self.source = rotated_task(self.source, task, sizes, *rotation)
        self.tensor_amax = self.fits = None
        if variant.has_tensor_amax:
            self.tensor_amax = self._amax_at(arguments.tensor_amax)
        if plan.scale == "fp32":
            # An fp32 scale from an amax that covers the block neither clips nor overflows.
            self.fits = constant(0, I32) == 0
            if self.tensor_amax is not None:
                self.fits = self._amax_at(arguments.own_amax) <= self.tensor_amax
        self.boost = None
        if variant.moderate:
            self.plan = replace(plan, limit=math.inf)
        elif plan.scale == "e4m3fn" and self.tensor_amax is not None:
            self.boost = boost_of(self.tensor_amax)

    def scale(self, panel: Panel) -> "_ScaleBuffers":
        """Choose the scales of the panel's blocks."""
        plan, scales = self.plan, _ScaleBuffers(panel)
        if self.shape.whole:
            own = self._amax_at(self.arguments.own_amax).broadcast()
            amax: Callable[[Value], Value] = lambda _: own  # noqa: E731
        else:
            amax = panel.amax(self.source)
        for index in panel.block_vectors():
            bump_from = self._bump_from(panel, index)
            scales[index] = choose_scales(
                amax(index), self.tensor_amax, bump_from, plan.target, plan
            )
        if plan.rule == "mse":
            self._prefer_lower_error(panel, amax, scales)
        if self.variant.stage == "pack":
            self._store_scales(panel, scales)
        return scales

    def apply(self, panel: Panel, scales: "_ScaleBuffers | None") -> None:
        """Round the panel's elements, and write them out."""
        plan, stage, noise = self.plan, self.variant.stage, None
        if plan.rounding == "stochastic" and stage != "clip":
            noise = Noise(self._seed(), self.shape.across, panel.right, self._origin())
        for line in panel.lines():
            source, result = self.source(line), self._lines(self.arguments.result)(line)
            row = self._source_line(line)
            if noise is not None:
                noise.start_line(line, panel.left)
            for place in panel.places(line):
                _, column, count, _ = place
                if not plan.hadamard:
                    (source.pointer + (column + self.sizes.ahead)).prefetch()
                scaled, decode = self._scaled(source.load(column, count), place, scales)
                if stage == "clip":
                    self._clip(scaled, place, result)
                    continue
                thresholds = None
                if noise is not None:
                    first_row = self.matrix * self.sizes.width
                    thresholds = noise.thresholds(first_row, row, column, count, plan.grid)
                rounded = round_scaled(scaled, plan, thresholds, self.fits)
                if stage == "pack":
                    self._store_codes(scaled, rounded, place)
                else:
                    values = rescaled(scaled, rounded, decode, plan)
                    result.store(column, count, values, _known_of_results(self.variant))

    def _scaled(
        self, values: Value, place: Place, scales: "_ScaleBuffers | None"
    ) -> tuple[Value, Value | None]:
        """The values in units of their scale, and what takes them back."""
        if scales is None:
            return values, None
        encode, decode = scales.at(place)
        if self.plan.half_scale:
            return values / decode, decode
        return (values if self.boost is None else values * self.boost) * encode, decode

    def _clip(self, scaled: Value, place: Place, result: Elements) -> None:
        clipped = abs(scaled) > self.plan.grid.largest
        if self.fits is not None:
            clipped = clipped & ~self.fits
        grad = self._lines(self.arguments.grad)(place.line).pointer + place.column
        (result.pointer + place.column).store(where(clipped, 0, grad.load(place.used)), place.used)

    def _store_codes(self, scaled: Value, rounded: Value, place: Place) -> None:
        grid, slot = self.plan.grid, self.variant.slot
        codes = encode_values(rounded, sign_of(scaled, rounded, grid), grid)
        data = self.packed.codes_at(place.line, place.column, self.sizes.width, slot)
        store_codes(data, codes, place.used, slot)

    def _store_scales(self, panel: Panel, scales: "_ScaleBuffers") -> None:
        cell = panel.band * self.sizes.blocks_per_band + panel.first_block
        is_first = panel.top + panel.left == 0
        if self.plan.scale == "e4m3fn" and self.tensor_amax is not None and self.shape.stacked:
            with when(is_first):
                Pointer(self.packed.amax, I32)[0] = self.tensor_amax
        for index in panel.block_vectors():
            stored = scales[index].stored
            if self.plan.scale == "e8m0":
                stored = (stored.view(I32) >> 23).to(I8)
            elif self.plan.scale == "e4m3fn":
                stored = encode_values(stored, None, SCALE_GRID).to(I8)
            elif self.plan.half_scale:
                stored = narrowed(stored, SCALE_DTYPES[self.plan.scale], "exact")
            table = Pointer(self.packed.scales, stored.element)
            if self.shape.whole:
                with when(is_first):
                    table[0] = stored.lane(0)
            else:
                (table + (cell + index)).store(stored, panel.blocks - index)

    def _prefer_lower_error(
        self, panel: Panel, amax: Callable[[Value], Value], scales: "_ScaleBuffers"
    ) -> None:
        """The "mse" rule: put the second scale in place of the first where it gains."""
        plan, others, norms = self.plan, _ScaleBuffers(panel), panel.per_block(F32)
        for index in panel.block_vectors():
            largest = amax(index)
            others[index] = choose_scales(largest, self.tensor_amax, 0, plan.second_target, plan)
            # Errors are in units that put the block's amax in [2, 4).
            (norms + index).store((INF - maximum(largest & INF, FRACTION + 1)).view(F32))

        def error(values: Value, place: Place, tried: _ScaleBuffers) -> Value:
            scaled, decode = self._scaled(values, place, tried)
            cast = rescaled(scaled, round_scaled(scaled, plan.trial), decode, plan.trial)
            return (values - cast) * panel.at(norms, place)

        def gain(line: Elements, place: Place) -> Value:
            values = line.load(place.column, place.used)
            before, after = error(values, place, scales), error(values, place, others)
            clamped = maximum(minimum((before - after) * (before + after), 16), -16)
            return (clamped * self.arguments.gain_unit.to(I32).view(F32)).to(I64)

        total = Pointer(self.arguments.gain, I64) + self.slice
        if self.shape.whole and self.variant.stage != "gain":
            gains: Callable[[Value], Value] = lambda _: total[0]  # noqa: E731
        else:
            gains = panel.reduce(self.source, gain, operator.add, I64)
        if self.variant.stage == "gain":
            total.atomic("add", gains(constant(0, I64)).lane(0))
            return
        for index in panel.block_vectors():
            better, pairs = gains(index) > 0, zip(others[index], scales[index], strict=True)
            scales[index] = Scales(*(where(better, *pair) for pair in pairs))

    def _bump_from(self, panel: Panel, index: Value) -> Operand:
        """The fraction bits of amax from which an e8m0 scale goes up a step."""
        if self.plan.rule != "stochastic":
            return self.plan.threshold_bits
        row = block = constant(0, I64)
        blocks = panel.first_block + index + lane_numbers(I64)
        if self.shape.across and not self.shape.whole:
            row, block = self.matrix * self.sizes.blocks_per_band + blocks, panel.band
        elif not self.shape.whole:
            row, block = self._source_line(panel.band), blocks
        if (origin := self._origin()) is not None:
            row, block = row + origin.band, block + origin.block
        return random_fraction(self._seed(), row, block) + 1

    def _lines(self, address: Value) -> Lines:
        return self.task.lines_of(Elements.at(address, self.variant.dtype), self.sizes)

    def _source_line(self, line: Value) -> Value:
        return Pointer(self.arguments.rows, I64)[line] if self.variant.gathered else line

    def _amax_at(self, address: Value) -> Value:
        return Pointer(address, I32)[self.slice] & MAGNITUDE

    def _seed(self) -> Value:
        return Pointer(self.arguments.seed, I64)[self.slice]

    def _origin(self) -> Origin | None:
        if not self.variant.has_origin:
            return None
        numbers = Pointer(self.arguments.seed, I64) + 1
        return Origin(*(numbers[index] for index in range(len(Origin._fields))))


class _ScaleBuffers:
    """The scales of a panel's blocks, which are read and written a vector at a time."""

    def __init__(self, panel: Panel) -> None:
        self._panel, self._parts = panel, [panel.per_block(F32) for _ in Scales._fields]

    def __getitem__(self, index: Value) -> Scales:
        return Scales(*((part + index).load() for part in self._parts))

    def __setitem__(self, index: Value, scales: Scales) -> None:
        for part, values in zip(self._parts, scales, strict=True):
            (part + index).store(values.broadcast())

    def at(self, place: Place) -> tuple[Value, Value]:
        """The encode and decode of each lane."""
        return self._panel.at(self._parts[0], place), self._panel.at(self._parts[1], place)


def _known_of_results(variant: Variant) -> Known:
    grid = variant.plan.grid
    # Under a power of two, a bf16 value becomes itself, one of fewer bits, or the largest.
    few_bits = grid.bits <= 8 and grid.precision <= 7 and grid.emax - grid.precision >= -6
    if variant.plan.scale in ("none", "e8m0") and few_bits:
        return "exact"
    # A moderate amax is at least 2^-64, and the least e4m3fn scale is over 2^-18 of the largest.
    span = grid.emax + 1 - (grid.low - grid.precision)
    return "normal" if variant.moderate and span <= 44 else None
