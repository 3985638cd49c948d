"""Each layer's scheme and names, and what each runtime will do with it. No weight is read."""

import re
from dataclasses import dataclass
from typing import Any, NamedTuple

from qat.exporting import runtimes
from qat.exporting.compressed_tensors.checkpoint import Checkpoint
from qat.exporting.compressed_tensors.schemes import Scheme, input_widths, scheme_of
from qat.exporting.runtimes import Behaviour
from qat.exporting.state import meta_copy
from qat.layers.base import quantized_layers
from qat.layers.huggingface.conv1d import TransposedLinearLayer
from qat.layers.huggingface.experts import ExpertsLayer
from qat.layers.huggingface.kv_cache import KV_CACHE_SPECS, QuantKVCache
from qat.layers.linear import LinearLayer
from qat.model import families

_BLOCK_ROWS = 128


class Target(NamedTuple):
    """One quantized layer.

    Attributes:
        layer: The layer.
        scheme: Its casts.
        names: For each parameter and expert, the linear layers that the files divide it into.
    """

    layer: Any
    scheme: Scheme
    names: dict[tuple[str, int], list[str]]

    @property
    def kind(self) -> str:
        """As in the table of runtimes."""
        return "experts" if isinstance(self.layer, ExpertsLayer) else "linear"


@dataclass(frozen=True)
class Plan:
    """An export that passed every check on its layers.

    Attributes:
        model: The prepared model.
        runtime: As in `qat.export`.
        checkpoint: Its names and config.
        targets: Its quantized layers, by name.
        cached: The names of the attention layers that cast their keys and values.
        fused: The names of the layers in each group that vLLM fuses, if it may serve the export.
        behaviours: For each runtime and layer, what becomes of it.
    """

    model: Any
    runtime: str | None
    checkpoint: Checkpoint
    targets: dict[str, Target]
    cached: list[str]
    fused: list[list[str]]
    behaviours: dict[str, dict[str, Behaviour]]


def plan_export(model: Any, runtime: str | None) -> Plan:
    """Raise ValueError unless `runtime`, or with None any runtime, serves the model rightly."""
    pretrained = families.pretrained_models(model)
    if not pretrained or pretrained[0] is not model:
        raise ValueError(
            "compressed-tensors holds a Hugging Face model; pass that itself, or use "
            "format='onnx' or format='packed'"
        )
    layers = {
        name: layer
        for name, layer in quantized_layers(model).items()
        if layer.quantizing and not isinstance(layer, QuantKVCache)
    }
    checkpoint = Checkpoint(model, unties_head=model.get_output_embeddings() in layers.values())
    targets = {}
    for name, layer in layers.items():
        try:
            targets[name] = _target(name, layer, checkpoint)
        except ValueError as error:
            raise refusal(name, str(error)) from None
    fused = [] if runtime == "transformers" else _fused(model, targets)
    behaviours = {
        "vllm": _in_vllm(model, targets, fused),
        "transformers": _in_transformers(model, targets),
    }
    _check_behaviours(behaviours, targets, runtime)
    return Plan(model, runtime, checkpoint, targets, _cached(model), fused, behaviours)


def refusal(name: str, reason: str) -> ValueError:
    """The error for a layer that cannot be exported."""
    return ValueError(
        f"cannot export {name} as compressed-tensors: {reason}, or use format='packed'"
    )


def expert_names(name: str, layer: Any, checkpoint: Checkpoint) -> dict[tuple[str, int], list[str]]:
    """As `Target.names`, for stacked experts."""
    parameters = ("gate_up_proj" if hasattr(layer, "gate_up_proj") else "up_proj"), "down_proj"
    return {
        (parameter, expert): names
        for parameter in parameters
        for expert, names in enumerate(checkpoint.expert_names(name, parameter))
    }


def _target(name: str, layer: Any, checkpoint: Checkpoint) -> Target:
    if not isinstance(layer, LinearLayer | ExpertsLayer) or isinstance(
        layer, TransposedLinearLayer
    ):
        raise ValueError(
            f"runtimes load Linear layers and experts only, not {type(layer).__name__}; leave it "
            "in float with a rule"
        )
    if layer.quantizers.weights_are_precast:
        raise ValueError("qat.load keeps its values, not its codes; export the trained model")
    own = dict(layer.named_parameters(recurse=False))
    if not layer.weight_parts() or any(part.name not in own for part in layer.weight_parts()):
        raise ValueError("its weight is parametrized or pruned; make that permanent first")
    (scheme,) = {scheme_of(layer.spec, width) for width in input_widths(layer)}
    if isinstance(layer, LinearLayer):
        return Target(layer, scheme, {("weight", 0): [checkpoint.linear_name(name)]})
    if getattr(layer, "has_bias", False) or not getattr(layer, "is_concatenated", True):
        raise ValueError(
            "runtimes load no quantized experts that have biases or interleave gate and up; leave "
            "them in float with a rule"
        )
    target = Target(layer, scheme, expert_names(name, layer, checkpoint))
    if _has_tiles(target) and layer.has_gate and (rows := _rows(target) // 2) % _BLOCK_ROWS:
        raise ValueError(
            f"the files hold gate and up apart, and their {rows} rows would cut a block of "
            f"{_BLOCK_ROWS}; give it fp8_row with a rule"
        )
    return target


def _has_tiles(target: Target) -> bool:
    return target.scheme.weight.startswith("fp8_block")


def _rows(target: Target) -> int:
    part = target.layer.weight_parts()[0]
    return len(part.matrix(meta_copy(getattr(target.layer, part.name))))


def _cached(model: Any) -> list[str]:
    caches = {n: x for n, x in model.named_modules() if isinstance(x, QuantKVCache)}
    if not any(cache.quantizing for cache in caches.values()):
        return []
    for name, cache in caches.items():
        if not cache.quantizing or cache.spec != KV_CACHE_SPECS["fp8"]:
            raise refusal(name, "a server has one format for its whole cache; use kv_cache='fp8'")
    return [name.rpartition(".")[0] for name in caches]


def _fused(model: Any, targets: dict[str, Target]) -> list[list[str]]:
    names = {module: name for name, module in model.named_modules()}
    groups = [[names[layer] for layer in group] for group in families.fused_groups(model)]
    for group in groups:
        specs = [targets[name].layer.spec if name in targets else None for name in group]
        if len({targets[name].scheme if name in targets else None for name in group}) > 1:
            raise ValueError(
                f"runtimes fuse {', '.join(group)} into one matrix; give them one spec, or use "
                "format='packed'"
            )
        if len({spec.input.amax for spec in specs if spec and spec.input}) > 1:
            raise ValueError(
                f"runtimes fuse {group[0]} with its siblings; give their inputs one amax"
            )
    return [group for group in groups if group[0] in targets]


def _in_vllm(
    model: Any, targets: dict[str, Target], fused: list[list[str]]
) -> dict[str, Behaviour]:
    found = {name: runtimes.behaviour("vllm", x.kind, *x.scheme) for name, x in targets.items()}
    for pattern, row in runtimes.VLLM_LAYERS.items():
        for name, target in targets.items():
            is_named = re.fullmatch(pattern, f"{model.config.model_type}:{name}")
            if is_named and row.covers(target.kind, *target.scheme):
                found[name] = _unless_worse(found[name], row.outcome, row.does)
    for name in (name for group in fused for name in group[:-1]):
        if _has_tiles(targets[name]) and (rows := _rows(targets[name])) % _BLOCK_ROWS:
            does = f"fuses this layer with the next, and its {rows} outputs would cut a block"
            found[name] = _unless_worse(found[name], "fails", does)
    return found


def _in_transformers(model: Any, targets: dict[str, Target]) -> dict[str, Behaviour]:
    kind = (
        "linear" if model.config.get_text_config().model_type in runtimes.UNSTACKED else "experts"
    )
    found = {
        name: runtimes.behaviour("transformers", x.kind if x.kind == "linear" else kind, *x.scheme)
        for name, x in targets.items()
    }
    experts = {name: x.scheme.weight for name, x in targets.items() if x.kind == kind == "experts"}
    if len(set(experts.values())) > 1:
        does = "decodes all experts by one scheme, and this model's differ"
        found |= {name: _unless_worse(found[name], "changed", does) for name in experts}
    return found


def _unless_worse(row: Behaviour, outcome: runtimes.Outcome, does: str) -> Behaviour:
    return row if row.outcome == "changed" else row._replace(outcome=outcome, does=does)


def _check_behaviours(
    behaviours: dict[str, dict[str, Behaviour]], targets: dict[str, Target], runtime: str | None
) -> None:
    serving = [
        name
        for name, rows in behaviours.items()
        if all(x.outcome == "served" for x in rows.values())
    ]
    barred: dict[str, tuple[str, ...]]
    if runtime is not None:
        barred = {runtime: ("float_inputs", "changed", "fails")}
    else:
        # vLLM may fail, which its README then says; the model's own class may not.
        unserved = () if serving else ("fails",)
        barred = {"vllm": ("changed", *unserved), "transformers": ("changed", "fails")}
    for which, outcomes in barred.items():
        for name, row in behaviours[which].items():
            if row.outcome in outcomes:
                other = f"pass runtime={serving[0]!r}, or " if serving else ""
                raise refusal(
                    name,
                    f"it has {targets[name].scheme}, and {runtimes.VERSIONS[which]} {row.does}; "
                    f"{other}give it another spec or None with a rule",
                )
