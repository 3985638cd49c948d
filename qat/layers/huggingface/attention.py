"""The two products inside Hugging Face attention, by way of its `AttentionInterface`.

No scale is shared between tokens, and a query's blocks along the keys start at the first key that
it sees. So its result depends neither on later tokens, nor on padding, nor on what a cache drops.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from qat._utils import compat
from qat.layers.base import QuantLayer
from qat.layers.huggingface.intercept import ReplaceCalls
from qat.layers.quantizers import LayerQuantizers
from qat.layers.split_rules import shard_of_heads, why_heads_inexact
from qat.ops.amax import StoredAmax
from qat.ops.autograd import quantized_product
from qat.ops.products import MATMUL, Matmul
from qat.ops.quantizer import ProductQuantizers, Quantizer, TokenQuantizer
from qat.ops.rotation import rotated, unrotated
from qat.spec import FORWARD_ROLES, Spec
from qat_kernels import Cast

# The name of our implementation in transformers, and of the child that an attention layer gains.
ATTENTION = "qat_attention"
_MATMULS = (torch.matmul, Tensor.matmul, Tensor.__matmul__)
# Masks add the dtype's lowest value, -1e9 or -1e4. Below this, softmax gives exactly zero anyway.
_MASKED = -1e3


class _AttentionQuantizers(LayerQuantizers):
    def _quantizer(
        self, product: str, role: str, cast: Cast, stored: StoredAmax | None
    ) -> Quantizer:
        if role not in FORWARD_ROLES:
            return Quantizer(role, cast, stored)
        # A rotation along the keys would mix tokens. `_Context` rotates each value by itself.
        cast = cast.replace(hadamard=None) if product == "context" else cast
        return TokenQuantizer(role, cast, stored)


@dataclass(frozen=True)
class _Context(Matmul):
    """Probabilities [..., queries, keys] with values [..., features, keys], cast token by token.

    Attributes:
        first_keys: Where each query's blocks start, or None for at the first key.
        value_cast: The spec's cast of the values, for its rotation.
    """

    first_keys: Tensor | None = None
    value_cast: Cast | None = None

    def unfold(self, role: str, x: Tensor) -> tuple[Tensor, int]:
        if role == "input" and self.first_keys is not None:
            return _rolled(x, self.first_keys), -1
        if role == "weight" and self.value_cast is not None:
            return rotated(x, self.value_cast, -2), -2
        return super().unfold(role, x)

    def fold(self, role: str, unfolded: Tensor, like: Tensor) -> Tensor:
        if role == "input" and self.first_keys is not None:
            return _rolled(unfolded, -self.first_keys)
        if role == "weight" and self.value_cast is not None:
            return unrotated(unfolded, self.value_cast, -2, like.shape[-2])
        return unfolded


class QuantAttentionProducts(QuantLayer):
    """Queries by keys, and probabilities by values. The first of each pair is the `input`."""

    product_names = ("scores", "context")

    def __init__(self, **kwargs: Any) -> None:
        _register_with_transformers()
        super().__init__(**kwargs)

    def __setstate__(self, state: dict[str, Any]) -> None:
        _register_with_transformers()
        super().__setstate__(state)

    def build_quantizers(self, spec: Spec) -> LayerQuantizers:
        return _AttentionQuantizers(spec, self.product_names)

    def forward(
        self, eager: Callable[..., Any], owner: nn.Module, *args: Any, **kwargs: Any
    ) -> Any:
        if not self.quantizing:
            return eager(owner, *args, **kwargs)
        mask = args[3] if len(args) > 3 else kwargs.get("attention_mask")
        mode = ReplaceCalls(_MATMULS, partial(self._matmul, owner, mask))
        with mode:
            result = eager(owner, *args, **kwargs)
        mode.expect(2, owner)
        return result

    def _matmul(
        self, owner: nn.Module, mask: Tensor | None, number: int, a: Tensor, b: Tensor
    ) -> Tensor:
        batch = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])
        left, right = a.expand(*batch, -1, -1), b.mT.expand(*batch, -1, -1)
        quantizers = self.quantizers.products[self.product_names[min(number, 1)], 0]
        if (shard := shard_of_heads(owner, left, "num_attention_heads")) is not None:
            if (reason := why_heads_inexact(self.spec)) is not None:
                raise ValueError(f"cannot split the heads of {type(owner).__name__}: {reason}")
            quantizers = quantizers.of_shards(lambda _: shard)
        return (self._context if number else self._scores)(quantizers, left, right, mask)

    def _scores(
        self, quantizers: ProductQuantizers, queries: Tensor, keys: Tensor, mask: Tensor | None
    ) -> Tensor:
        scores = quantized_product(MATMUL, quantizers, self, (queries,), keys)
        visible = None if self.spec.output is None else visible_keys(mask, scores.shape)
        if visible is None:
            return quantizers.cast_output(scores, self)
        first = _first_keys(visible)
        aligned = _rolled(torch.where(visible, scores, 0), first)  # a masked score sets no scale
        return _rolled(quantizers.cast_output(aligned, self), -first)

    def _context(
        self,
        quantizers: ProductQuantizers,
        probabilities: Tensor,
        values: Tensor,
        mask: Tensor | None,
    ) -> Tensor:
        cast = self.spec.input
        has_runs = cast is not None and isinstance(cast.block, int | tuple)
        visible = visible_keys(mask, probabilities.shape) if has_runs else None
        first = None if visible is None else _first_keys(visible)
        product = _Context(first_keys=first, value_cast=self.spec.weight)
        result = quantized_product(product, quantizers, self, (probabilities,), values)
        return quantizers.cast_output(result, self)


def visible_keys(mask: Tensor | None, shape: Sequence[int]) -> Tensor | None:
    """Which keys each query sees, or None if the mask does not say that of scores of this shape."""
    if not isinstance(mask, Tensor) or mask.dim() != len(shape):
        return None
    mask = mask[..., : shape[-1]]
    if any(size not in (1, full) for size, full in zip(mask.shape, shape, strict=True)):
        return None
    return mask > _MASKED if mask.is_floating_point() else mask.bool()


def _first_keys(visible: Tensor) -> Tensor:
    return visible.to(torch.uint8).argmax(-1, keepdim=True)


def _rolled(x: Tensor, starts: Tensor) -> Tensor:
    """`x` with each row turned round, so that it begins at its entry of `starts`."""
    places = torch.arange(x.shape[-1], device=x.device) + starts
    # Torch's ONNX exporter takes a dynamic divisor only as a tensor.
    return x.gather(-1, (places % torch.full_like(starts, x.shape[-1])).expand_as(x))


def attention_layers(model: nn.Module) -> list[nn.Module]:
    """The layers whose attention goes through transformers' `AttentionInterface`."""
    return [
        module
        for module in model.modules()
        if compat.uses_attention_interface(module) and compat.eager_attention_of(module)
    ]


def quantize_attention(layer: Any, spec: Spec) -> None:
    """Give an attention layer the child that casts its products, and route them through it."""
    if not hasattr(layer, ATTENTION):
        layer.add_module(ATTENTION, QuantAttentionProducts().train(layer.training))
    products = getattr(layer, ATTENTION)
    products.spec = spec
    products.to(next((p.device for p in layer.parameters()), None))
    if (earlier := compat.attention_implementation(layer.config)) != ATTENTION:
        products.replaced_implementation = earlier
        compat.set_attention_implementation(layer.config, ATTENTION)


def release_attention(layer: Any) -> None:
    """Hand the layer's config back to the implementation that it had."""
    earlier = vars(getattr(layer, ATTENTION)).pop("replaced_implementation", ATTENTION)
    if earlier != ATTENTION:
        compat.set_attention_implementation(layer.config, earlier)


def _attention(layer: nn.Module, *args: Any, **kwargs: Any) -> Any:
    # The implementation is set in a config, which layers left in float share.
    eager, products = compat.eager_attention_of(layer), getattr(layer, ATTENTION, None)
    if products is None:
        return eager(layer, *args, **kwargs)
    return products(eager, layer, *args, **kwargs)


def _register_with_transformers() -> None:
    from transformers import AttentionInterface
    from transformers.masking_utils import AttentionMaskInterface, eager_mask

    AttentionInterface.register(ATTENTION, _attention)
    AttentionMaskInterface.register(ATTENTION, eager_mask)
