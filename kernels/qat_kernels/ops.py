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
from qat_kernels.layout import empty_output, laid_out_as, layout_of, split_at
from qat_kernels.plan import Plan, plan_for


@cache
def _fused(backend: str) -> ModuleType:
    """Numba and Triton are slow to import, so each waits for its first tensor."""
    return import_module(f"qat_kernels.{backend}")


@lru_cache(maxsize=1024)
def _plan(key: str, dtype: torch.dtype) -> Plan:
    return plan_for(Cast.from_key(key), dtype)


def _source(x: Tensor, out: Tensor) -> Tensor:
    """`x` with the strides of `out`. The kernels work in place, so `out` can hold the copy."""
    return x if laid_out_as(out, x) else out.copy_(x)


def _fake_quant(
    x: Tensor, key: str, dim: int, seed: Tensor | None, amax: Tensor | None, backend: str
) -> Tensor:
    cast = Cast.from_key(key)
    out = empty_output(x, dim, cast)
    if x.numel() == 0:
        return out
    if backend == "reference":
        return out.copy_(reference.fake_quant(x, cast, dim, seed, amax))
    layout = layout_of(out.shape, out.stride(), dim, key)
    _fused(backend).cast(_source(x, out), out, layout, _plan(key, x.dtype), seed, amax)
    return out


def _clip_gradient(
    grad: Tensor,
    x: Tensor,
    key: str,
    dim: int,
    seed: Tensor | None,
    amax: Tensor | None,
    backend: str,
) -> Tensor:
    if (grad.shape, grad.dtype, grad.device) != (x.shape, x.dtype, x.device):
        raise ValueError("grad must have the shape, dtype and device of x")
    cast = Cast.from_key(key)
    out = empty_output(x, dim, cast)
    if x.numel() == 0:
        return out
    if backend == "reference":
        return out.copy_(reference.clip_gradient(grad, x, cast, dim, seed, amax))
    grad = _source(grad, out)
    x = x if laid_out_as(out, x) else torch.empty_like(out).copy_(x)
    layout = layout_of(out.shape, out.stride(), dim, key)
    _fused(backend).cast(x, out, layout, _plan(key, x.dtype), seed, amax, grad)
    return out


def _rotate(x: Tensor, size: int, dim: int, inverse: bool, backend: str) -> Tensor:
    if x.shape[dim] % size:
        raise ValueError(f"a rotation of size {size} does not divide a length of {x.shape[dim]}")
    out = torch.empty_like(x)
    if x.numel() == 0:
        return out
    if backend == "reference":
        return out.copy_(reference.rotate(x, size, dim, inverse))
    outer, length, inner = split_at(out.shape, out.stride(), dim)
    _fused(backend).rotate(_source(x, out), out, outer * length // size, size, inner, inverse)
    return out


def _amax(x: Tensor, backend: str) -> Tensor:
    if x.numel() == 0:
        return x.new_zeros((), dtype=torch.float32)
    in_memory_order = x.permute(sorted(range(x.dim()), key=x.stride, reverse=True))
    if backend == "reference" or not in_memory_order.is_contiguous():
        return torch.linalg.vector_norm(x, torch.inf).float()
    result: Tensor = _fused(backend).amax(in_memory_order)
    return result


def _fake_output(x: Tensor, key: str, dim: int, *_: object) -> Tensor:
    return empty_output(x, dim, Cast.from_key(key))


def _register(schema: str, real: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    name = _library.define(schema)
    _library.impl(name, real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"qat::{name}", fake, lib=_library)
    return getattr(torch.ops.qat, name).default


_library = torch.library.Library("qat", "DEF")
_CAST = "Tensor x, str cast, int dim, Tensor? seed, Tensor? amax, str backend"

fake_quant = _register(f"fake_quant({_CAST}) -> Tensor", _fake_quant, _fake_output)
clip_gradient = _register(
    f"clip_gradient(Tensor grad, {_CAST}) -> Tensor",
    _clip_gradient,
    lambda grad, *arguments: _fake_output(*arguments),
)
rotate = _register(
    "rotate(Tensor x, int size, int dim, bool inverse, str backend) -> Tensor",
    _rotate,
    lambda x, *_: torch.empty_like(x),
)
amax = _register(
    "amax(Tensor x, str backend) -> Tensor",
    _amax,
    lambda x, _: x.new_empty((), dtype=torch.float32),
)
