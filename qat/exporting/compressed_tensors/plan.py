"""Each layer's scheme and names, and what each runtime will do with it. No weight is read."""

from dataclasses import dataclass
from typing import Any

from qat.exporting.compressed_tensors.checkpoint import Checkpoint
from qat.exporting.compressed_tensors.schemes import input_widths, scheme_of
from qat.exporting.compressed_tensors.targets import BLOCK_ROWS, Target, refusal
from qat.exporting.compressed_tensors.verdicts import Verdict, check_verdicts, verdicts_on
from qat.layers.base import quantized_layers
from qat.layers.huggingface.conv1d import TransposedLinearLayer
from qat.layers.huggingface.experts import ExpertsLayer
from qat.layers.huggingface.kv_cache import KV_CACHE_SPECS, QuantKVCache
from qat.layers.linear import LinearLayer
from qat.model import families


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
        verdicts: For each runtime, what becomes of each layer.
    """

    model: Any
    runtime: str | None
    checkpoint: Checkpoint
    targets: dict[str, Target]
    cached: list[str]
    fused: list[list[str]]
    verdicts: dict[str, list[Verdict]]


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
    cached = _cached(model)
    verdicts = verdicts_on(model, targets, cached, fused)
    check_verdicts(verdicts, runtime)
    return Plan(model, runtime, checkpoint, targets, cached, fused, verdicts)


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
    if layer.has_gate and target.cuts_a_block(rows := target.rows // 2):
        raise ValueError(
            f"the files hold gate and up apart, and their {rows} rows would cut a block of "
            f"{BLOCK_ROWS}; give it fp8_row with a rule"
        )
    return target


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
        if len({targets[name].casts if name in targets else None for name in group}) > 1:
            raise ValueError(
                f"runtimes fuse {', '.join(group)} into one matrix; give them one spec, or use "
                "format='packed'"
            )
        if len({spec.input.amax for spec in specs if spec and spec.input}) > 1:
            raise ValueError(
                f"runtimes fuse {group[0]} with its siblings; give their inputs one amax"
            )
    return [group for group in groups if group[0] in targets]
