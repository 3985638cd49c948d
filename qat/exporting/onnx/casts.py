"""`fake_quant` in ONNX operators. Each step is that of `qat_kernels.reference`, in its order."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir
import torch

from qat.exporting.onnx.operators import Operators, Value
from qat_kernels import Cast
from qat_kernels.functional import rotate
from qat_kernels.lowering.plan import BOOST, E8M0_LIMIT, FP32_MAX, Grid, Plan, plan_for

FP8_TYPES = {"e4m3fn": ir.DataType.FLOAT8E4M3FN, "e5m2": ir.DataType.FLOAT8E5M2}
_POWERS_OF_TWO = np.exp2(np.arange(-E8M0_LIMIT, E8M0_LIMIT + 1.0)).astype(np.float32)


class _Blocks(NamedTuple):
    """A tensor whose blocks lie along `axes`, and what gives such a tensor its first shape."""

    values: Value
    axes: list[int] | None
    join: Callable[[Value], Value] = lambda x: x


def fake_quant(
    op: Operators, x: Value, sizes: list[int | None], cast: Cast, dim: int, amax: Value | None
) -> Value:
    """The cast of an fp32 tensor along `dim`, with any tensor-level `amax` that is given."""
    plan, blocks = plan_for(cast, torch.float32), _cut(op, x, sizes, cast, dim)
    scaled, decode = _scaled(op, blocks, plan, amax)
    element = FP8_TYPES.get(str(cast.format)) if op.has_quantizers else None
    layout = _quantizer_layout(cast, sizes, dim)
    if element is None or layout is None:
        return blocks.join(op.Mul(_rounded(op, scaled, plan.grid), decode))
    if layout and cast.block != "row":
        decode = op.Squeeze(decode, blocks.axes)
    divisor, cut = decode, layout
    if not (plan.scale == "e8m0" or plan.half_scale):
        # These casts multiply by a reciprocal, which rounds some values unlike a division.
        x, divisor, cut = blocks.join(scaled), 1.0, {}
    if not layout:
        # If a product feeds a QuantizeLinear, onnxruntime rounds its bias and any float weight to
        # integers. It would fold a multiplication away first, but not this.
        x = op.Min(x, FP32_MAX)
    codes = op.QuantizeLinear(x, divisor, output_dtype=element, **cut)
    return op.DequantizeLinear(codes, decode, **layout)


def rotated(op: Operators, x: Value, rank: int, size: int, dim: int, inverse: bool) -> Value:
    """The signed Hadamard rotation of each run along `dim`, summed in the kernels' order."""
    x = op.moved(x, rank, dim, rank - 1)
    factors = rotate(torch.eye(size), size, backend="reference")[:, 0].numpy()
    runs = op.Reshape(x, [-1, size])
    runs = runs if inverse else op.Mul(runs, factors)
    for level in range(size.bit_length() - 1):
        pairs = op.Reshape(runs, [-1, 2, 2**level])
        first, second = (op.Slice(pairs, [i], [i + 1], [1]) for i in range(2))
        runs = op.Concat(op.Add(first, second), op.Sub(first, second), axis=1)
    runs = op.Mul(op.Reshape(runs, [-1, size]), factors) if inverse else runs
    return op.moved(op.Reshape(runs, op.Shape(x), allowzero=1), rank, rank - 1, dim)


def _cut(op: Operators, x: Value, sizes: list[int | None], cast: Cast, dim: int) -> _Blocks:
    block, rank, length = cast.block, len(sizes), sizes[dim]
    if block is None or isinstance(block, str):
        return _Blocks(x, [dim] if block == "row" else None)
    if isinstance(block, int):
        runs, join = op.split_runs(x, dim, min(block, length or block), length)
        return _Blocks(runs, [dim + 1], join)
    rows = op.moved(x, rank, dim, rank - 1)
    runs, join_runs = op.split_runs(op.Flatten(rows, axis=rank - 1), 1, block[1], length)
    tiles, join_bands = op.split_runs(runs, 0, block[0], None)

    def join_tiles(y: Value) -> Value:
        y = op.Reshape(join_runs(join_bands(y)), op.Shape(rows), allowzero=1)
        return op.moved(y, rank, rank - 1, dim)

    return _Blocks(tiles, [1, 3], join_tiles)


def _quantizer_layout(cast: Cast, sizes: list[int | None], dim: int) -> dict[str, int] | None:
    """QuantizeLinear's attributes for these blocks, or None if it has no such blocks."""
    if cast.block in (None, "tensor"):
        return {}
    run = sizes[dim] if cast.block == "row" else cast.block
    # Runtimes take a vector's only scale for that of a tensor, and then refuse a block size.
    if not isinstance(run, int) or len(sizes) == 1:
        return None
    return {"axis": dim, "block_size": min(run, sizes[dim] or run)}


def _scaled(op: Operators, blocks: _Blocks, plan: Plan, given: Value | None) -> tuple[Value, Any]:
    """The values to round, and what each block is multiplied by afterwards."""
    values, axes, _ = blocks
    if plan.scale == "none":
        return values, 1.0
    amax = op.ReduceMax(op.Abs(values), axes, keepdims=int(axes is not None))
    if plan.scale == "e4m3fn":
        whole = op.ReduceMax(amax, keepdims=0) if given is None else op.Abs(given)
        return _two_level(op, values, amax, whole, plan)
    amax = amax if given is None else op.Abs(given)
    if plan.scale == "fp32":
        encode = op.Where(op.Equal(amax, 0.0), 1.0, _quotient(op, plan.grid.largest, amax))
        return op.Mul(values, encode), _quotient(op, 1.0, encode)
    if plan.half_scale:
        wanted = op.Max(op.Div(amax, plan.grid.largest), plan.least_scale)
        scale = _rounded(op, wanted, plan.scale_grid, up=True)
    else:
        scale = _e8m0_scale(op, amax, plan)
    return op.Div(values, scale), scale


def _e8m0_scale(op: Operators, amax: Value, plan: Plan) -> Value:
    amax = op.Max(amax, 2.0 ** (plan.grid.emax - E8M0_LIMIT))
    power = _binade(op, amax)
    steps_up = op.GreaterOrEqual(op.Div(amax, power), 1 + plan.threshold_bits / 2**23)
    factor = op.Where(steps_up, 2.0 ** (1 - plan.grid.emax), 2.0**-plan.grid.emax)
    return op.Min(op.Mul(power, factor), 2.0**E8M0_LIMIT)


def _two_level(
    op: Operators, values: Value, amax: Value, whole: Value, plan: Plan
) -> tuple[Value, Value]:
    top = plan.scale_grid.largest * plan.target
    boost = op.Where(op.Less(whole, 1 / BOOST), BOOST, 1.0)
    peak = op.Where(op.Equal(whole, 0.0), top, op.Mul(whole, boost))
    overall = _quotient(op, top, peak)
    wanted = op.Mul(op.Mul(amax, boost), op.Mul(overall, 1 / plan.target))
    stored = _rounded(op, wanted, plan.scale_grid)
    encode = _quotient(op, 1.0, op.Mul(stored, _quotient(op, 1.0, overall)))
    decode = op.Mul(op.Mul(stored, peak), 1 / top)
    decode = op.Where(op.IsInf(decode), op.Mul(stored, op.Mul(peak, 1 / top)), decode)
    return op.Mul(op.Mul(values, boost), encode), op.Min(op.Div(decode, boost), FP32_MAX)


def _quotient(op: Operators, numerator: float, denominator: Value) -> Value:
    return op.Min(op.Div(numerator, denominator), FP32_MAX)


def _rounded(op: Operators, x: Value, grid: Grid, up: bool = False) -> Value:
    """Saturate, and round to the grid: to the nearest even value, or up."""
    x = op.Clip(x, -grid.largest, grid.largest)
    step: Any = 2.0**-grid.precision
    if not grid.is_integer:
        step = op.Mul(_binade(op, op.Max(op.Abs(x), 2.0**grid.low)), step)
    result = op.Mul((op.Ceil if up else op.Round)(op.Div(x, step)), step)
    # Adding zero turns -0 into 0. An optimizer would drop a constant one.
    return result if grid.signed_zero else op.Add(result, op.Sub(result, result))


def _binade(op: Operators, x: Value) -> Value:
    """The largest power of two that is at most `x`. The logarithm need only be near."""
    nearest = op.Cast(op.Round(op.Mul(op.Log(x), 1 / math.log(2))), to=ir.DataType.INT64)
    power = op.Gather(_POWERS_OF_TWO, op.Clip(op.Add(nearest, E8M0_LIMIT), 0, 2 * E8M0_LIMIT))
    return op.Where(op.Greater(power, x), op.Mul(power, 0.5), power)
