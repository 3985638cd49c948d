"""The compressed-tensors checkpoint format, which vLLM and transformers load."""

import copy
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from qat._utils import compat
from qat.exporting.compressed_tensors.schemes import layer_schemes
from qat.exporting.exporter import Draft, Exporter, Request
from qat.exporting.state import ModelState
from qat.exporting.weights import QuantizedWeight
from qat.model import families
from qat.model.swap import float_class
from qat.spec import Spec
from qat_kernels import Cast, Packed
from qat_kernels.lowering.plan import plan_for
from qat_kernels.reference.scales import fp32_scale, tensor_scale


def _draft(request: Request, state: ModelState, weights: Iterable[QuantizedWeight]) -> Draft:
    model: Any = request.model
    schemes = layer_schemes(model)
    layers = {name: model.get_submodule(name) for name in schemes}
    input_amax = _input_amax(model, layers)
    tensors: dict[str, Tensor] = {}
    replaced = set()
    for weight in (weight for weight in weights if weight.name in layers):
        name, layer, packed = weight.name, layers[weight.name], weight.pack()
        if not packed.unpack().isfinite().all():
            raise ValueError(f"cannot export {name}: its cast weight holds NaN or Inf")
        parts = _weight_tensors(packed.to("cpu"))
        if name in input_amax:
            parts |= _input_tensors(layer.spec.input, input_amax[name])
        tensors |= {f"{name}.{part}": values for part, values in parts.items()}
        replaced |= {f"{name}.{part}" for part in ("weight", *layer.amax_buffers)}
    _check_fused_scales(model, tensors)

    # Tied weights are stored once. A cast head is no longer the embedding, and so is untied.
    head = model.get_output_embeddings()
    config = copy.deepcopy(model.config)
    if head in layers.values():
        config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = False
    with torch.device("meta"):
        skeleton: Any = float_class(model)(config)
    tied = compat.tied_weight_keys(skeleton)
    for key, values in state.tensors.items():
        is_tied = key in tied and values is state.tensors.get(tied[key])
        if key not in replaced and not is_tied:
            tensors[key] = state.copy(key)

    def write(folder: Path) -> None:
        # Transformers' own writer shards, and gives each weight the name that checkpoints use.
        if model.can_generate():
            skeleton.generation_config = model.generation_config
        compat.save_on_any_rank(skeleton, folder, tensors)
        config.quantization_config = _quantization_config(model, schemes)
        # The MX and NVFP4 loaders decode to bf16, and fail in a model of any other dtype.
        only_fp8 = all(scheme["format"] == "float-quantized" for scheme in schemes.values())
        config.dtype = model.dtype if only_fp8 else torch.bfloat16
        config.save_pretrained(folder)
        request.save_tokenizer(folder)

    return Draft(write, "")


EXPORTER = Exporter(("vllm", "transformers"), lambda request: layer_schemes(request.model), _draft)


def _check_fused_scales(model: nn.Module, tensors: dict[str, Tensor]) -> None:
    """A runtime keeps one tensor-level scale for fused siblings, so theirs must be equal."""
    names = {module: name for name, module in model.named_modules()}
    for group in families.fused_groups(model):
        cast = getattr(group[0], "spec", Spec()).weight
        if cast is None or not cast.has_tensor_scale:
            continue
        part = "weight_global_scale" if cast.scale == "e4m3fn" else "weight_scale"
        scales = [tensors.get(f"{names[layer]}.{part}") for layer in group]
        if len({float(scale) for scale in scales if scale is not None}) > 1:
            raise ValueError(
                f"runtimes fuse {', '.join(names[layer] for layer in group)} under one scale, and "
                "theirs differ; call qat.prepare on a module that holds them all, and give their "
                "weights one amax"
            )


def _weight_tensors(packed: Packed) -> dict[str, Tensor]:
    cast, scales = packed.cast, packed.scales
    if cast.format.bits == 8:
        codes = {"weight": packed.codes.view(torch.float8_e4m3fn)}
    else:
        codes = {"weight_packed": packed.codes}
    if packed.amax is None:
        return codes | {"weight_scale": scales.view(1) if cast.block == "tensor" else scales}
    return codes | {
        "weight_scale": scales.view(torch.float8_e4m3fn),
        "weight_global_scale": tensor_scale(packed.amax, plan_for(cast, torch.float32)).view(1),
    }


def _input_tensors(cast: Cast, amax: Tensor) -> dict[str, Tensor]:
    plan = plan_for(cast, torch.float32)
    if cast.scale == "e4m3fn":
        return {"input_global_scale": tensor_scale(amax, plan).view(1)}
    return {"input_scale": fp32_scale(amax, plan).decode.view(1)}


def _input_amax(model: nn.Module, layers: dict[str, Any]) -> dict[str, Tensor]:
    """The amax of each input whose scale goes in the file."""
    found = {}
    for name, layer in layers.items():
        cast = layer.spec.input
        if cast is not None and cast.amax != "current":
            found[name] = (
                layer.input_amax.max().cpu()
                if cast.stores_amax
                else torch.tensor(cast.amax, dtype=torch.float32)
            )
            if not found[name] > 0:
                raise ValueError(
                    f"cannot export {name}: its input amax is not calibrated; train, or call "
                    "qat.calibrate"
                )
    names = {layer: name for name, layer in layers.items()}
    for group in families.fused_groups(model):
        casts = {layer.spec.input for layer in group if layer in names}  # type: ignore[union-attr]
        if len({cast.amax for cast in casts if cast is not None}) > 1:
            raise ValueError(
                f"runtimes fuse {names[group[0]]} with its siblings; give their inputs one amax"
            )
    return found


def _quantization_config(model: nn.Module, schemes: dict[str, dict[str, Any]]) -> dict[str, Any]:
    groups: dict[str, dict[str, Any]] = {}
    for name, scheme in schemes.items():
        groups.setdefault(json.dumps(scheme), {"targets": [], **scheme})["targets"].append(name)
    if len(groups) == 1:
        next(iter(groups.values()))["targets"] = ["Linear"]
    formats = {group["format"] for group in groups.values()}
    return {
        "quant_method": "compressed-tensors",
        "format": formats.pop() if len(formats) == 1 else "mixed-precision",
        "quantization_status": "compressed",
        "ignore": [
            name
            for name, m in model.named_modules()
            if isinstance(m, nn.Linear) and name not in schemes
        ],
        "config_groups": {f"group_{number}": group for number, group in enumerate(groups.values())},
    }
