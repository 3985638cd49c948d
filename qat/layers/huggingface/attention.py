"""Hugging Face code that multiplies inline: expert routers, and the products of attention.

Each model does these in its own way, with soft caps, sinks or biases. So the model's own code
runs, and only its products are replaced.
"""

import sys
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from qat.layers.base import QuantLayer, WeightPart
from qat.ops.autograd import quantized_product
from qat.ops.products import MATMUL

# The name of our implementation in transformers, and of the child that an attention layer gains.
ATTENTION = "qat_attention"
_MATMULS = (torch.matmul, Tensor.matmul, Tensor.__matmul__)


class _Replace(TorchFunctionMode):
    """Sends calls of some functions to `replacement`, which is told how many came before."""

    def __init__(self, functions: Collection[Any], replacement: Callable[..., Tensor]) -> None:
        super().__init__()
        self.functions, self.replacement, self.calls = functions, replacement, 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in self.functions:
            return func(*args, **(kwargs or {}))
        self.calls += 1
        return self.replacement(self.calls - 1, *args, **(kwargs or {}))

    def expect(self, calls: int, owner: nn.Module) -> None:
        if self.calls != calls:
            raise RuntimeError(
                f"{type(owner).__name__} ran {self.calls} products where {calls} were expected, "
                "so it cannot be quantized; leave it in float with a rule"
            )


class RouterLayer(QuantLayer):
    """A router whose logits come from one call of `linear`."""

    def weight_parts(self) -> list[WeightPart]:
        return [WeightPart()]

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if not self.quantizing:
            return super().forward(*args, **kwargs)
        mode = _Replace((nn.functional.linear,), self._logits)
        with mode:
            result = super().forward(*args, **kwargs)
        mode.expect(1, self)
        return result

    def _logits(self, _: int, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        return self.linear(input, weight, bias)


class QuantAttentionProducts(QuantLayer):
    """Queries by keys, and probabilities by values. The first of each pair is the `input`."""

    sites = ("scores", "context")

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
        mode = _Replace(_MATMULS, self._matmul)
        with mode:
            result = eager(owner, *args, **kwargs)
        mode.expect(2, owner)
        return result

    def _matmul(self, number: int, a: Tensor, b: Tensor) -> Tensor:
        caster = self.casters(self.sites[min(number, 1)])
        batch = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])
        operands = a.expand(*batch, -1, -1), b.mT.expand(*batch, -1, -1)
        return caster("output", 0).apply(
            quantized_product(MATMUL, operands, None, self.spec, caster)
        )


def eager_attention_of(layer: nn.Module) -> Any:
    """The plain attention function in the file that defines a transformers layer, or None."""
    return getattr(sys.modules[type(layer).forward.__module__], "eager_attention_forward", None)


def _attention(layer: nn.Module, *args: Any, **kwargs: Any) -> Any:
    # The implementation is set in a config, which layers left in float share.
    eager, products = eager_attention_of(layer), getattr(layer, ATTENTION, None)
    return (
        eager(layer, *args, **kwargs)
        if products is None
        else products(eager, layer, *args, **kwargs)
    )


def _register_with_transformers() -> None:
    from transformers import AttentionInterface
    from transformers.masking_utils import AttentionMaskInterface, eager_mask

    AttentionInterface.register(ATTENTION, _attention)
    AttentionMaskInterface.register(ATTENTION, eager_mask)
