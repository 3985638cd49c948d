"""The two products inside Hugging Face attention, by way of its `AttentionInterface`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from qat._utils import compat
from qat.layers.base import QuantLayer
from qat.layers.huggingface.intercept import ReplaceCalls
from qat.ops.autograd import quantized_product
from qat.ops.products import MATMUL
from qat.spec import Spec

# The name of our implementation in transformers, and of the child that an attention layer gains.
ATTENTION = "qat_attention"
_MATMULS = (torch.matmul, Tensor.matmul, Tensor.__matmul__)


class QuantAttentionProducts(QuantLayer):
    """Queries by keys, and probabilities by values. The first of each pair is the `input`."""

    product_names = ("scores", "context")

    def __init__(self, **kwargs: Any) -> None:
        _register_with_transformers()
        super().__init__(**kwargs)

    def __setstate__(self, state: dict[str, Any]) -> None:
        _register_with_transformers()
        super().__setstate__(state)

    def forward(
        self, eager: Callable[..., Any], owner: nn.Module, *args: Any, **kwargs: Any
    ) -> Any:
        if not self.quantizing:
            return eager(owner, *args, **kwargs)
        mode = ReplaceCalls(_MATMULS, self._matmul)
        with mode:
            result = eager(owner, *args, **kwargs)
        mode.expect(2, owner)
        return result

    def _matmul(self, number: int, a: Tensor, b: Tensor) -> Tensor:
        quantizers = self.quantizers.products[self.product_names[min(number, 1)], 0]
        batch = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])
        left, right = a.expand(*batch, -1, -1), b.mT.expand(*batch, -1, -1)
        result = quantized_product(MATMUL, quantizers, self, (left,), right)
        return quantizers.cast_output(result, self)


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
