"""Linking PEFT's adapters to the quantized layers under them, whichever came first."""

from typing import Any

from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook

from qat.layers.base import QuantLayer
from qat.layers.huggingface.experts import ExpertsLayer
from qat.layers.huggingface.lora import LoraLink, MergedLora, MergedParameterLora
from qat.layers.linear import LinearLayer
from qat.model import bypass_guard, families
from qat.model.registry import FLOAT_REASON
from qat.model.saving import wrap_checkpoint_methods
from qat.model.swap import check_swappable, combined, float_class, swap

ADAPTER_REASON = "LoRA adapter, merged into its base layer"


def check_mergeable(wrapper: Any, layer_class: type[QuantLayer]) -> None:
    """Raise ValueError unless a layer of this class can add the update before its cast."""
    if families.is_parameter_lora(wrapper):
        mergeable = issubclass(layer_class, ExpertsLayer)
    else:
        mergeable = families.is_lora(wrapper) and issubclass(layer_class, LinearLayer)
    if not mergeable:
        raise ValueError("only LoRA on a linear layer or on experts can be merged before the cast")
    MergedLora.check(wrapper)
    check_swappable(wrapper)


def link(wrapper: Any, parent: nn.Module) -> None:
    """Have the quantized layer in `wrapper`, which `parent` holds, cast W + BA."""
    layer, wrapper.lora_link = wrapper.get_base_layer(), LoraLink(wrapper, parent)
    if families.is_parameter_lora(wrapper):
        swap(wrapper, combined(MergedParameterLora, float_class(wrapper)))
        layer.lora_links = layer.lora_links | {wrapper.parameter_name: wrapper.lora_link}
    else:
        swap(wrapper, combined(MergedLora, float_class(wrapper)))
        layer.lora_link = wrapper.lora_link


def adapter_layers(module: Any) -> list[nn.Module]:
    """The modules that hold A and B, if `module` is a LoRA layer."""
    if not (families.is_lora(module) or families.is_parameter_lora(module)):
        return []
    return [*module.lora_A.modules(), *module.lora_B.modules()]


def _on_new_child(parent: nn.Module, name: str, child: Any) -> None:
    """PEFT puts its wrappers in a model with `setattr`, which is the only sign that it gives."""
    if type(parent).__module__.startswith("peft.") and name in ("model", "base_model"):
        wrap_checkpoint_methods()
        # PEFT calls the model's `forward` itself, so the model's own hooks do not run.
        if bypass_guard.is_armed(child):
            bypass_guard.arm_one(parent)
    if not (type(child).__module__.startswith("peft.") and families.is_adapter(child)):
        return
    if not isinstance(layer := child.get_base_layer(), QuantLayer):
        return
    try:
        check_mergeable(child, type(layer))
    except ValueError as error:
        if layer.spec.is_float:
            return
        raise ValueError(
            f"cannot add this adapter to {name}, which is quantized: {error}"
        ) from None
    link(child, parent.lora_link.parent if isinstance(parent, MergedLora) else parent)  # type: ignore[union-attr,arg-type]
    for module in adapter_layers(child):
        vars(module)[FLOAT_REASON] = ADAPTER_REASON


register_module_module_registration_hook(_on_new_child)
