"""Gradients for the operators. `register_autograd` would triple the time of a small call."""

from typing import Any

import torch
from torch import Tensor

from qat_kernels import reference
from qat_kernels.compat import in_forward_mode
from qat_kernels.ops import casting as ops


def needs_grad(x: Tensor) -> bool:
    """Whether autograd would record an operation on `x`."""
    return x.requires_grad and torch.is_grad_enabled()


class StraightThrough(torch.autograd.Function):
    """The cast, with the gradient of the identity, zeroed if `clipped` where x is out of range."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, clipped: bool, *arguments: Any) -> Tensor:
        ctx.clipped = clipped
        if clipped:
            _save(ctx, x, *arguments)  # the mask is worked out again, never stored
        return ops.fake_quant(x, *arguments)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _clip(ctx, grad) if ctx.clipped else grad, *[None] * 9


class Clip(torch.autograd.Function):
    """Zeroing a gradient is linear, and so its own derivative."""

    @staticmethod
    def forward(ctx: Any, grad: Tensor, x: Tensor, *arguments: Any) -> Tensor:
        _save(ctx, x, *arguments)
        return ops.clip_gradient(grad, x, *arguments)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _clip(ctx, grad), *[None] * 9


class Rotate(torch.autograd.Function):
    """The Hadamard rotation. It is orthogonal, so its gradient is its inverse."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, size: int, dim: int, inverse: bool, backend: str) -> Tensor:
        ctx.back = size, dim, not inverse, backend
        return ops.rotate(x, size, dim, inverse, backend)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return rotate(grad, *ctx.back), *[None] * 4


# Forward mode uses torch's own operators: the compiler ignores or refuses a function's `jvp`.
def with_tangent_of(x: Tensor, values: Tensor) -> Tensor:
    """`values`, with the tangent and the gradient of `x` wherever that is finite."""
    finite = torch.where(x.isfinite(), x, 0)
    return values - (finite.detach() - finite)  # in this order, -0 stays -0


def dual_cast(x: Tensor, clipped: bool, rows: Tensor | None, *arguments: Any) -> Tensor:
    """The cast of `x`, or of its `rows`, in forward mode."""
    values, taken = ops.fake_quant(x.detach(), *arguments), x if rows is None else x[rows]
    return with_tangent_of(clip(taken, x.detach(), *arguments) if clipped else taken, values)


def clip(grad: Tensor, x: Tensor, *arguments: Any) -> Tensor:
    """`grad` with zeros where `x` is out of range, differentiable in either mode."""
    if in_forward_mode():
        ones = torch.ones(grad.shape, dtype=x.dtype, device=x.device)
        return grad.masked_fill(ops.clip_gradient(ones, x, *arguments) == 0, 0)
    return (Clip.apply if needs_grad(grad) else ops.clip_gradient)(grad, x, *arguments)


def rotate(x: Tensor, size: int, dim: int, inverse: bool, backend: str) -> Tensor:
    """The rotation of `x`, differentiable in either mode."""
    if in_forward_mode():
        return reference.rotate(x, size, dim, inverse)
    return (Rotate.apply if needs_grad(x) else ops.rotate)(x, size, dim, inverse, backend)


def _save(
    ctx: Any,
    x: Tensor,
    key: str,
    dim: int,
    seed: Tensor | None,
    amax: Tensor | None,
    own_amax: Tensor | None,
    rows: Tensor | None,
    backend: str,
    stacked: bool,
) -> None:
    ctx.key, ctx.dim, ctx.backend, ctx.stacked = key, dim, backend, stacked
    ctx.save_for_backward(x, seed, amax, own_amax, rows)


def _clip(ctx: Any, grad: Tensor) -> Tensor:
    x, *tensors = ctx.saved_tensors
    return clip(grad, x.detach(), ctx.key, ctx.dim, *tensors, ctx.backend, ctx.stacked)
