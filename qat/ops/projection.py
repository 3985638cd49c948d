"""A layer's product with a matrix of its own, whose cast `qat.cached_weights` can keep."""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from qat.ops.amax import Phase
from qat.ops.autograd import Pass, autocast_dtype, quantized_product
from qat.ops.compact import compact_like, expanded
from qat.ops.contents import Codes, Place
from qat.ops.products import MATMUL, as_tokens, matmul_for, shaped_like
from qat.ops.quantizer import KnownAmax, ProductQuantizers, Quantizer, phase_of
from qat.ops.reuse import stream_of
from qat.ops.shared_input import InputCasts, SharedInput
from qat.ops.weight_cache import Sources, WeightCache
from qat_kernels import Cast, pack
from qat_kernels.functional import CastState, apply_cast, checked_amax, default_backend


def project(
    layer: Any,
    cache: WeightCache | None,
    quantizers: ProductQuantizers,
    x: Tensor,
    bias: Tensor | None,
    shared: SharedInput | None,
    matrix: Callable[[bool], tuple[Tensor, KnownAmax]],
    add_sources: Callable[[Sources], None],
) -> Tensor:
    """`QuantLayer.linear`, for a matrix that is worked out only if no cast of it is kept.

    Args:
        layer: The layer.
        cache: Its `weight_cache`.
        quantizers: Those of this product.
        x: The input, [..., in].
        bias: Added in float.
        shared: The casts of `x`, if other products take it too.
        matrix: Gives the matrix and any amax that it shares. Its argument says whether the result
            will outlast this pass, and so must rest on nothing that the pass has measured.
        add_sources: Adds all that those are worked out from.
    """
    if cache is not None and type(x) is Tensor and not x.is_nested:
        settings = settings_of(layer, x)
        if (kept := cache.find(quantizers, settings)) is None:
            add_sources(sources := Sources(keeps_codes=_has_codes(quantizers)))
            _add_quantizers(sources, quantizers, layer, phase_of(layer))
            compute = partial(_Kept, quantizers, layer, x, matrix, sources.is_compact)
            kept = cache.fill(quantizers, settings, sources, compute)
        if kept is not None:
            return kept.output(x, bias, shared)
    weight, amax = matrix(False)
    operands = (as_tokens(x, weight.shape[-1]),), weight, bias
    result = quantized_product(
        matmul_for(weight), quantizers, layer, *operands, weight_amax=amax, shared=shared
    )
    return shaped_like(x, quantizers.cast_output(result, layer))


def settings_of(layer: Any, x: Tensor) -> tuple[object, ...]:
    """What must be the same for two calls of `layer` to use one kept product."""
    # A replica, as from `nn.DataParallel`, has the cache of its original.
    common = id(layer), phase_of(layer), x.dtype
    if x.is_cpu and not torch.is_autocast_enabled("cpu"):
        return common
    return *common, x.device, autocast_dtype(x), stream_of(x)


class _Kept:
    """What a call without gradients works out before it reads its input.

    In generation each call has few tokens, so its time goes to Python and not to the kernels.
    """

    __slots__ = ("_backend", "_call", "_cast", "_is_plain", "_key", "_state", "_weight", "_width")

    def __init__(
        self,
        quantizers: ProductQuantizers,
        layer: Any,
        x: Tensor,
        matrix: Callable[[bool], tuple[Tensor, KnownAmax]],
        as_codes: bool,
    ) -> None:
        weight, known = matrix(True)
        self._width, (quantizer,) = weight.shape[-1], quantizers.input
        self._call = call = Pass(MATMUL, quantizers, layer, (x,), weight, False)
        if as_codes:
            self._weight = call.converted(_packed_cast(call, weight, known))
        else:
            self._weight = call.cast(quantizers.weight_unless_precast, weight, known)[0]
        self._cast: Cast | None = None
        extras = quantizers.output, quantizers.output_codec, quantizers.compute_dtype
        self._is_plain = not any((*extras, autocast_dtype(x)))
        if quantizer is not None and _settles(quantizer, call.phase):
            self._cast, amax = quantizer.cast, _settled_amax(quantizer, layer, x)
            self._state, self._backend = CastState(amax=amax), default_backend(x)
            # One wait for the device, after which siblings with equal amaxes can share a cast.
            value = None if amax is None else amax.item()
            self._key = sys.intern(f"{self._cast.key} {value} {self._width}")

    def output(self, x: Tensor, bias: Tensor | None, shared: InputCasts | None) -> Tensor:
        """The layer's output."""
        call, cast, width = self._call, self._cast, self._width
        values: Tensor | None
        if cast is None:
            values = call.cast(call.quantizers.input[0], as_tokens(x, width), shared=shared)[0]
        elif shared is None or (values := shared.find(self._key, None)) is None:
            # With such strides, `linear` takes a batch as a matrix of tokens, with no view from us.
            is_batch = x.dim() == 3 and x.stride() == (x.shape[1] * width, width, 1)
            tokens = x if is_batch and x.shape[2] == width else as_tokens(x, width)
            values = apply_cast(tokens, cast, -1, self._state, self._backend)
            if shared is not None:
                shared.keep(self._key, None, values)
        if self._is_plain and (bias is None or bias.dtype is values.dtype):
            result = functional.linear(values, self._weight, bias)
        else:
            values = call.converted(as_tokens(values, values.shape[-1]))
            result = call.multiply((values,), self._weight, bias)
            result = call.quantizers.cast_output(result, call.layer)
        return result if result.dim() == x.dim() else shaped_like(x, result)


def _has_codes(quantizers: ProductQuantizers) -> bool:
    """Whether the weight's cast can be kept packed."""
    quantizer = quantizers.weight_unless_precast
    return quantizer is not None and quantizer.cast.hadamard is None


def _packed_cast(call: Pass, weight: Tensor, known: KnownAmax) -> Tensor:
    """The weight's cast, as a compact tensor that is laid out as the weight is."""
    quantizer, weight = call.quantizers.weight, expanded(weight)
    assert quantizer is not None
    state = quantizer.state(weight, call.layer, call.phase, default_backend(weight), known)
    packed = pack(weight, quantizer.cast, amax=state.amax)
    return compact_like(weight, Codes(((Place.of(weight), packed),)), weight.device)


def _add_quantizers(
    sources: Sources, quantizers: ProductQuantizers, layer: Any, phase: Phase
) -> None:
    """Add those whose work `_Kept` does ahead."""
    (for_input,) = quantizers.input
    sources.quantizer(quantizers.weight, layer, phase)
    if for_input is not None and _settles(for_input, phase):
        sources.quantizer(for_input, layer, phase)


def _settles(quantizer: Quantizer, phase: Phase) -> bool:
    """Whether every call of `quantizer` casts unrotated, with one state, and changes nothing."""
    is_fixed = quantizer.stored is None or phase == "eval"
    return is_fixed and quantizer.is_repeatable and quantizer.cast.hadamard is None


def _settled_amax(quantizer: Quantizer, layer: Any, x: Tensor) -> Tensor | None:
    """Its stored or fixed amax. None leaves each input to take its own."""
    if quantizer.stored is None:
        return checked_amax(x, quantizer.cast, None)
    zero = x.new_zeros((), dtype=torch.float32)
    amax = quantizer.stored.step(zero, layer, "eval", True, default_backend(x))
    return amax if amax > 0 else None
