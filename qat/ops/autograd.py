"""The quantized product and its one autograd rule, behind every layer that multiplies."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qat.ops.products import Product
from qat.ops.quantizer import UNKNOWN, KnownAmax, ProductQuantizers, Quantizer, phase_of
from qat.ops.rematerializing import saved_for
from qat.ops.reuse import may_reuse
from qat.ops.rotation import rotated, unrotated
from qat.ops.shared_input import InputCasts, SharedInput
from qat_kernels.functional import CastState, default_backend


def quantized_product(
    product: Product,
    quantizers: ProductQuantizers,
    layer: Any,
    inputs: Sequence[Tensor],
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    input_amax: KnownAmax = UNKNOWN,
    weight_amax: KnownAmax = UNKNOWN,
    shared: SharedInput | None = None,
    unrounded: bool = False,
) -> Tensor:
    """The product of the cast inputs and the cast weight, before any cast of the output.

    Args:
        product: What to compute.
        quantizers: How to cast each tensor.
        layer: The layer that stores their amax, or None.
        inputs: One tensor, or two for a bilinear product.
        weight: The other operand.
        bias: Added in float.
        input_amax: What this pass has measured already of a single input.
        weight_amax: The same for the weight.
        shared: The casts of a single input that other products take too.
        unrounded: Return the accumulator, for a caller that has more to add before it rounds.
    """
    call = Pass(product, quantizers, layer, inputs, weight, unrounded)
    if not torch.is_grad_enabled() and may_reuse():
        cast_inputs, _ = call.cast_inputs(inputs, input_amax, shared)
        return call.multiply(cast_inputs, call.kept_weight(weight, weight_amax), bias)
    if torch.compiler.is_compiling():
        # Dynamo refuses a tensor that is passed twice, as in `bilinear(x, x)`.
        inputs = [x.view_as(x) for x in inputs]
    return _QuantizedProduct.apply(call, (input_amax, weight_amax), shared, weight, bias, *inputs)


class _Applied(NamedTuple):
    """A cast that has run, with all that repeats it."""

    quantizer: Quantizer
    state: CastState
    backend: str
    shared_amax: Tensor | None


class Pass:
    """What the forward and the backward pass of one call share, beside tensors.

    Attributes:
        operand_dtype: Cast operands are rounded to this.
        arithmetic_dtype: They are then multiplied in this.
        result_dtype: The output is rounded to this.
    """

    def __init__(
        self,
        product: Product,
        quantizers: ProductQuantizers,
        layer: Any,
        inputs: Sequence[Tensor],
        weight: Tensor,
        unrounded: bool,
    ) -> None:
        self.product, self.quantizers, self.layer = product, quantizers, layer
        self.phase = phase_of(layer)
        dtype, compute = inputs[0].dtype, quantizers.compute_dtype
        if (autocast := autocast_dtype(inputs[0])) is not None and dtype != torch.float64:
            dtype = autocast
        elif compute is None and not weight.dtype == inputs[-1].dtype == dtype:
            given = " and ".join(str(x.dtype) for x in (*inputs, weight))
            raise TypeError(f"the operands of a product must have one dtype; got {given}")
        self.operand_dtype = self.arithmetic_dtype = self.result_dtype = dtype
        if compute is not None or unrounded:
            self.operand_dtype = dtype if compute is None else compute
            # Products of 16-bit values are exact in fp32: this is a 16-bit product with fp32 sums.
            self.arithmetic_dtype = torch.promote_types(self.operand_dtype, torch.float32)
            self.result_dtype = self.arithmetic_dtype if unrounded else dtype

    def cast(
        self,
        quantizer: Quantizer | None,
        x: Tensor,
        known: KnownAmax = UNKNOWN,
        shared: InputCasts | None = None,
    ) -> tuple[Tensor, _Applied | None]:
        """`x` cast along the dimension that its role sums, and what would repeat that cast."""
        if quantizer is None:
            return self.converted(x), None
        backend = default_backend(x)
        unfolded, dim = self.product.unfold(quantizer.role, x)
        unfolded = quantizer.operand(unfolded, dim)
        if shared is not None and quantizer.measures and known.own is None:
            known = shared.amax(quantizer, unfolded, backend, dim)
        state = quantizer.state(unfolded, self.layer, self.phase, backend, known, dim)
        applied = _Applied(quantizer, state, backend, known.shared)
        if shared is None or not quantizer.is_repeatable:
            result = quantizer.apply(unfolded, dim, state, backend)
            return self.converted(self.product.fold(quantizer.role, result, x)), applied
        return self._cast_once(shared, applied, unfolded, dim, x), applied

    def _cast_once(
        self, shared: InputCasts, applied: _Applied, unfolded: Tensor, dim: int, x: Tensor
    ) -> Tensor:
        quantizer, state, backend, _ = applied
        key = quantizer.cast.key, dim, type(state), self.operand_dtype, self.arithmetic_dtype
        amax = state.amax if quantizer.measures else None
        if (result := shared.find(key, amax)) is None:
            result = quantizer.values(unfolded, dim, state, backend)
            result = self.converted(self.product.fold(quantizer.role, result, x))
            shared.keep(key, amax, result)
        return result

    def cast_inputs(
        self, inputs: Sequence[Tensor], known: KnownAmax, shared: InputCasts | None
    ) -> tuple[list[Tensor], list[_Applied | None]]:
        """`cast` for each input."""
        cast_inputs, applied_to_inputs = [], []
        for quantizer, x in zip(self.quantizers.input, inputs, strict=True):
            values, applied = self.cast(quantizer, x, known, shared)
            cast_inputs.append(values)
            applied_to_inputs.append(applied)
        return cast_inputs, applied_to_inputs

    def kept_weight(self, weight: Tensor, known: KnownAmax) -> Tensor:
        """The cast weight, from the layer's cache if it has one."""
        quantizer = self.quantizers.weight_unless_precast
        cache = None if self.layer is None else self.layer.weight_cache
        if cache is None or quantizer is None or known is not UNKNOWN:
            return self.cast(quantizer, weight, known)[0]
        dtypes = self.operand_dtype, self.arithmetic_dtype
        return cache.of_weight(
            quantizer, self.layer, weight, dtypes, lambda: self.cast(quantizer, weight)[0]
        )

    def multiply(self, inputs: Sequence[Tensor], weight: Tensor, bias: Tensor | None) -> Tensor:
        """The forward product of cast operands."""
        bias = None if bias is None else _as(bias, self.arithmetic_dtype)
        result = _without_autocast(weight, self.product.forward, inputs, weight, bias)
        return _as(result, self.result_dtype)

    def repeat_cast(
        self,
        applied: _Applied | None,
        x: Tensor,
        grad_output: Tensor,
        shared: InputCasts | None = None,
    ) -> Tensor:
        """The values that the forward pass used for `x`."""
        if applied is None:
            return self.converted(x)
        quantizer, state, backend, _ = applied
        unfolded, dim = self.product.unfold(quantizer.role, x)
        unfolded = quantizer.operand(unfolded, dim)
        if shared is not None and quantizer.is_repeatable:
            return self._cast_once(shared, applied, unfolded, dim, x)
        result = quantizer.values(unfolded, dim, state, backend, None, grad_output)
        return self.converted(self.product.fold(quantizer.role, result, x))

    def pass_back(self, applied: _Applied | None, x: Tensor, grad: Tensor) -> Tensor:
        """The gradient of `x`, from the gradient of its cast."""
        grad = _as(grad, x.dtype)
        if applied is None:
            return grad
        role, cast = applied.quantizer.role, applied.quantizer.cast
        # A straight-through gradient comes from rotated operands, and a recast one does not.
        is_rotated = cast.hadamard is not None and not self.quantizers.casts_backward
        if cast.gradient == "identity" and not is_rotated:
            return grad
        unfolded, dim = self.product.unfold(role, x)
        grad, _ = self.product.unfold(role, grad)
        grad = grad if is_rotated else rotated(grad, cast, dim)
        if cast.gradient == "clipped":
            operand = applied.quantizer.operand(unfolded, dim)
            grad = applied.quantizer.clip(grad, operand, dim, applied.state)
        return self.product.fold(role, unrotated(grad, cast, dim, unfolded.shape[dim]), x)

    def converted(self, x: Tensor) -> Tensor:
        """A cast operand in the dtype in which it is multiplied."""
        if x.dtype == self.operand_dtype == self.arithmetic_dtype:
            return x
        return x.to(self.operand_dtype).to(self.arithmetic_dtype)


class _QuantizedProduct(torch.autograd.Function):
    """Saves the original operands and casts them again, so that no cast is held in between."""

    @staticmethod
    def forward(
        ctx: Any,
        call: Pass,
        known: tuple[KnownAmax, KnownAmax],
        shared: SharedInput | None,
        weight: Tensor,
        bias: Tensor | None,
        *inputs: Tensor,
    ) -> Tensor:
        input_amax, weight_amax = known
        cast_inputs, applied_to_inputs = call.cast_inputs(inputs, input_amax, shared)
        cast_weight, applied_to_weight = call.cast(
            call.quantizers.weight_unless_precast, weight, weight_amax
        )
        ctx.call, ctx.shared = call, None
        if shared is not None and weight.requires_grad:
            ctx.shared = shared.backward
            ctx.shared.products += 1
        ctx.applied_to_inputs, ctx.applied_to_weight = applied_to_inputs, applied_to_weight
        ctx.remake, kept = saved_for(weight)
        ctx.save_for_backward(*kept, *inputs)
        return call.multiply(cast_inputs, cast_weight, bias)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, None, *_without_autocast(grad_output, _gradients, ctx, grad_output)


def _gradients(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
    """The gradients of the weight, the bias and each input."""
    _, _, _, needs_weight, needs_bias, *needs_inputs = ctx.needs_input_grad
    saved, count = ctx.saved_tensors, len(needs_inputs)
    inputs = list(saved[-count:])
    weight = saved[0] if ctx.remake is None else ctx.remake(*saved[:-count])
    grad_inputs, applied_to_grad = _grad_inputs(ctx, inputs, weight, grad_output, needs_inputs)
    grad_weight = grad_bias = None
    if needs_weight:
        grad_weight = _grad_weight(ctx, inputs, weight, grad_output, applied_to_grad)
    if needs_bias:
        grad_bias = ctx.call.product.grad_bias(grad_output)
    return grad_weight, grad_bias, *grad_inputs


def _grad_inputs(
    ctx: Any, inputs: list[Tensor], weight: Tensor, grad_output: Tensor, needed: list[bool]
) -> tuple[list[Tensor | None], _Applied | None]:
    """The gradient of each input that needs one, and the cast that `grad_output` was given."""
    call, quantizers = ctx.call, ctx.call.quantizers
    grads: list[Tensor | None] = [None] * len(inputs)
    if not any(needed):
        return grads, None
    if quantizers.casts_backward:
        cast_weight = _backward_cast(
            call, quantizers.weight_for_grad_input, weight, ctx.applied_to_weight
        )
        cast_grad, applied_to_grad = call.cast(quantizers.grad_output, grad_output)
    else:
        cast_weight = call.repeat_cast(ctx.applied_to_weight, weight, grad_output)
        cast_grad, applied_to_grad = _as(grad_output, call.arithmetic_dtype), None
    for index, x in enumerate(inputs):
        if needed[index]:
            # Only a bilinear product has another input. It is summed as in the forward pass.
            operands = [
                other
                if i == index
                else call.repeat_cast(ctx.applied_to_inputs[i], other, grad_output)
                for i, other in enumerate(inputs)
            ]
            grad = call.product.grad_input(index, operands, cast_weight, cast_grad)
            grads[index] = call.pass_back(ctx.applied_to_inputs[index], x, grad)
    return grads, applied_to_grad


def _grad_weight(
    ctx: Any,
    inputs: list[Tensor],
    weight: Tensor,
    grad_output: Tensor,
    applied_to_grad: _Applied | None,
) -> Tensor:
    call, quantizers, applied = ctx.call, ctx.call.quantizers, ctx.applied_to_inputs
    shared = None if ctx.shared is None else ctx.shared.take()
    if quantizers.casts_backward:
        cast_inputs = [
            _backward_cast(call, quantizers.input_for_grad_weight[i], x, applied[i], shared)
            for i, x in enumerate(inputs)
        ]
        cast_grad = _backward_cast(
            call, quantizers.grad_output_for_grad_weight, grad_output, applied_to_grad
        )
    else:
        cast_inputs = [
            call.repeat_cast(applied[i], x, grad_output, shared) for i, x in enumerate(inputs)
        ]
        cast_grad = _as(grad_output, call.arithmetic_dtype)
    grad = call.product.grad_weight(cast_inputs, weight, cast_grad)
    return call.pass_back(ctx.applied_to_weight, weight, grad)


def _backward_cast(
    call: Pass,
    quantizer: Quantizer | None,
    x: Tensor,
    earlier: _Applied | None,
    shared: InputCasts | None = None,
) -> Tensor:
    """Cast `x` afresh, with the amax that its `earlier` cast measured unless one is rotated."""
    known = UNKNOWN
    if quantizer and earlier and not (quantizer.cast.hadamard or earlier.quantizer.cast.hadamard):
        known = KnownAmax(earlier.state.own_amax, earlier.shared_amax)
    return call.cast(quantizer, x, known, shared)[0]


def _as(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x if x.dtype == dtype else x.to(dtype)  # `to` is slow even when it does nothing


def _autocast_device(x: Tensor) -> str | None:
    """The type of x's device, if autocast is on there."""
    device = "cpu" if x.is_cpu else "cuda" if x.is_cuda else x.device.type
    return device if device != "meta" and torch.is_autocast_enabled(device) else None


def autocast_dtype(x: Tensor) -> torch.dtype | None:
    """The dtype of autocast on x's device, if it is on there."""
    device = _autocast_device(x)
    return None if device is None else torch.get_autocast_dtype(device)


def _without_autocast(x: Tensor, function: Any, *arguments: Any) -> Any:
    if (device := _autocast_device(x)) is None:
        return function(*arguments)
    with torch.autocast(device, enabled=False):
        return function(*arguments)
