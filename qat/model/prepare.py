"""Converting a model's layers in place, switching them off, and giving the plain ones back."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TypeVar

from torch import nn
from torch.nn.modules.lazy import LazyModuleMixin

from qat.distributed.amax import sync_after_forward
from qat.layers.base import QuantLayer, drop_hook
from qat.layers.huggingface.attention import ATTENTION, QuantAttentionProducts
from qat.layers.huggingface.lora import MergedLora
from qat.layers.linear import LinearLayer
from qat.model import families, recompute_guard
from qat.model.registry import is_registered, replacement_for, why_unsupported
from qat.model.swap import check_swappable, combined, float_class, swap
from qat.rules import Rules, RulesLike, as_rules, covered_modules
from qat.spec import Spec, SpecLike, as_spec

Model = TypeVar("Model", bound=nn.Module)

# On a module that `prepare` chose to leave in float: why.
FLOAT_REASON = "_qat_float_reason"
# On an encoder whose nested tensors, which cannot be cast, have been turned off.
_WAS_NESTED = "_qat_was_nested"


@dataclass
class _Plan:
    """All that `prepare` will do, worked out before it changes anything."""

    layers: dict[nn.Module, tuple[type[QuantLayer], Spec]] = field(default_factory=dict)
    adapters: list[nn.Module] = field(default_factory=list)
    attention: dict[nn.Module, Spec] = field(default_factory=dict)
    reasons: dict[nn.Module, str] = field(default_factory=dict)


def prepare(
    model: Model, spec: SpecLike, rules: RulesLike = None, *, attention: SpecLike = None
) -> Model:
    """Convert every supported layer of `model` in place, and return the model.

    Parameters, ties, hooks and optimizers all survive. Calling it again replaces the specs.
    After an error, the model is as it was.

    Args:
        model: Any module.
        spec: A `Spec` or a preset's name, for the layers that no rule matches.
        rules: Maps `fnmatch` patterns over module names to a spec, or to None for float. The
            first match wins, and a pattern that matches a container covers what it holds.
        attention: A spec for the two attention products of a Hugging Face model.
    """
    check_model(model)
    specs = [
        None if s is None else as_spec(s, name)
        for name, s in (("spec", spec), ("attention", attention))
    ]
    return _carry_out(_plan(model, specs[0], as_rules(rules), specs[1]), model)


def convert_exactly(model: Model, specs: Mapping[str, Spec]) -> Model:
    """Convert the layers with these names, and no others."""
    plan = _Plan()
    for name, spec in specs.items():
        parent, _, last = name.rpartition(".")
        if last == ATTENTION:
            plan.attention[model.get_submodule(parent)] = spec
            continue
        module = model.get_submodule(name)
        _plan_layer(plan, module, spec)
        if module not in plan.layers:
            raise ValueError(
                f"{name or 'the model'} cannot be converted: {why_unsupported(module)}"
            )
    plan.reasons = {m: "in float when exported" for m in model.modules() if m not in plan.layers}
    return _carry_out(plan, model)


def _carry_out(plan: _Plan, model: Model) -> Model:
    _undo(model, keep={*plan.layers, *plan.attention})
    for module, (cls, layer_spec) in plan.layers.items():
        swap(module, cls)
        module.spec = layer_spec  # type: ignore[assignment]
    for module in plan.adapters:
        swap(module, combined(MergedLora, float_class(module)))
    for module, layer_spec in plan.attention.items():
        families.quantize_attention(module, layer_spec)
    for module, reason in plan.reasons.items():
        vars(module)[FLOAT_REASON] = reason
    _share_weight_amax(model)
    _avoid_nested_tensors(model)
    if any(layer.amax_records for layer in quant_layers(model).values()):
        model.register_forward_hook(sync_after_forward)
    return model


def restore(model: Model) -> Model:
    """Give every converted layer its plain class back, in place, and return the model."""
    check_model(model)
    _undo(model, keep=set())
    return model


@contextmanager
def disabled(model: Model) -> Iterator[Model]:
    """Run `model` in float within the block.

    A checkpointed pass runs again in its backward pass, so that must be in the block too.
    """
    states = {layer: layer.enabled for layer in quant_layers(model).values()}
    try:
        for layer in states:
            layer.enabled = False
        with recompute_guard.recording(layer for layer in states if states[layer]):
            yield model
    finally:
        for layer, enabled in states.items():
            layer.enabled = enabled


def check_model(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module; got {type(model).__name__}")


def quant_layers(model: nn.Module) -> dict[str, QuantLayer]:
    """The converted layers, by name."""
    check_model(model)
    return {
        name: module for name, module in model.named_modules() if isinstance(module, QuantLayer)
    }


def _plan(model: nn.Module, spec: Spec | None, rules: Rules, attention: Spec | None) -> _Plan:
    plan, covered = _Plan(), covered_modules(model, rules)
    by_default = families.float_by_default(model)
    pattern: str | None
    for pattern, modules in covered.items():
        if rules[pattern] is not None and not any(map(replacement_for, modules)):
            raise ValueError(
                f"the pattern {pattern!r} in rules matches no layer that can be converted"
            )

    for name, module in model.named_modules():
        pattern = next((pattern for pattern, modules in covered.items() if module in modules), None)
        if module in plan.reasons or isinstance(module, QuantAttentionProducts):
            continue
        if pattern is not None and rules[pattern] is None:
            plan.reasons[module] = f"rule {pattern!r}"
        elif pattern is None and module in by_default:
            plan.reasons[module] = f"{by_default[module]}, in float unless a rule matches it"
        elif (chosen := spec if pattern is None else rules[pattern]) is None:
            plan.reasons[module] = "no rule matches it"
        else:
            with _blaming(name):
                _plan_layer(plan, module, chosen)
        if families.is_lora(module):
            adapters = [m for child in (module.lora_A, module.lora_B) for m in child.modules()]
            plan.reasons |= dict.fromkeys(adapters, "LoRA adapter, merged into its base layer")
    _plan_parents(plan, model)

    if attention is not None:
        layers = families.attention_layers(model)
        if not layers:
            raise ValueError(
                "attention= needs a Hugging Face model that uses the AttentionInterface"
            )
        in_float = {m for m in layers if plan.reasons.get(m, "").startswith("rule")}
        plan.attention = {layer: attention for layer in layers if layer not in in_float}
    if not (plan.layers or plan.attention):
        weighted = [m for m in model.modules() if list(m.parameters(recurse=False))]
        reasons = {
            f"{type(m).__name__}: {plan.reasons.get(m) or why_unsupported(m)}" for m in weighted
        }
        found = " | ".join(sorted(reasons)[:5]) or "it has no weights"
        raise ValueError(f"{type(model).__name__} has no layer to convert ({found})")
    return plan


def _plan_layer(plan: _Plan, module: nn.Module, spec: Spec) -> None:
    if isinstance(module, LazyModuleMixin):
        raise ValueError(
            "it is lazy, and changes class when first run; run one batch through it first"
        )
    if (cls := replacement_for(module)) is not None:
        check_swappable(module)
        plan.layers[module] = cls, cls.usable_spec(module, spec)


def _plan_parents(plan: _Plan, model: nn.Module) -> None:
    """Convert the modules that would otherwise go round a converted child."""
    for name, module in model.named_modules():
        with _blaming(name):
            if families.is_adapter(module) and module.base_layer in plan.layers:
                if not families.is_lora(module):
                    raise ValueError("only LoRA on a linear layer can be merged before the cast")
                MergedLora.check(module)
                check_swappable(module)
                plan.adapters.append(module)
            elif isinstance(module, nn.MultiheadAttention) and module not in plan.layers:
                if module.out_proj in plan.layers:
                    _plan_layer(plan, module, Spec())
                if module.out_proj in plan.layers and module not in plan.layers:
                    del plan.layers[module.out_proj]


@contextmanager
def _blaming(name: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        advice = f" (or leave it in float with rules={{{name!r}: None}})" if name else ""
        raise ValueError(f"cannot convert {name or 'the model'}: {error}{advice}") from None


def _undo(model: nn.Module, keep: set[nn.Module]) -> None:
    """Take back what `prepare` did, but leave the layers in `keep` their stored amax."""
    for module in list(model.modules()):
        state = vars(module)
        state.pop(FLOAT_REASON, None)
        state.pop("amax_peers", None)
        if state.pop(_WAS_NESTED, False):
            state["use_nested_tensor"] = True
        drop_hook(module._forward_hooks, sync_after_forward)
        if hasattr(module, ATTENTION):
            families.release_attention(module)
        if module in keep or isinstance(module, QuantAttentionProducts):
            continue
        if hasattr(module, ATTENTION):
            delattr(module, ATTENTION)
        if isinstance(module, QuantLayer):
            module.spec = None
            for name in module._settings:
                state.pop(name, None)
        if isinstance(module, MergedLora) or (
            isinstance(module, QuantLayer) and is_registered(module)
        ):
            swap(module, float_class(module))


def _share_weight_amax(model: nn.Module) -> None:
    for parent, names in families.fused_names(model):
        children = {name: getattr(parent, name) for name in names}
        layers = {name: getattr(child, "base_layer", child) for name, child in children.items()}
        sharing = {
            name: x
            for name, x in layers.items()
            if isinstance(x, LinearLayer) and x.shares_weight_amax
        }
        for layer in sharing.values() if len(sharing) > 1 else ():
            layer.amax_peers = tuple((parent, name) for name in sharing)


def _avoid_nested_tensors(model: nn.Module) -> None:
    for module in model.modules():
        if (
            isinstance(module, nn.TransformerEncoder)
            and module.use_nested_tensor
            and quant_layers(module)
        ):
            module.use_nested_tensor, vars(module)[_WAS_NESTED] = False, True
