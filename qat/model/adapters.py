"""Linking PEFT's adapters to the quantized layers under them, whichever came first."""

from typing import Any

from torch import nn

from qat.layers.base import QuantLayer
from qat.layers.huggingface.experts import ExpertsLayer
from qat.layers.huggingface.lora import LoraLink, MergedLora, MergedParameterLora
from qat.layers.linear import LinearLayer
from qat.model import families
from qat.model.registry import FLOAT_REASON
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


def parent_of(model: nn.Module, name: str) -> nn.Module:
    """The module, other than another adapter, that holds the adapter with this name."""
    if name:
        above = name.rpartition(".")[0]
        parent = model.get_submodule(above)
        return parent_of(model, above) if families.is_adapter(parent) else parent
    if (earlier := vars(model).get("lora_link")) is None:
        raise ValueError("it is a LoRA layer, so prepare a module that holds it")
    return earlier.parent


def link_new(model: nn.Module) -> None:
    """Link the adapters that PEFT has just added to a model, if it is prepared."""
    wrappers: dict[str, Any] = {n: m for n, m in model.named_modules() if families.is_adapter(m)}
    for name, wrapper in wrappers.items():
        if not isinstance(layer := wrapper.get_base_layer(), QuantLayer):
            for module in adapter_layers(wrapper) if FLOAT_REASON in vars(layer) else ():
                vars(module)[FLOAT_REASON] = ADAPTER_REASON
            continue
        try:
            check_mergeable(wrapper, type(layer))
        except ValueError as error:
            if layer.spec.is_float:
                continue
            raise ValueError(
                f"cannot add this adapter to {name}, which is quantized: {error}"
            ) from None
        link(wrapper, parent_of(model, name))
        for module in adapter_layers(wrapper):
            vars(module)[FLOAT_REASON] = ADAPTER_REASON
