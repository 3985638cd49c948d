"""The specs and the stored amax that a quantized checkpoint's config and scales stand for."""

import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from qat.exporting import rotation
from qat.exporting.compressed_tensors.checkpoint import Checkpoint
from qat.exporting.compressed_tensors.plan import expert_names
from qat.exporting.decoding import Decoder
from qat.layers.huggingface.experts import ExpertsLayer
from qat.layers.huggingface.kv_cache import KV_CACHE, KV_CACHE_SPECS
from qat.model.kv_cache import cached_layers
from qat.model.registry import replacement_for
from qat.model.saved import Record, name_prefix
from qat.spec import Spec
from qat_kernels import Cast

_E4M3_MAX, _E2M1_MAX = 448.0, 6.0
_SCALE_NAMES = {torch.float32: "fp32", torch.float16: "fp16", torch.bfloat16: "bf16"}
_ROTATED = Spec.preset("mxfp4_rotated").weight
_BLOCK = re.compile(r".*?\.\d+\.")


def record_of(
    model: Any, checkpoint: Checkpoint, decoder: Decoder, trained: dict[str, Spec]
) -> Record:
    """How the checkpoint quantizes `model`. ValueError if no spec does the same.

    Args:
        model: The float model that was loaded from it.
        checkpoint: Its names.
        decoder: Its tensors.
        trained: The specs in its manifest, which say more than its config can.
    """
    groups = decoder.config.get("config_groups", {}).values()
    if any(group.get("output_activations") or not group.get("weights") for group in groups):
        raise ValueError("it casts outputs or queries")
    specs, amax, found = {}, {}, set()
    for name, products in _layers(model, checkpoint):
        stored = [each for names in products.values() for each in names]
        if decoder.groups.keys().isdisjoint(stored):
            continue
        if len(each := {_spec(decoder, layer) for layer in stored}) > 1:
            raise ValueError(f"the experts in {name} have different schemes")
        specs[name] = spec = trained.get(name) or trained.get(stored[0]) or each.pop()
        if decoder.part(stored[0], rotation.LEAF) is not None:
            # It is rotated and cast again, and this scale rule gives any MXFP4 values back.
            inputs = spec.input and spec.input.replace(hadamard=rotation.SIZE)
            specs[name] = spec = Spec(inputs, _ROTATED)
        found |= set(stored)
        for role in (role for role, cast in spec.casts.items() if cast.stores_amax):
            for product, names in products.items():
                # The files hold no amax but the input's.
                known = [_input_amax(decoder, layer) for layer in names if role == "input"]
                amax[f"{name}.{product}{role}_amax"] = max(known, default=torch.zeros(()))
    blocks = {block[0] for name in found if (block := _BLOCK.match(name))}
    if lost := [name for name in decoder.groups.keys() - found if name.startswith(tuple(blocks))]:
        raise ValueError(f"transformers splits or merges {min(lost)} as it loads it")
    for name in _cached(model, decoder):
        specs[f"{name}.{KV_CACHE}"] = KV_CACHE_SPECS["fp8"]
        for x in "kv":
            scale = decoder.part(*checkpoint.key_of(f"{name}.{x}_scale").rsplit(".", 1))
            scale = torch.ones(()) if scale is None else scale.float().max()
            amax[f"{name}.{KV_CACHE}.{x}_input_amax"] = scale * _E4M3_MAX
    prefix = name_prefix(model) and f"{name_prefix(model)}."
    specs = {prefix + name: spec for name, spec in specs.items()}
    precast = frozenset(name for name, spec in specs.items() if spec.weight != _ROTATED)
    return Record(specs, {prefix + name: x for name, x in amax.items()}, precast)


def holds_experts(module: nn.Module) -> bool:
    """Whether `module` is a stack of experts."""
    return issubclass(replacement_for(module) or object, ExpertsLayer)


def _layers(model: Any, checkpoint: Checkpoint) -> Iterator[tuple[str, dict[str, list[str]]]]:
    """Each layer, with the files' names for it under the prefix of each product's buffers."""
    for name, module in model.named_modules():
        if isinstance(module, nn.Linear | nn.Embedding):
            yield name, {"": [checkpoint.key_of(f"{name}.weight").removesuffix(".weight")]}
        elif holds_experts(module) and model.config.model_type == "gpt_oss":
            yield name, {"up_": [f"{name}.gate_up_proj"], "down_": [f"{name}.down_proj"]}
        elif holds_experts(module):
            products: dict[str, list[str]] = {"up_": [], "down_": []}
            for (parameter, _), names in expert_names(name, module, checkpoint).items():
                products["down_" if parameter == "down_proj" else "up_"] += names
            yield name, products


def _spec(decoder: Decoder, name: str) -> Spec:
    if (group := decoder.groups.get(name)) is None:
        return Spec()
    if decoder.config["quant_method"] == "mxfp4":
        return Spec.preset("mxfp4_weights")
    scales: Any = decoder.part(name, "weight_scale", "weight_scale_inv")
    weight, inputs = _cast(group["weights"]), group.get("input_activations")
    if group["weights"]["type"] == "int" and isinstance(weight.block, int):
        weight = weight.replace(scale=_SCALE_NAMES.get(scales.dtype, "fp32"))
    if decoder.part(name, "weight_g_idx") is not None:
        raise ValueError("its groups are reordered (weight_g_idx)")
    if inputs is None:
        return Spec(weight=weight)
    cast = _cast(inputs)
    if inputs.get("dynamic") is not True and not cast.has_tensor_scale:
        raise ValueError(f"its inputs have static scales by {inputs['strategy']}")
    return Spec(cast if inputs.get("dynamic") is True else cast.replace(amax="running"), weight)


def _cast(arguments: dict[str, Any]) -> Cast:
    if not arguments.get("symmetric", True):
        raise ValueError("it has zero points")
    bits, strategy, run = arguments["num_bits"], arguments["strategy"], arguments.get("group_size")
    is_float = arguments["type"] == "float"
    if strategy == "tensor_group":
        return Cast.preset("nvfp4", block=run)
    if is_float and strategy == "group" and run == 32:
        return Cast.preset(f"mxfp{bits}")
    block = {"tensor": "tensor", "channel": "row", "token": "row", "group": run}.get(strategy)
    return Cast(
        "e4m3fn" if is_float else f"int{bits}", block or tuple(arguments["block_structure"])
    )


def _input_amax(decoder: Decoder, name: str) -> Tensor:
    if (divisor := decoder.part(name, "input_global_scale")) is not None:
        return _E4M3_MAX * _E2M1_MAX / divisor.float().min()
    if (scale := decoder.part(name, "input_scale")) is None:
        raise ValueError(f"{name} lacks the scale of its input")
    return scale.float().max() * _cast(decoder.groups[name]["input_activations"]).format.max


def _cached(model: Any, decoder: Decoder) -> list[str]:
    """The attention layers whose keys and values are cast."""
    if not (scheme := decoder.config.get("kv_cache_scheme")):
        return []
    if (scheme["type"], scheme["num_bits"], scheme["strategy"]) != ("float", 8, "tensor"):
        raise ValueError("its KV cache is not in FP8 under one scale for each tensor")
    layers = set(cached_layers(model, ()))
    return [name for name, module in model.named_modules() if module in layers]
