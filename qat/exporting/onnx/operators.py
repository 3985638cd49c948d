"""Writing ONNX nodes from within torch's exporter."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

import numpy as np
import onnx_ir as ir

Value: TypeAlias = ir.Value


class Operators:
    """An opset whose inputs may be constants too: floats in fp32, integers in int64, or arrays.

    Attributes:
        has_quantizers: Whether its QuantizeLinear and DequantizeLinear take FP8, int4 and blocks.
    """

    def __init__(self, opset: Any) -> None:
        self._opset, self.has_quantizers = opset, opset.version >= 21

    def __getattr__(self, name: str) -> Callable[..., Value]:
        return partial(self._node, name)

    def _node(self, name: str, *inputs: Any, **attributes: Any) -> Value:
        return getattr(self._opset, name)(*map(self.constant, inputs), **attributes)

    def constant(self, x: Any) -> Any:
        """`x` as a value of the graph."""
        if x is None or isinstance(x, Value):
            return x
        array = np.asarray(x)
        if not isinstance(x, np.ndarray):
            array = array.astype(np.float32 if array.dtype.kind == "f" else np.int64)
        return self._opset.Constant(value=ir.Tensor(array))

    def split_runs(
        self, x: Value, dim: int, run: int, length: int | None
    ) -> tuple[Value, Callable[[Value], Value]]:
        """Cut `dim` into [runs, run], padded with zeros, and give the inverse too.

        Its `length` is None if that is not known until the graph runs.
        """
        size = self.Shape(x, start=dim, end=dim + 1) if length is None else self.constant([length])
        count = self.Div(self.Add(size, [run - 1]), [run])
        padded, is_ragged = self.Mul(count, [run]), length is None or length % run != 0
        before, after = self.Shape(x, end=dim), self.Shape(x, start=dim + 1)

        def reshaped(y: Value, *sizes: Any) -> Value:
            return self.Reshape(y, self.Concat(before, *sizes, after, axis=0), allowzero=1)

        def join(runs: Value) -> Value:
            joined = reshaped(runs, padded)
            return self.Slice(joined, [0], size, [dim]) if is_ragged else joined

        if is_ragged:
            x = self.Pad(x, self.Concat([0], self.Sub(padded, size), axis=0), None, [dim])
        return reshaped(x, count, [run]), join

    def moved(self, x: Value, rank: int, source: int, destination: int) -> Value:
        """`torch.movedim`."""
        order = [dim for dim in range(rank) if dim != source]
        order.insert(destination, source)
        return x if source == destination else self.Transpose(x, perm=order)


def sizes_of(x: Value) -> list[int | None]:
    """The shape of a traced tensor, with None for each dynamic size."""
    assert x.shape is not None
    return [size if isinstance(size, int) else None for size in x.shape]
