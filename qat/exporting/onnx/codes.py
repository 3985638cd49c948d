"""A weight in the graph: its codes and scales at their true size, and the nodes that read them."""

import math
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor

from qat.exporting.onnx.casts import FP8_TYPES
from qat.exporting.onnx.operators import Operators, Value
from qat_kernels import Packed
from qat_kernels.lowering.plan import plan_for
from qat_kernels.reference.codes import decode, scale_table, split_bits

_TYPES = FP8_TYPES | {"int8": ir.DataType.INT8, "int4": ir.DataType.INT4}
_INT32 = ir.DataType.INT32


def is_stored(value: Value | None) -> bool:
    """Whether these are a weight's codes or scales, which constant folding must not widen."""
    return value is not None and (value.name or "").endswith((".codes", ".scales"))


class WeightReader:
    """Writes the nodes that decode one weight."""

    def __init__(self, op: Operators, name: str, packed: Packed) -> None:
        self._op, self._name, self._packed = op, name, packed
        self._plan = plan_for(packed.cast, torch.float32)
        self._rows, self._length = packed.shape
        self._height, self._run = packed.cast.block_shape(*packed.shape)
        self._has_one_scale = packed.cast.block in (None, "tensor")
        self._constants: dict[object, Value] = {}

    def read(self, shape: list[int], dim: int, rows: Value | None) -> Value:
        """The weight in `shape`, with its blocks along `dim`; or those `rows` of a table."""
        op, element = self._op, _TYPES.get(str(self._packed.cast.format))
        others = shape[:dim] + shape[dim + 1 :]
        # Gather takes neither FP8 nor int4, and a lookup must not decode the whole table.
        if element is not None and rows is None and others:
            return self._dequantized(element, others, dim)
        elements = self._elements(self._taken(self._stored("codes", self._packed.codes), rows))
        if self._has_one_scale:
            matrix = op.Mul(elements, self._scales(rows))
        else:
            runs, join = op.split_runs(elements, 1, self._run, self._length)
            matrix = join(op.Mul(runs, op.Unsqueeze(self._scales(rows), [2])))
        return matrix if rows is not None else self._laid_out(matrix, others, dim)

    def _dequantized(self, element: ir.DataType, others: list[int], dim: int) -> Value:
        op, codes, grid = self._op, self._packed.codes, self._plan.grid
        if grid.bits < 8:
            codes = split_bits(codes, grid.bits, self._length).byte()
        codes = codes.reshape(*others, self._length).movedim(-1, dim)
        stored = self._stored("codes", codes, element)
        # MX reads an integer with one bit before the point.
        scales = self._scales(None, 2.0**-grid.precision if grid.is_integer else 1.0)
        if self._has_one_scale:
            return op.DequantizeLinear(stored, scales)
        if self._run == self._length and len(others) == 1:
            return op.DequantizeLinear(stored, op.Reshape(scales, [-1]), axis=1 - dim)
        scales = self._laid_out(scales, others, dim)
        return op.DequantizeLinear(stored, scales, axis=dim, block_size=self._run)

    def _elements(self, codes: Value) -> Value:
        """The fp32 value of each code, from rows of bytes."""
        op, grid = self._op, self._plan.grid
        codes, group = op.Cast(codes, to=_INT32), math.lcm(grid.bits, 8)
        width = self._packed.codes.shape[1]
        if group > 8:
            groups, _ = op.split_runs(codes, 1, group // 8, width)
            codes = op.ReduceSum(op.Mul(groups, _place_values(8, group)), [2], keepdims=0)
        if grid.bits < 8:
            shifted = op.Div(op.Unsqueeze(codes, [2]), _place_values(grid.bits, group))
            codes = op.BitwiseAnd(shifted, np.array(2**grid.bits - 1, np.int32))
            codes = op.Slice(op.Flatten(codes, axis=1), [0], [self._length], [1])
        return op.Gather(decode(torch.arange(2**grid.bits, dtype=torch.int32), grid).numpy(), codes)

    def _scales(self, rows: Value | None, unit: float = 1.0) -> Any:
        """The fp32 multipliers, in `unit`s: one, or [rows, blocks in a row]."""
        op, packed = self._op, self._packed
        if packed.cast.block is None:
            return unit
        if self._has_one_scale:
            scales = self._stored("scales", packed.scales.reshape(()))
        else:
            scales = self._taken(self._stored("scales", packed.scales), rows)
        if (table := scale_table(self._plan, packed.amax, torch.device("cpu"))) is not None:
            scales = op.Gather((table * unit).numpy(), op.Cast(scales, to=_INT32))
        elif self._plan.half_scale:
            scales = op.Cast(scales, to=ir.DataType.FLOAT)
        if self._has_one_scale or self._height == 1:
            return scales
        bands = op.Expand(op.Unsqueeze(scales, [1]), [1, self._height, 1])
        return op.Slice(op.Flatten(bands, axis=2), [0], [self._rows], [0])

    def _taken(self, matrix: Value, rows: Value | None) -> Value:
        return matrix if rows is None else self._op.Gather(matrix, rows)

    def _laid_out(self, matrix: Value, others: list[int], dim: int) -> Value:
        x = matrix if len(others) == 1 else self._op.Reshape(matrix, [*others, -1])
        return self._op.moved(x, len(others) + 1, len(others), dim)

    def _stored(self, kind: str, x: Tensor, dtype: ir.DataType | None = None) -> Value:
        """One constant for `x`, however often its layer is called."""
        if (key := (kind, x.shape, dtype)) not in self._constants:
            dtype = dtype or ir.tensor(x).dtype
            array = x.contiguous().flatten().view(torch.uint8).numpy().view(dtype.numpy())
            self._constants[key] = self._op.constant(array.reshape(x.shape))
            self._constants[key].name = f"{self._name}.{kind}"
        return self._constants[key]


def _place_values(bits: int, total: int) -> np.ndarray:
    return 2 ** np.arange(0, total, bits, dtype=np.int32)
