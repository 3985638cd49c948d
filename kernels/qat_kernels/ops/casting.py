"""The kernels as torch operators, so that `torch.compile` and the profiler can see them.

The operators take checked arguments and have no gradients: `functional` is the front door.
"""

from collections.abc import Callable
from functools import cache, lru_cache
from importlib import import_module
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from qat_kernels import reference
from qat_kernels.cast import Cast
from qat_kernels.lowering.call import Call
from qat_kernels.lowering.layout import empty_output, laid_out_as, layout_of, split_at
from qat_kernels.lowering.plan import FP32_MAX, Plan, plan_for


@cache
def fused(backend: str) -> ModuleType:
    """Numba and Triton are slow to import, so each waits for its first tensor."""
    return import_module(f"qat_kernels.{backend}")


@lru_cache(maxsize=1024)
def _plan(key: str, dtype: torch.dtype) -> Plan:
    return plan_for(Cast.from_key(key), dtype)


def _source(x: Tensor, out: Tensor) -> Tensor:
    """`x` with the strides of `out`. The kernels work in place, so `out` can hold the copy."""
    return x if laid_out_as(out, x) else out.copy_(x)


def _fake_quant(
    x: Tensor,
    key: str,
    dim: int,
    seed: Tensor | None,
    amax: Tensor | None,
    rows: Tensor | None,
    backend: str,
) -> Tensor:
    return _cast(None, x, key, dim, seed, amax, rows, backend)


def _cast(
    grad: Tensor | None,
    x: Tensor,
    key: str,
    dim: int,
    seed: Tensor | None,
    amax: Tensor | None,
    rows: Tensor | None,
    backend: str,
) -> Tensor:
    """The cast of `x`, or of its `rows`; or, with `grad`, that gradient less its clipped places."""
    out = _output(x, key, dim, seed, amax, rows)
    if grad is not None and (grad.shape, grad.dtype, grad.device) != (out.shape, x.dtype, x.device):
        raise ValueError("grad must have the shape, dtype and device of the cast")
    if out.numel() == 0:
        return out
    if rows is not None:
        _check_rows(rows, x)
    if backend == "reference":
        arguments = x if rows is None else x[rows], Cast.from_key(key), dim, seed, amax, rows
        if grad is None:
            return out.copy_(reference.fake_quant(*arguments))
        return out.copy_(reference.clip_gradient(grad, *arguments))

    if grad is not None:
        grad = _source(grad, out)
    if rows is not None:
        x, rows = x.contiguous(), rows.contiguous()
    elif not laid_out_as(out, x):
        x = (out if grad is None else torch.empty_like(out)).copy_(x)
    layout = layout_of(out.shape, out.stride(), dim, key, rows is not None)
    fused(backend).cast(Call(x, out, layout, _plan(key, x.dtype), seed, amax, rows, grad))
    return out


def _check_rows(rows: Tensor, table: Tensor) -> None:
    if rows.device != table.device:
        raise ValueError(f"the indices are on {rows.device}, and the table is on {table.device}")
    count = len(table)
    in_range = ((rows >= 0) & (rows < count)).all()
    if not rows.is_cpu:
        torch._assert_async(
            in_range, "index out of range in an embedding"
        )  # no wait for the device
    elif not in_range:
        raise IndexError(
            f"index out of range: a table of {count} rows got {rows.min()} to {rows.max()}"
        )


def _rotate(x: Tensor, size: int, dim: int, inverse: bool, backend: str) -> Tensor:
    if x.shape[dim] % size:
        raise ValueError(f"a rotation of size {size} does not divide a length of {x.shape[dim]}")
    out = torch.empty_like(x)
    if x.numel() == 0:
        return out
    if backend == "reference":
        return out.copy_(reference.rotate(x, size, dim, inverse))
    outer, length, inner = split_at(out.shape, out.stride(), dim)
    fused(backend).rotate(_source(x, out), out, outer * length // size, size, inner, inverse)
    return out


def _amax(x: Tensor, backend: str) -> Tensor:
    if x.numel() == 0:
        return x.new_zeros((), dtype=torch.float32)
    in_memory_order = x.permute(sorted(range(x.dim()), key=x.stride, reverse=True))
    if backend == "reference" or not in_memory_order.is_contiguous():
        largest = torch.linalg.vector_norm(x, torch.inf)
        # A finite fp64 value must not become Inf.
        return torch.where(largest.isinf(), torch.inf, largest.float().clamp(max=FP32_MAX))
    result: Tensor = fused(backend).amax(in_memory_order)
    return result


def _output(
    x: Tensor, key: str, dim: int, _: object, __: object, rows: Tensor | None, *___: object
) -> Tensor:
    if rows is not None:
        return x.new_empty(rows.shape[0], x.shape[1])
    return empty_output(x, dim, Cast.from_key(key))


def register(schema: str, real: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    name = _library.define(schema)
    _library.impl(name, real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"qat::{name}", fake, lib=_library)
    return getattr(torch.ops.qat, name).default


_library = torch.library.Library("qat", "DEF")
_CAST = "Tensor x, str cast, int dim, Tensor? seed, Tensor? amax, Tensor? rows, str backend"

fake_quant = register(f"fake_quant({_CAST}) -> Tensor", _fake_quant, _output)
# The compiler would merge a repeated cast with the first and keep its result for the backward
# pass. This one takes a tensor that it only waits for, so it stays where it is.
fake_quant_after = register(
    f"fake_quant_after(Tensor earlier, {_CAST}) -> Tensor",
    lambda earlier, *arguments: _fake_quant(*arguments),
    lambda earlier, *arguments: _output(*arguments),
)
clip_gradient = register(
    f"clip_gradient(Tensor grad, {_CAST}) -> Tensor",
    _cast,
    lambda grad, *arguments: _output(*arguments),
)
rotate = register(
    "rotate(Tensor x, int size, int dim, bool inverse, str backend) -> Tensor",
    _rotate,
    lambda x, *_: torch.empty_like(x),
)
amax = register(
    "amax(Tensor x, str backend) -> Tensor",
    _amax,
    lambda x, _: x.new_empty((), dtype=torch.float32),
)
