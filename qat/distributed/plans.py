"""Which layers of a Hugging Face model to split, from the `base_model_tp_plan` of its config."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import nn

from qat.model import families


class Style(NamedTuple):
    """How a linear layer is split.

    Attributes:
        dim: The dimension of its weight: 0 for its outputs, and 1 for its inputs.
        is_paired: Whether those stay split between it and a sibling, or are whole outside it.
    """

    dim: int
    is_paired: bool


_STYLES = {
    "colwise": Style(0, True),
    "rowwise": Style(1, True),
    **dict.fromkeys(("colwise_gather_output", "colwise_rep"), Style(0, False)),
    **dict.fromkeys(("rowwise_split_input", "rowwise_rep"), Style(1, False)),
}
_SEES_LOCAL_HEADS = "replicated_with_grad_allreduce"
_SHARED_KEY = "mla_kv_a_proj"
# What latent attention computes before any of its layers that are split.
_BEFORE_LATENT_HEADS = ("q_a_proj", "q_a_layernorm", "kv_a_layernorm")


@dataclass
class Plan:
    """What tensor parallelism does to a model.

    Attributes:
        layers: The linear layers that are split. Each may be a LoRA layer.
        attention: The attention layers whose heads are split.
        siblings: Each module's paired layers whose outputs are split, if it has several.
        of_local_heads: Modules that are whole, and that see only this rank's heads.
        shared_keys: Each layer whose last outputs every head reads, with its latent attention.
    """

    layers: dict[Any, Style] = field(default_factory=dict)
    attention: list[Any] = field(default_factory=list)
    siblings: dict[nn.Module, list[Any]] = field(default_factory=dict)
    of_local_heads: set[nn.Module] = field(default_factory=set)
    shared_keys: dict[nn.Module, nn.Module] = field(default_factory=dict)


def plan_for(model: nn.Module) -> Plan:
    """The part of the model's own plan that is known to be right. ValueError if there is none."""
    by_parent: dict[nn.Module, dict[str, str]] = defaultdict(dict)
    for module in families.pretrained_models(model):
        for pattern, style in (getattr(module.config, "base_model_tp_plan", None) or {}).items():
            *path, name = pattern.split(".")
            for parent in _modules_at(module, path):
                if getattr(parent, name, None) is not None:
                    by_parent[parent][name] = style
    plan = Plan()
    for parent, styles in by_parent.items():
        _add_children(plan, parent, styles)
    if not plan.layers:
        kind = getattr(getattr(model, "config", None), "model_type", type(model).__name__)
        raise ValueError(
            f"{kind} has no tensor-parallel plan that qat can follow: its config's "
            "base_model_tp_plan must name linear layers. Shard it with FSDP2 alone, or give its "
            "layers torch's styles with parallelize_module"
        )
    return plan


def linear_in(module: Any) -> Any:
    """The layer under any adapter."""
    return module.get_base_layer() if hasattr(module, "get_base_layer") else module


def _add_children(plan: Plan, parent: Any, styles: dict[str, str]) -> None:
    children = {name: getattr(parent, name) for name in styles}
    linear = {
        name: _STYLES[style]
        for name, style in styles.items()
        if style in _STYLES and _can_split(children[name])
    }
    plan.layers |= {children[name]: style for name, style in linear.items() if not style.is_paired}
    paired = {children[name]: style for name, style in linear.items() if style.is_paired}
    known = {name for name, style in styles.items() if style in (_SEES_LOCAL_HEADS, _SHARED_KEY)}
    known |= {*linear, *(_BEFORE_LATENT_HEADS if _SHARED_KEY in styles.values() else ())}
    # Any other parameter may see only this rank's heads, and so get a part of its gradient.
    has_others = any(name.partition(".")[0] not in known for name, _ in parent.named_parameters())
    if has_others or {style.dim for style in paired.values()} != {0, 1}:
        return
    plan.layers |= paired
    if len(siblings := [layer for layer, style in paired.items() if style.dim == 0]) > 1:
        plan.siblings[parent] = siblings
    if hasattr(parent, "head_dim") or "attention" in type(parent).__name__.lower():
        plan.attention.append(parent)
    for name, style in styles.items():
        if style == _SEES_LOCAL_HEADS:
            plan.of_local_heads.update(children[name].modules())
        elif style == _SHARED_KEY:
            plan.shared_keys[children[name]] = parent


def _can_split(module: Any) -> bool:
    layer = linear_in(module)
    if not isinstance(layer, nn.Linear):
        return False
    # Any parameter but these, as of DoRA, would have to be split in a way of its own.
    names = (name.removeprefix("base_layer.") for name, _ in module.named_parameters())
    return all(
        name in ("weight", "bias") or name.startswith(("lora_A.", "lora_B.")) for name in names
    )


def _modules_at(module: Any, path: list[str]) -> Iterator[nn.Module]:
    if not isinstance(module, nn.Module):
        return
    if not path:
        yield module
        return
    for child in module.children() if path[0] == "*" else [getattr(module, path[0], None)]:
        yield from _modules_at(child, path[1:])
