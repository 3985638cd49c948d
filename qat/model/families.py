"""What `prepare` knows of transformers and PEFT models. Neither library is imported for it."""

import inspect
import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from torch import nn

from qat.layers.base import QuantLayer
from qat.layers.huggingface.attention import (
    ATTENTION,
    QuantAttentionProducts,
    RouterLayer,
    eager_attention_of,
)
from qat.layers.huggingface.experts import ExpertsLayer
from qat.layers.linear import LinearLayer, TransposedLinearLayer
from qat.model.swap import float_class
from qat.spec import Spec

_BY_NAME: dict[str, type[QuantLayer]] = {
    "transformers.pytorch_utils.Conv1D": TransposedLinearLayer,
    "transformers.models.falcon.modeling_falcon.FalconLinear": LinearLayer,
}
# Sibling projections that inference runtimes fuse into one matrix.
FUSED_SIBLINGS = (
    ("q_proj", "k_proj", "v_proj"),
    ("query", "key", "value"),
    ("q", "k", "v"),
    ("q_lin", "k_lin", "v_lin"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
    ("wi_0", "wi_1"),
)
_ROUTER_NAMES = ("gate", "router", "shared_expert_gate")
_HEAD_NAMES = ("classifier", "classification_head")


def behaviour_of(module: nn.Module, original: type[nn.Module]) -> type[QuantLayer] | None:
    """The quantized forward pass for one of transformers' own layer classes."""
    if all(
        hasattr(module, name) for name in ("has_gate", "is_transposed", "_apply_gate", "down_proj")
    ):
        return ExpertsLayer
    is_router = original.__module__.startswith("transformers.") and original.__name__.endswith(
        "Router"
    )
    if is_router and "weight" in module._parameters:
        return RouterLayer
    return _BY_NAME.get(_qualified(original))


def is_adapter(module: nn.Module) -> bool:
    return "base_layer" in module._modules and float_class(module).__module__.startswith("peft.")


def is_lora(module: nn.Module) -> bool:
    return _qualified(float_class(module)) == "peft.tuners.lora.layer.Linear"


def pretrained_models(model: nn.Module) -> list[Any]:
    """The transformers models within `model`, outermost first."""
    base = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ())
    return [module for module in model.modules() if isinstance(module, base)]


def float_by_default(model: nn.Module) -> dict[nn.Module, str]:
    """The layers that deployment expects in float, each with what it is."""
    found: dict[nn.Module, str] = {}
    for pretrained in pretrained_models(model):
        for what, part in _float_parts(pretrained):
            found |= dict.fromkeys(part.modules(), what)
    return found


def fused_names(model: nn.Module) -> Iterator[tuple[nn.Module, list[str]]]:
    """Each parent of sibling projections that a runtime would fuse, with their names."""
    for parent in dict.fromkeys(m for each in pretrained_models(model) for m in each.modules()):
        for names in FUSED_SIBLINGS:
            present = [name for name in names if parent._modules.get(name) is not None]
            if len(present) > 1:
                yield parent, present


def fused_groups(model: nn.Module) -> list[list[nn.Module]]:
    return [[parent.get_submodule(name) for name in names] for parent, names in fused_names(model)]


def attention_layers(model: nn.Module) -> list[nn.Module]:
    """The layers whose attention goes through transformers' `AttentionInterface`."""

    def uses_interface(module: nn.Module) -> bool:
        code = getattr(inspect.unwrap(type(module).forward), "__code__", None)
        return code is not None and "ALL_ATTENTION_FUNCTIONS" in code.co_names

    return [m for m in model.modules() if uses_interface(m) and eager_attention_of(m) is not None]


def quantize_attention(layer: Any, spec: Spec) -> None:
    if not hasattr(layer, ATTENTION):
        layer.add_module(ATTENTION, QuantAttentionProducts().train(layer.training))
    products = getattr(layer, ATTENTION)
    products.spec = spec
    products.to(next((p.device for p in layer.parameters()), None))
    # The public setter would also change the configs nested in this one.
    if layer.config._attn_implementation != ATTENTION:
        products.replaced_implementation = layer.config._attn_implementation
        layer.config._attn_implementation_internal = ATTENTION


def release_attention(layer: Any) -> None:
    """Hand the config back to the implementation that it had."""
    previous = vars(getattr(layer, ATTENTION)).pop("replaced_implementation", ATTENTION)
    if previous != ATTENTION:
        layer.config._attn_implementation_internal = previous


def _float_parts(pretrained: Any) -> Iterator[tuple[str, nn.Module]]:
    for module in pretrained.modules():
        if isinstance(module, nn.Embedding):
            yield "embedding", module
        if hasattr(module, "experts"):
            yield from (
                ("expert router", m) for n, m in module.named_children() if n in _ROUTER_NAMES
            )
    for what, getter in (
        ("embedding", "get_input_embeddings"),
        ("output head", "get_output_embeddings"),
    ):
        with suppress(NotImplementedError, AttributeError):
            if isinstance(part := getattr(pretrained, getter)(), nn.Module):
                yield what, part
    if pretrained.base_model is not pretrained:
        for name, child in pretrained.named_children():
            if isinstance(child, nn.Linear) or name in _HEAD_NAMES:
                yield "output head", child


def _qualified(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"
