"""Loads folders in transformers."""

import torch

from runtimes.served import Inputs, Layer, LoadError, Served
from support import architectures

_SCALES = ("_scale", "_zero_point", "_shape")


def serve(folder, architecture):
    """What the architecture's class holds, and its logits for the architecture's batch."""
    try:
        model, info = architectures.model_class(architecture).from_pretrained(
            folder, output_loading_info=True, **_options(folder)
        )
        with torch.no_grad():  # the first pass also decodes the weights
            logits = model(**architectures.batch(architecture)).logits
    except Exception as error:
        raise LoadError(f"{type(error).__name__}: {error}") from error
    layers, caches, others = {}, {}, {}
    for key, values in model.state_dict().items():
        name, _, leaf = key.rpartition(".")
        layer = model.get_submodule(name)
        scheme = getattr(layer, "quantization_scheme", None)
        if leaf == "k_scale":
            caches[name] = tuple(_inputs(layer, scheme.input_activations, x) for x in "kv")
        elif scheme is not None and leaf.endswith(_SCALES):
            continue
        elif type(layer).__name__ == "Llama4TextExperts":
            layers |= _as_linears(name, leaf, values.float())
        elif values.ndim in (2, 3):
            inputs = _inputs(layer, scheme and scheme.input_activations, "input")
            is_embedding = isinstance(layer, torch.nn.Embedding)
            layers[key] = Layer(type(layer).__name__, values.float(), inputs, is_embedding)
        else:
            others[key] = values.float()
    unloaded = sorted(info["missing_keys"])
    logits = logits.float().flatten(0, -2)
    return Served(type(model).__name__, layers, caches, others, unloaded, logits)


def _as_linears(name, parameter, stack):
    """Llama 4's float experts, in the form that they take in a quantized model."""
    parts = ("gate_proj", "up_proj") if parameter == "gate_up_proj" else ("down_proj",)
    return {
        f"{name}.{expert}.{part}.weight": Layer("Linear", weight, Inputs())
        for expert, matrix in enumerate(stack.mT)
        for part, weight in zip(parts, matrix.chunk(len(parts)), strict=True)
    }


def _options(folder):
    from transformers import AutoConfig, Mxfp4Config

    quantization = getattr(AutoConfig.from_pretrained(folder), "quantization_config", {})
    is_gpt_oss = quantization.get("quant_method") == "mxfp4"  # its kernels are for GPUs
    return {"quantization_config": Mxfp4Config(dequantize=True)} if is_gpt_oss else {}


def _inputs(layer, arguments, role):
    if arguments is None:
        return Inputs()
    if arguments.group_size == 16:
        return Inputs("nvfp4", 448 * 6 / float(getattr(layer, f"{role}_global_scale")))
    if arguments.group_size == 32:
        return Inputs(f"mxfp{arguments.num_bits}")
    if not arguments.dynamic:
        return Inputs("fp8 static", 448 * float(getattr(layer, f"{role}_scale")))
    size = arguments.group_size
    return Inputs(f"fp8 1x{size}" if size else f"fp8 {arguments.strategy}")
