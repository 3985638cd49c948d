"""The one quantized contraction, and its one autograd rule, behind every layer that multiplies."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qat.ops.products import Product, Step
from qat.ops.quantizer import Caster, rotated, unrotated
from qat.spec import Spec
from qat_kernels import Cast
from qat_kernels.functional import clip_gradient, quantize


class _Casters(NamedTuple):
    """For each step, the caster of each tensor. A straight-through backward pass has none."""

    forward: tuple[Caster, ...]
    grad_input: tuple[Caster, ...]
    grad_weight: tuple[Caster, ...]


class _Dtypes(NamedTuple):
    """Operands are rounded to the first, multiplied in the second, and returned in the third."""

    operand: torch.dtype
    arithmetic: torch.dtype
    result: torch.dtype


def quantized_product(
    product: Product,
    operands: Sequence[Tensor],
    bias: Tensor | None,
    spec: Spec,
    caster: Callable[[str, int], Caster],
    *,
    unrounded: bool = False,
) -> Tensor:
    """The product of the cast operands, of which the last is the weight.

    Args:
        caster: Gives the caster for a role and, if that is an input's, the input's number.
        unrounded: Return the accumulator, for a caller that has more to add before it rounds.
    """
    inputs = range(len(operands) - 1)
    forward = (*[caster("input", i) for i in inputs], caster("weight", 0))
    casters = _Casters(forward, (), ())
    if spec.grad_output is not None:
        for_grad_input = caster("weight_for_grad_input", 0), caster("grad_output", 0)
        for_grad_weight = Caster(), caster("grad_output_for_grad_weight", 0)
        casters = _Casters(
            forward,
            (*[Caster() for _ in inputs], *for_grad_input),
            (*[caster("input_for_grad_weight", i) for i in inputs], *for_grad_weight),
        )
    dtypes = _dtypes(operands, spec.compute_dtype, unrounded)
    # Dynamo refuses a tensor that is passed twice, as in `bilinear(x, x)`.
    distinct = [
        x.view_as(x) if any(x is y for y in operands[:i]) else x for i, x in enumerate(operands)
    ]
    return _Contraction.apply(product, casters, dtypes, bias, *distinct)


class _Contraction(torch.autograd.Function):
    """Saves the original operands and casts them again, so that no cast outlives its product."""

    @staticmethod
    def forward(
        ctx: Any,
        product: Product,
        casters: _Casters,
        dtypes: _Dtypes,
        bias: Tensor | None,
        *operands: Tensor,
    ) -> Tensor:
        cast, draws = [], []
        with _no_autocast(operands[0]):
            for index, x in enumerate(operands):
                values, *draw = _cast_anew(product, "forward", index, x, casters.forward[index])
                cast.append(_convert(values, dtypes))
                draws += draw
            result = product.forward(cast, None if bias is None else bias.to(dtypes.arithmetic))
        ctx.product, ctx.casters, ctx.dtypes = product, casters, dtypes
        ctx.save_for_backward(*operands, *draws)
        return result if result.dtype == dtypes.result else result.to(dtypes.result)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        count, saved = len(ctx.casters.forward), ctx.saved_tensors
        operands = [
            _Operand(ctx.product, i, x, ctx.casters.forward[i].cast, *saved[count + 2 * i :][:2])
            for i, x in enumerate(saved[:count])
        ]
        wanted = [i for i in range(count) if ctx.needs_input_grad[4 + i]]
        rule = _recast_gradients if ctx.casters.grad_input else _straight_gradients
        with _no_autocast(grad):
            grads = rule(ctx, operands, wanted, grad)
            grad_bias = ctx.product.bias_gradient(grad) if ctx.needs_input_grad[3] else None
        return None, None, None, grad_bias, *[grads.get(i) for i in range(count)]


class _Operand(NamedTuple):
    """An operand of the forward pass, with all that repeats its cast."""

    product: Product
    number: int
    original: Tensor
    cast: Cast | None
    seed: Tensor | None
    amax: Tensor | None

    def recast(self, grad: Tensor) -> Tensor:
        if self.cast is None:
            return self.original
        x, dim = self._unfold(self.original)
        x = rotated(x, self.cast, dim)
        x = quantize(x, self.cast, dim, seed=self.seed, amax=self.amax, after=grad)
        return self.product.fold("forward", self.number, x, self.original)

    def pass_back(self, grad: Tensor, is_rotated: bool) -> Tensor:
        """The gradient of the original, from the gradient of its cast."""
        cast = self.cast
        if cast is None or (cast.gradient == "identity" and not (is_rotated and cast.hadamard)):
            return grad.to(self.original.dtype)
        (x, dim), (grad, _) = (
            self._unfold(self.original),
            self._unfold(grad.to(self.original.dtype)),
        )
        grad = grad if is_rotated else rotated(grad, cast, dim)
        if cast.gradient == "clipped":
            grad = clip_gradient(
                grad, rotated(x, cast, dim), cast, dim, seed=self.seed, amax=self.amax
            )
        grad = unrotated(grad, cast, dim, x.shape[dim])
        return self.product.fold("forward", self.number, grad, self.original)

    def _unfold(self, x: Tensor) -> tuple[Tensor, int]:
        return self.product.unfold("forward", self.number, x)


def _straight_gradients(
    ctx: Any, operands: list[_Operand], wanted: list[int], grad: Tensor
) -> dict[int, Tensor]:
    """Each gradient from the values that the forward pass used."""
    grad, grads = grad.to(ctx.dtypes.arithmetic), {}
    for i in wanted:
        values = [
            x.original if x.number == i else _convert(x.recast(grad), ctx.dtypes) for x in operands
        ]
        grads[i] = operands[i].pass_back(ctx.product.gradient(i, values, grad), is_rotated=True)
    return grads


def _recast_gradients(
    ctx: Any, operands: list[_Operand], wanted: list[int], grad: Tensor
) -> dict[int, Tensor]:
    """Each gradient from operands cast afresh, along the dimension that its product sums."""
    weight, grads = len(operands) - 1, {}
    originals = [*[x.original for x in operands], grad]

    def cast(step: Step, index: int) -> Tensor:
        caster = (ctx.casters.grad_input if step == "grad_input" else ctx.casters.grad_weight)[
            index
        ]
        values, _, _ = _cast_anew(ctx.product, step, index, originals[index], caster)
        return _convert(values, ctx.dtypes)

    inputs = [i for i in wanted if i != weight]
    if inputs:
        shared = cast("grad_input", weight), cast("grad_input", weight + 1)
    for i in inputs:
        # Only a bilinear layer has another input, and that is summed as in the forward pass.
        others = [
            x.original if x.number == i else _convert(x.recast(grad), ctx.dtypes)
            for x in operands[:-1]
        ]
        grads[i] = ctx.product.gradient(i, [*others, shared[0]], shared[1])
    if weight in wanted:
        values = [*[cast("grad_weight", i) for i in range(weight)], originals[weight]]
        grads[weight] = ctx.product.gradient(weight, values, cast("grad_weight", weight + 1))
    return {i: operands[i].pass_back(grads[i], is_rotated=False) for i in wanted}


def _cast_anew(
    product: Product, step: Step, index: int, original: Tensor, caster: Caster
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """The cast of a tensor along the dimension that `step` sums, with its seed and amax."""
    if caster.cast is None:
        return original, None, None
    x, dim = product.unfold(step, index, original)
    x = rotated(x, caster.cast, dim)
    seed, amax = caster.draw(x, in_forward=step == "forward")
    return product.fold(step, index, caster.run(x, dim, seed, amax), original), seed, amax


def _convert(x: Tensor, dtypes: _Dtypes) -> Tensor:
    return x.to(dtypes.operand).to(dtypes.arithmetic)


def _dtypes(operands: Sequence[Tensor], compute: torch.dtype | None, unrounded: bool) -> _Dtypes:
    first, device = operands[0].dtype, operands[0].device.type
    if _autocasts(operands[0]) and first != torch.float64:
        first = torch.get_autocast_dtype(device)
    elif compute is None and any(x.dtype != first for x in operands):
        given = " and ".join(str(x.dtype) for x in operands)
        raise TypeError(f"the operands of a product must have one dtype; got {given}")
    if compute is None and not unrounded:
        return _Dtypes(first, first, first)
    operand = first if compute is None else compute
    # Products of 16-bit values are exact in fp32, so this is a 16-bit product with fp32 sums.
    arithmetic = torch.promote_types(operand, torch.float32)
    return _Dtypes(operand, arithmetic, arithmetic if unrounded else first)


def _autocasts(x: Tensor) -> bool:
    return not x.is_meta and torch.is_autocast_enabled(x.device.type)


def _no_autocast(x: Tensor) -> AbstractContextManager[Any]:
    return torch.autocast(x.device.type, enabled=False) if _autocasts(x) else nullcontext()
