"""What torch's ONNX exporter writes for each of our operators. Importing this registers them."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import onnx_ir as ir
import torch
from onnxscript import opset18
from onnxscript.function_libs.torch_lib.registration import torch_op

from qat.exporting.onnx import casts
from qat.exporting.onnx.operators import Operators, Value, sizes_of
from qat.exporting.onnx.refusals import fault_of_cast
from qat_kernels import Cast

# onnxscript reads annotations as ONNX types, and passes values of the graph.
if TYPE_CHECKING:
    _Traced = Any
else:
    from onnxscript.onnx_types import TensorType as _Traced

_FLOAT = ir.DataType.FLOAT
_HALVES = {ir.DataType.FLOAT16: torch.float16, ir.DataType.BFLOAT16: torch.bfloat16}
# `torch.onnx.export` may be asked for any opset from this one up, and does not tell us which.
_OLDEST = Operators(opset18)


def operand_and_cast(
    op: Operators, x: Value, key: str, dim: int, amax: Value | None, rows: Value | None
) -> tuple[Value, Value]:
    """What `qat::fake_quant` rounds, after any lookup and rotation, and its result."""
    cast, sizes, dtype = Cast.from_key(key), sizes_of(x), x.dtype
    if (fault := fault_of_cast(cast)) is not None:
        raise ValueError(
            f"an ONNX graph cannot compute {cast}: {fault}. For a weight, "
            "qat.export(..., format='onnx') stores the codes instead"
        )
    if rows is not None:
        x, sizes = op.Gather(x, rows), [None, sizes[1]]
    if cast.hadamard is not None:
        turn = partial(casts.rotated, op, rank=len(sizes), size=cast.hadamard, dim=dim)
        x = _in_fp32(op, partial(turn, inverse=False), x, dtype)
    convert = partial(casts.fake_quant, op, sizes=sizes, cast=cast, dim=dim, amax=amax)
    if dtype not in _HALVES:
        return x, _in_fp32(op, convert, x, dtype)
    limit = torch.finfo(_HALVES[dtype]).max
    return x, _in_fp32(op, lambda wide: op.Clip(convert(wide), -limit, limit), x, dtype)


def _in_fp32(op: Operators, function: Callable[[Value], Value], x: Value, dtype: Any) -> Value:
    if dtype == _FLOAT:
        return function(x)
    if dtype not in _HALVES:
        raise ValueError(f"an ONNX graph cannot cast {dtype}; call model.float() first")
    return op.Cast(function(op.Cast(x, to=_FLOAT)), to=dtype)


@torch_op("qat::fake_quant", trace_only=True)
def _fake_quant(
    x: _Traced,
    cast: str,
    dim: int,
    seed: _Traced,
    amax: _Traced,
    own_amax: _Traced,
    rows: _Traced,
    backend: str,
    stacked: bool = False,
) -> _Traced:
    if stacked:
        raise ValueError("an ONNX graph cannot cast stacked experts; see qat.export")
    return operand_and_cast(_OLDEST, x, cast, dim, amax, rows)[1]


@torch_op("qat::rotate", trace_only=True)
def _rotate(x: _Traced, size: int, dim: int, inverse: bool, backend: str) -> _Traced:
    rank = len(x.shape)
    turn = partial(casts.rotated, _OLDEST, rank=rank, size=size, dim=dim % rank, inverse=inverse)
    return _in_fp32(_OLDEST, turn, x, x.dtype)


@torch_op("qat::amax", trace_only=True)
def _amax(x: _Traced, hadamard: int, dim: int, backend: str) -> _Traced:
    x = _rotate(x, hadamard, dim, False, backend) if hadamard else x
    return _OLDEST.ReduceMax(_OLDEST.Abs(_OLDEST.Cast(x, to=_FLOAT)), keepdims=0)


@torch_op("qat::read_amax", trace_only=True)
def _read_amax(current: _Traced, stored: _Traced, row: int, length: int, backend: str) -> _Traced:
    op = _OLDEST
    largest = op.ReduceMax(op.Gather(op.Reshape(stored, [-1, length]), row), keepdims=0)
    return op.Where(op.Greater(largest, 0.0), largest, current)
