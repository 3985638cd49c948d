"""All that goes into the folder's safetensors files and its config."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qat.exporting import rotation, runtimes
from qat.exporting.compressed_tensors import gpt_oss, tensors
from qat.exporting.compressed_tensors.checkpoint import Checkpoint
from qat.exporting.compressed_tensors.config import quantization_config
from qat.exporting.compressed_tensors.floats import with_floats
from qat.exporting.compressed_tensors.plan import Plan, plan_export
from qat.exporting.compressed_tensors.schemes import Scheme
from qat.exporting.compressed_tensors.serving import serving
from qat.exporting.compressed_tensors.targets import Target
from qat.exporting.compressed_tensors.values import Values
from qat.layers.base import WeightPart
from qat.layers.huggingface.kv_cache import KV_CACHE
from qat_kernels import Packed

Tensors = dict[str, Tensor]


class Contents(NamedTuple):
    """One export.

    Attributes:
        checkpoint: Its names, config and source.
        tensors: What its files hold.
        inherited: The keys of those tensors that come from the source as they are.
        quantization: Its `quantization_config`.
        dtype: The dtype to serve it in.
        serving: Markdown for its README.
        vllm_failure: Why vLLM will fail to load it, if it will.
    """

    checkpoint: Checkpoint
    tensors: Tensors
    inherited: set[str]
    quantization: dict[str, Any]
    dtype: torch.dtype
    serving: str
    vllm_failure: str = ""


def plan_of(model: Any, runtime: str | None) -> Plan | Checkpoint:
    """All that needs no weights: for gpt-oss, only its names. ValueError if it cannot be right."""
    if not gpt_oss.applies_to(model):
        return plan_export(model, runtime)
    gpt_oss.check(model)
    return Checkpoint(model, unties_head=False)


def contents_of(model: Any, plan: Plan | Checkpoint, values: Values) -> Contents:
    """Gather an export. ValueError if it would not be right."""
    if isinstance(plan, Checkpoint):
        stacks = gpt_oss.tensors((f"{name}.{part.name}", x) for name, part, x in values.weights)
        coded = {key: values.keep(x) for key, x in stacks}
        files, inherited = with_floats(model, plan, coded, values)
        return Contents(plan, files, inherited, gpt_oss.CONFIG, torch.bfloat16, gpt_oss.SERVING)
    schemes, coded = _coded(plan, values)
    files, inherited = with_floats(model, plan.checkpoint, coded, values)
    quantization = quantization_config(plan, schemes, files)
    dtype, page = _served_dtype(plan), serving(plan, schemes)
    return Contents(
        plan.checkpoint, files, inherited, quantization, dtype, page, _vllm_failure(plan)
    )


def _coded(plan: Plan, values: Values) -> tuple[dict[str, Scheme], Tensors]:
    """Each layer's scheme in the files, and its tensors."""
    schemes = {name: target.scheme for name, target in plan.targets.items()}
    found: Tensors = {}
    read, input_scales = values.read, {}
    for name, part, scheme, layer in _layers(plan, values):
        target, schemes[name] = plan.targets[name], scheme
        if (cast := target.layer.spec.input) is not None and cast.amax != "current":
            if (name, part.product) not in input_scales:  # which a layer's experts share
                amax = _input_amax(name, target, part, read)
                input_scales[name, part.product] = tensors.input_tensors(cast, amax)
            layer |= input_scales[name, part.product]
        if target.is_rotated:
            layer |= {rotation.LEAF: rotation.matrix(torch.device("cpu"))}
        names = target.names[part.name, part.expert]
        for stored, each in zip(names, tensors.split(layer, len(names)), strict=True):
            found |= {f"{stored}.{leaf}": values.keep(x) for leaf, x in each.items()}
    for name in plan.cached:
        pair = [_stored_amax(f"{name}.{KV_CACHE}", f"{x}_input_amax", read) for x in "kv"]
        scales = tensors.cache_tensors(pair).items()
        found |= {plan.checkpoint.key_of(f"{name}.{leaf}"): values.keep(x) for leaf, x in scales}
    _check_fused_scales(plan, found)
    return schemes, found


def _layers(plan: Plan, values: Values) -> Iterator[tuple[str, WeightPart, Scheme, Tensors]]:
    """Each matrix, with its scheme in the files and its tensors there."""
    groups, waiting = _weight_only_mxfp4(plan), dict[str, Packed]()
    for name, part, packed in values.weights:
        if name not in groups:
            scheme = plan.targets[name].scheme
            yield name, part, scheme, tensors.weight_tensors(packed, scheme)
            continue
        waiting[name] = packed
        if all(sibling in waiting for sibling in groups[name]):
            scheme, layers = tensors.with_float_inputs([waiting.pop(x) for x in groups[name]])
            for sibling, layer in zip(groups[name], layers, strict=True):
                yield sibling, part, scheme, layer


def _weight_only_mxfp4(plan: Plan) -> dict[str, list[str]]:
    """The linear layers whose inputs vLLM would cast, each with the group that it fuses them in."""
    if plan.runtime == "transformers":
        return {}
    groups = {name: group for group in plan.fused for name in group}
    return {
        name: groups.get(name, [name])
        for name, target in plan.targets.items()
        if (target.kind, target.scheme) == ("linear", Scheme("mxfp4", "float"))
    }


def _input_amax(
    name: str, target: Target, part: WeightPart, read: Callable[[str], Tensor]
) -> Tensor:
    (quantizer,) = target.layer.quantizers.products[part.product, part.expert].input
    if quantizer.stored is None:
        return torch.tensor(quantizer.cast.amax, dtype=torch.float32)
    return _stored_amax(name, quantizer.stored.buffer, read)


def _stored_amax(name: str, buffer: str, read: Callable[[str], Tensor]) -> Tensor:
    # The largest of a delayed amax's history, and of all of a layer's experts.
    amax = read(f"{name}.{buffer}").max().float()
    if not (amax.is_meta or amax > 0):
        raise ValueError(
            f"cannot export {name}: its input amax is not calibrated; train, or call qat.calibrate"
        )
    return amax


def _check_fused_scales(plan: Plan, found: Tensors) -> None:
    """vLLM keeps one tensor-level scale for fused siblings, so theirs must be equal."""
    for group in plan.fused:
        names = [plan.targets[name].names["weight", 0][0] for name in group]
        is_per_tensor = plan.targets[group[0]].scheme.weight == "fp8_tensor"
        leaf = "weight_scale" if is_per_tensor else "weight_global_scale"
        scales = [found[key] for name in names if (key := f"{name}.{leaf}") in found]
        if len({float(scale) for scale in scales if not scale.is_meta}) > 1:
            raise ValueError(
                f"runtimes fuse {', '.join(group)} under one scale, and theirs differ; call "
                "qat.prepare on a module that holds them all, and give their weights one amax"
            )


def _served_dtype(plan: Plan) -> torch.dtype:
    # transformers decodes MX and NVFP4 weights to bf16, and fails in a model of any other dtype.
    if any(x.scheme.weight in ("mxfp8", "mxfp4", "nvfp4") for x in plan.targets.values()):
        return torch.bfloat16
    own = plan.model.dtype
    return own if own.itemsize == 2 else plan.checkpoint.dtype_of("", own)


def _vllm_failure(plan: Plan) -> str:
    for name, what, row in plan.verdicts["vllm"]:
        if row.outcome == "fails":
            return f"{name} has {what}, and {runtimes.VERSIONS['vllm']} {row.does}"
    return ""
