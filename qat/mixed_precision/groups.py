"""The layers that a search chooses for, and the formats that each can be exported in."""

from collections.abc import Sequence

from torch import nn

from qat.exporting import format_for, scheme_of, spec_for_runtime, supports_layer
from qat.layers.base import QuantLayer, quantized_layers
from qat.mixed_precision.assignment import Group, Option, Rule, rules_of, uniform_choice
from qat.model.bits import FLOAT_BITS, layer_size
from qat.model.families import fused_groups, pretrained_models
from qat.model.prepare import prepare
from qat.model.snapshot import borrowed
from qat.rules import Rules, RulesLike, as_rules
from qat.spec import Spec, SpecLike, as_spec


def uniform_rules(
    model: nn.Module,
    spec: SpecLike,
    rules: RulesLike = None,
    *,
    runtime: str | None = None,
    export_format: str | None = None,
) -> dict[str, Rule]:
    """Give one format to each layer that can be exported in it, as `search` does for a baseline.

    Args:
        model: Any module. It need not hold weights, and is left as it was.
        spec: The format.
        rules: As in `search`.
        runtime: As in `search`.
        export_format: As in `search`.

    Returns:
        `rules`, then a rule for each other layer that `qat.prepare` converts: the format, or None.
    """
    given, rule = as_rules(rules), served_rule(spec, runtime)
    with borrowed(model):
        groups = groups_of(model, [rule], given, format_for(export_format, runtime))
    return {**given, **rules_of(groups, uniform_choice(groups, rule))}


def served_rule(given: SpecLike, runtime: str | None) -> str | Spec:
    """A format with the runtime's scale rules. A preset keeps its name if they change nothing."""
    if (spec := as_spec(given, "formats")).weight is None:
        raise ValueError(f"each of formats must cast the weight; got {given!r}")
    served = spec if runtime is None else spec_for_runtime(spec, runtime)
    return given if isinstance(given, str) and served == spec else served


def outermost_layers(model: nn.Module) -> dict[str, QuantLayer]:
    """The converted layers that have weights. Attention's output projection counts with it."""
    layers = {n: x for n, x in quantized_layers(model).items() if list(x.parameters())}
    held = {inner for layer in layers.values() for inner in layer.modules() if inner is not layer}
    return {name: layer for name, layer in layers.items() if layer not in held}


def groups_of(
    model: nn.Module, formats: Sequence[str | Spec], given: Rules, export_format: str
) -> list[Group]:
    """The layers that no rule matches, with their options. The model is left prepared."""
    is_limited = export_format == "compressed-tensors" and bool(pretrained_models(model))
    groups: list[Group] = []
    for rule in formats:
        spec = as_spec(rule)
        if is_limited:
            _check_scheme(rule)
        prepare(model, spec, dict.fromkeys(given))
        groups = groups or _in_float(model)
        for group in groups:
            layers = map(model.get_submodule, group.names)
            if not is_limited or all(supports_layer(layer, spec) for layer in layers):
                group.options.append(Option(rule, _size(model, group.names)[1]))
    if not any(group.options[1:] for group in groups):
        raise ValueError(
            f"no layer of this {type(model).__name__} can be exported to {export_format} in "
            f"{', '.join(map(str, formats))}; give another runtime, or export_format='packed'"
        )
    return groups


def _check_scheme(rule: str | Spec) -> None:
    try:
        scheme_of(as_spec(rule), 0)
    except ValueError as error:
        raise ValueError(
            f"formats must be exportable, unless export_format='packed'; {rule}: {error}"
        ) from None


def _in_float(model: nn.Module) -> list[Group]:
    name_of: dict[nn.Module, str] = {x: name for name, x in outermost_layers(model).items()}
    together: dict[str, tuple[str, ...]] = {name: (name,) for name in name_of.values()}
    for siblings in fused_groups(model):
        fused = tuple(name_of[layer] for layer in siblings if layer in name_of)
        together |= dict.fromkeys(fused, fused)
    sizes = {names: _size(model, names)[0] for names in together.values()}
    return [Group(names, size, [Option(None, FLOAT_BITS * size)]) for names, size in sizes.items()]


def _size(model: nn.Module, names: Sequence[str]) -> tuple[int, int]:
    layers = [x for name in names for x in quantized_layers(model.get_submodule(name)).values()]
    # With the four bytes of its tensor's scale, NVFP4 would never quite fit in 4.5 bits.
    elements, bits = zip(*(layer_size(x, tensor_scales=False) for x in layers), strict=True)
    return sum(elements), sum(bits)
