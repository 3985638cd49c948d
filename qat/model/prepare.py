"""Converting a model's layers in place, and giving the plain ones back."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from torch import nn
from torch.nn.modules.lazy import LazyModuleMixin

from qat._utils import compat
from qat.layers.base import QuantLayer, check_model, clear_quantization, quantized_layers
from qat.layers.huggingface import attention as hf_attention
from qat.layers.huggingface.attention import ATTENTION, QuantAttentionProducts
from qat.layers.huggingface.kv_cache import (
    KV_CACHE,
    KV_CACHE_SPECS,
    QuantKVCache,
    cache_argument,
    kv_cache_format,
    quantize_kv_cache,
    release_kv_cache,
)
from qat.layers.huggingface.lora import MergedLora
from qat.layers.linear import LinearLayer
from qat.layers.parent_pass import ParentPass
from qat.layers.siblings import FusedSiblings
from qat.layers.split_rules import check_existing_splits, check_not_split_by_transformers
from qat.model import adapters, bypass_guard, defaults, families, saved
from qat.model.kv_cache import cached_layers
from qat.model.modes import Model
from qat.model.registry import FLOAT_REASON, is_registered, replacement_for, why_unsupported
from qat.model.swap import check_swappable, float_class, swap, unwrapped
from qat.ops.amax_sync import sync_after_forward
from qat.rules import Rules, RulesLike, as_rules, covered_modules
from qat.spec import Spec, SpecLike, as_spec

# On an encoder whose nested tensors, which cannot be cast, have been turned off.
_WAS_NESTED = "_qat_was_nested"
# On a module with children that runtimes fuse: each group of them.
_SIBLINGS = "_qat_siblings"
# On a module whose children may share an input or a scale: what follows its passes.
_PASS = "_qat_pass"
# The layers that take no other's place, but are added to an attention layer.
_ADDED = (QuantAttentionProducts, QuantKVCache)


@dataclass
class _Plan:
    """All that `prepare` will do, worked out before it changes anything."""

    layers: dict[nn.Module, tuple[type[QuantLayer], Spec]] = field(default_factory=dict)
    adapters: dict[nn.Module, nn.Module] = field(default_factory=dict)  # each with its parent
    attention: dict[nn.Module, Spec] = field(default_factory=dict)
    kv_caches: dict[nn.Module, Spec] = field(default_factory=dict)
    reasons: dict[nn.Module, str] = field(default_factory=dict)


def prepare(
    model: Model,
    spec: SpecLike = None,
    rules: RulesLike = None,
    *,
    attention: SpecLike = None,
    kv_cache: str | None = None,
) -> Model:
    """Convert every supported layer of `model` in place, and return the model.

    Parameters, ties, hooks and optimizers all survive. Calling it again replaces the specs.
    After an error, the model is as it was.

    `save_pretrained` keeps a prepared model's specs and stored amax. A model that is loaded from
    such a checkpoint gets its amax back here, and with no other argument, its specs too.

    Args:
        model: Any module.
        spec: A `Spec` or a preset's name, for the layers that no rule matches.
        rules: Maps `fnmatch` patterns over module names to a spec, or to None for float. The
            first match wins, and a pattern that matches a container covers what it holds.
        attention: A spec for the two attention products of a Hugging Face model.
        kv_cache: "fp8" casts the keys and values of a Hugging Face decoder as a server's cache
            stores them: in e4m3fn, under one stored scale for each in every attention layer.

    Returns:
        The model.

    Raises:
        ValueError: A pattern matches nothing, a layer cannot follow its spec, the model's cache
            holds more than keys and values, or there is nothing to convert; or no spec is given,
            and the model's checkpoint has none.
        TypeError: An argument has the wrong type.

    Example:
        >>> model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.Linear(64, 8))
        >>> model = qat.prepare(model, "mxfp4", rules={"1": "mxfp8"})
        >>> [str(layer.spec.weight) for layer in model]
        ['mxfp4', 'mxfp8']
    """
    check_model(model)
    families.check_decoded(model)
    check_not_split_by_transformers(model)
    default = None if spec is None else as_spec(spec)
    for_attention = None if attention is None else as_spec(attention, "attention")
    rules, kv_cache, records = as_rules(rules), kv_cache_format(kv_cache), saved.records(model)
    if default is None and for_attention is None and kv_cache is None and not rules:
        plan = _plan_as_saved(model, records)
    else:
        plan = _plan(model, default, rules, for_attention, kv_cache)
    _carry_out(plan, model)
    for pretrained, record in records.items():
        record.fill(pretrained)
    return model


def convert_exactly(model: Model, specs: Mapping[str, Spec]) -> Model:
    """Convert the layers with these names, and no others."""
    check_not_split_by_transformers(model)
    plan = _Plan()
    for name, spec in specs.items():
        module = model.get_submodule(saved.owner_name(name))
        _plan_exactly(plan, module, name, spec)
    plan.reasons = {m: "in float when exported" for m in model.modules() if m not in plan.layers}
    return _carry_out(plan, model)


def _carry_out(plan: _Plan, model: Model) -> Model:
    specs = {module: layer_spec for module, (_, layer_spec) in plan.layers.items()}
    check_existing_splits(model, specs, plan.attention)
    _undo(model, plan)
    for module, (cls, layer_spec) in plan.layers.items():
        swap(module, cls)
        module.spec = layer_spec  # type: ignore[assignment]
    for wrapper, parent in plan.adapters.items():
        adapters.link(wrapper, parent)
    for module, layer_spec in plan.attention.items():
        hf_attention.quantize_attention(module, layer_spec)
    for module, layer_spec in plan.kv_caches.items():
        quantize_kv_cache(module, layer_spec)
    for module, reason in plan.reasons.items():
        vars(module)[FLOAT_REASON] = reason
    _link_siblings(model)
    _link_shared_inputs(model)
    _avoid_nested_tensors(model)
    if any(layer.amax_buffers for layer in quantized_layers(model).values()):
        unwrapped(model).register_forward_hook(sync_after_forward)
    bypass_guard.arm(unwrapped(model))
    saved.forget(model)
    return model


def restore(model: Model) -> Model:
    """Give every converted layer its plain class back, in place. Each stored amax is dropped.

    Args:
        model: Any module.

    Returns:
        The model.

    Raises:
        TypeError: `model` is not a module.

    Example:
        >>> qat.restore(qat.prepare(torch.nn.Linear(32, 8), "mxfp4"))
        Linear(in_features=32, out_features=8, bias=True)
    """
    check_model(model)
    _undo(model, _Plan())
    return model


def _plan(
    model: nn.Module, spec: Spec | None, rules: Rules, attention: Spec | None, kv_cache: str | None
) -> _Plan:
    plan, covered = _Plan(), covered_modules(model, rules)
    by_default = defaults.float_by_default(model)
    pattern: str | None
    for pattern, modules in covered.items():
        if rules[pattern] is not None and not any(map(replacement_for, modules)):
            raise ValueError(
                f"the pattern {pattern!r} in rules matches no layer that can be converted"
            )

    for name, module in model.named_modules():
        pattern = next((pattern for pattern, modules in covered.items() if module in modules), None)
        if module in plan.reasons or isinstance(module, _ADDED):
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
        plan.reasons |= dict.fromkeys(adapters.adapter_layers(module), adapters.ADAPTER_REASON)
    _plan_parents(plan, model)

    in_float = {module for module, reason in plan.reasons.items() if reason.startswith("rule")}
    if attention is not None:
        layers = hf_attention.attention_layers(model)
        if not layers:
            raise ValueError(
                "attention= needs a Hugging Face model that uses the AttentionInterface"
            )
        plan.attention = {layer: attention for layer in layers if layer not in in_float}
    if kv_cache is not None:
        plan.kv_caches = dict.fromkeys(cached_layers(model, in_float), KV_CACHE_SPECS[kv_cache])
    if not (plan.layers or plan.attention or plan.kv_caches):
        weighted = [m for m in model.modules() if list(m.parameters(recurse=False))]
        reasons = {
            f"{type(m).__name__}: {plan.reasons.get(m) or why_unsupported(m)}" for m in weighted
        }
        found = " | ".join(sorted(reasons)[:5]) or "it has no weights"
        raise ValueError(f"{type(model).__name__} has no layer to convert ({found})")
    return plan


def _plan_as_saved(model: nn.Module, records: dict[Any, saved.Record]) -> _Plan:
    if not records:
        raise ValueError(
            f"this {type(model).__name__} is prepared already, or was not loaded from a checkpoint "
            "of a prepared model, so qat.prepare needs a spec or rules"
        )
    plan = _Plan()
    for pretrained, record in records.items():
        for module, name, spec in record.specs_in(pretrained):
            _plan_exactly(plan, module, name, spec)
    plan.reasons = {m: "in float when saved" for m in model.modules() if m not in plan.layers}
    _plan_parents(plan, model)
    return plan


def _plan_exactly(plan: _Plan, module: nn.Module, name: str, spec: Spec) -> None:
    """Convert `module`, or give it the added layer in which `name` ends."""
    if name.rpartition(".")[2] == ATTENTION:
        plan.attention[module] = spec
        return
    if name.rpartition(".")[2] == KV_CACHE:
        if cache_argument(module) is None:
            raise ValueError(f"{saved.owner_name(name)} has no KV cache to quantize")
        plan.kv_caches[module] = spec
        return
    _plan_layer(plan, module, spec)
    if module not in plan.layers:
        raise ValueError(f"{name or 'the model'} cannot be converted: {why_unsupported(module)}")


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
            if families.is_adapter(module) and (layer := module.get_base_layer()) in plan.layers:
                adapters.check_mergeable(module, plan.layers[layer][0])
                plan.adapters[module] = adapters.parent_of(model, name)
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


def _undo(model: nn.Module, plan: _Plan) -> None:
    """Take back what `prepare` did, but leave the layers in `plan` their stored amax."""
    for module in list(model.modules()):
        state = vars(module)
        state.pop(FLOAT_REASON, None)
        for siblings in state.pop(_SIBLINGS, ()):
            siblings.detach()
        if _PASS in state:
            state.pop(_PASS).detach(module)
        state.pop("parent_pass", None)
        if state.pop(_WAS_NESTED, False):
            state["use_nested_tensor"] = True
        compat.remove_hook(module, sync_after_forward)
        bypass_guard.disarm(module)
        if hasattr(module, ATTENTION):
            hf_attention.release_attention(module)
            if module not in plan.attention:
                delattr(module, ATTENTION)
        if KV_CACHE in dict(module.named_children()) and module not in plan.kv_caches:
            release_kv_cache(module)
        if module in plan.layers or isinstance(module, _ADDED):
            continue
        if isinstance(module, MergedLora):
            state.pop("lora_link", None)
            swap(module, float_class(module))
        elif isinstance(module, QuantLayer):
            clear_quantization(module)
            if is_registered(module):
                swap(module, float_class(module))


def _link_siblings(model: nn.Module) -> None:
    """Link fused siblings whatever their specs are, as a layer can get another one later."""
    for parent, names in families.fused_names(model):
        siblings = FusedSiblings(parent, names, _pass_of(parent))
        siblings.attach()
        vars(parent).setdefault(_SIBLINGS, []).append(siblings)


def _link_shared_inputs(model: nn.Module) -> None:
    """Let linear children of one width share their casts, whenever they are given one tensor."""
    for parent in model.modules():
        if isinstance(parent, nn.Sequential | nn.ModuleList | nn.ModuleDict):
            continue
        by_width = defaultdict(list)
        for child in parent.children():
            # A child with one converted layer may be a wrapper, as of LoRA or of checkpointing.
            inner = list(quantized_layers(child).values())
            if len(inner) == 1 and isinstance(layer := inner[0], LinearLayer):
                by_width[layer.input_width].append(layer)
        for layers in by_width.values():
            for layer in layers if len(layers) > 1 else ():
                layer.parent_pass = _pass_of(parent)


def _pass_of(parent: nn.Module) -> ParentPass:
    if _PASS not in vars(parent):
        vars(parent)[_PASS] = ParentPass()
        vars(parent)[_PASS].attach(parent)
    return vars(parent)[_PASS]


def _avoid_nested_tensors(model: nn.Module) -> None:
    for module in model.modules():
        if (
            isinstance(module, nn.TransformerEncoder)
            and module.use_nested_tensor
            and quantized_layers(module)
        ):
            module.use_nested_tensor, vars(module)[_WAS_NESTED] = False, True
