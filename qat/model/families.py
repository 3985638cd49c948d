"""What `prepare` knows of transformers' and PEFT's models. Neither library is imported for it."""

import sys
from collections.abc import Iterator
from typing import Any

from torch import nn

from qat._utils import compat
from qat.layers.base import QuantLayer
from qat.layers.huggingface.conv1d import TransposedLinearLayer
from qat.layers.huggingface.experts import ExpertsLayer
from qat.layers.huggingface.other_experts import DenseExpertsLayer, ParallelExpertsLayer
from qat.layers.huggingface.router import RouterLayer
from qat.layers.linear import LinearLayer
from qat.layers.siblings import child_at
from qat.model.swap import float_class

LAYERS_BY_CLASS_PATH: dict[str, type[QuantLayer]] = {
    "transformers.pytorch_utils.Conv1D": TransposedLinearLayer,
    "transformers.models.falcon.modeling_falcon.FalconLinear": LinearLayer,
    "transformers.models.llama4.modeling_llama4.Llama4TextExperts": DenseExpertsLayer,
    "transformers.models.jetmoe.modeling_jetmoe.JetMoeParallelExperts": ParallelExpertsLayer,
}
LORA_CLASS_PATH = "peft.tuners.lora.layer.Linear"
PARAMETER_LORA_CLASS_PATH = "peft.tuners.lora.layer.ParamWrapper"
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
    ("wq", "wk", "wv"),
    ("in_proj_qkv", "in_proj_z"),
    ("in_proj_b", "in_proj_a"),
)
# The classes in which vLLM fuses more than that, or other layers.
_QKV = ("q_proj", "k_proj", "v_proj")
FUSED_SIBLINGS_BY_CLASS = {
    "BailingHybridDeltaAttention": (*_QKV, "b_proj"),
    "BeamAttention": (*_QKV, "gate_proj"),
    "DeepseekV4Attention": ("q_a_proj", "kv_proj"),
    "Glm5NextTextLinearAttention": (*_QKV, "b_proj", "forget_gate.f_a_proj", "g_a_proj"),
    "InklingAttention": (*_QKV, "r_proj"),
    "KimiLinearDeltaAttention": (*_QKV, "b_proj", "forget_gate.f_a_proj"),
    "MiniMaxM3VLAttention": (*_QKV, "indexer.q_proj", "indexer.k_proj"),
    "OlmoHybridGatedDeltaNet": (*_QKV, "g_proj"),
}
# Each `quant_method` whose layers keep their float class, and which `dequantize` reads.
DECODED_METHODS = ("compressed-tensors", "mxfp4", "fp8")
# Where transformers' own classes come from, and those that it downloads with a model.
_PACKAGES = ("transformers.", "transformers_modules.")


def behaviour_of(module: nn.Module, original: type[nn.Module]) -> type[QuantLayer] | None:
    """The quantized forward pass for one of transformers' own layer classes."""
    if compat.has_experts_interface(module):
        return ExpertsLayer
    path = _class_path(original)
    is_router = path.startswith("transformers.") and path.endswith("Router")
    if is_router and "weight" in dict(module.named_parameters(recurse=False)):
        return RouterLayer
    return LAYERS_BY_CLASS_PATH.get(path)


def is_adapter(module: Any) -> bool:
    """Whether `module` is one of PEFT's wrappers around a layer."""
    wraps = "base_layer" in dict(module.named_children())
    return wraps and float_class(module).__module__.startswith("peft.")


def is_lora(module: nn.Module) -> bool:
    """Whether `module` is PEFT's LoRA around a linear layer."""
    return _class_path(float_class(module)) == LORA_CLASS_PATH


def is_parameter_lora(module: nn.Module) -> bool:
    """Whether `module` is PEFT's LoRA on one parameter of a layer, as stacked experts take it."""
    return _class_path(float_class(module)) == PARAMETER_LORA_CLASS_PATH


def active_adapter_configs(model: nn.Module) -> list[Any]:
    """The config of each adapter that is on in a PEFT model, or in the model that one holds."""
    configs = getattr(model, "peft_config", {})
    wrapper: Any = next(filter(is_adapter, model.modules()), None) if configs else None
    names = configs if wrapper is None else wrapper.active_adapters  # prompts wrap no layer
    return [configs[name] for name in names if name in configs]


def unused_copies(module: Any) -> set[nn.Module]:
    """For one of PEFT's `modules_to_save`, all its copies but the one that runs."""
    copies = dict(module.named_children()).get("modules_to_save")
    if copies is None or not hasattr(module, "original_module"):
        return set()
    running = next((copies[x] for x in module.active_adapters if x in copies), None)
    idle = [x for x in (module.original_module, *copies.values()) if x is not running]
    return {inner for x in (idle[1:] if running is None else idle) for inner in x.modules()}


def outermost_pretrained(model: nn.Module) -> list[Any]:
    """The transformers models within a module that are not part of another one."""
    found = pretrained_models(model)
    inner = {part for outer in found for part in pretrained_models(outer)[1:]}
    return [pretrained for pretrained in found if pretrained not in inner]


def pretrained_models(model: nn.Module) -> list[Any]:
    """Find the transformers models within a module.

    Args:
        model: Any module.

    Returns:
        Each `PreTrainedModel` in it, outermost first.
    """
    base = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ())
    return [module for module in model.modules() if isinstance(module, base)]


def check_decoded(model: nn.Module) -> None:
    """Raise ValueError if transformers loaded a model's weights from codes that we can decode."""
    for pretrained in pretrained_models(model):
        config = getattr(pretrained.config, "quantization_config", None)
        fields = config if isinstance(config, dict) else getattr(config, "__dict__", {})
        if fields.get("quant_method") in DECODED_METHODS:
            raise ValueError(
                f"this {type(pretrained).__name__} has a quantization_config, so its layers may "
                "hold codes or cast by themselves; load it with qat.exporting.dequantize"
            )


def fused_names(model: nn.Module) -> Iterator[tuple[nn.Module, list[str]]]:
    """Each parent of sibling projections that a runtime would fuse, with their names."""
    for parent in transformers_modules(model):
        own = FUSED_SIBLINGS_BY_CLASS.get(float_class(parent).__name__, ())
        for names in (own, *(x for x in FUSED_SIBLINGS if set(x).isdisjoint(own))):
            present = [name for name in names if child_at(parent, name) is not None]
            if len(present) > 1:
                yield parent, present


def fused_groups(model: nn.Module) -> list[list[nn.Module]]:
    """Find the sibling projections, such as q, k and v, that inference runtimes fuse.

    Args:
        model: A Hugging Face model, a part of one, or a module that holds one.

    Returns:
        Each group's layers. They must be exported in one format.
    """
    return [[parent.get_submodule(name) for name in names] for parent, names in fused_names(model)]


def transformers_modules(model: nn.Module) -> list[nn.Module]:
    """The modules within a transformers model or block, even where `model` is only a part of it."""
    found: dict[nn.Module, None] = {}
    for module in model.modules():
        classes = type(module).__mro__
        if module not in found and any(cls.__module__.startswith(_PACKAGES) for cls in classes):
            found |= dict.fromkeys(module.modules())
    return list(found)


def _class_path(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"
