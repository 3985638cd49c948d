"""What an ONNX export cannot hold. None of this reads a weight."""

import torch
from torch import nn

from qat.layers.base import QuantLayer, quantized_layers
from qat.layers.huggingface.experts import ExpertsLayer
from qat.layers.huggingface.other_experts import ParallelExpertsLayer
from qat.wire import Codec
from qat_kernels import Cast

# The widths at which some whole number of codes fills at most three bytes.
_CODE_BITS = (2, 3, 4, 6, 8)


def check_model(model: nn.Module) -> None:
    """Raise ValueError, saying what to change, for a model that the graph would not compute."""
    for name, weight in model.named_parameters():
        if weight.is_floating_point() and weight.dtype != torch.float32:
            raise ValueError(
                f"cannot export {name} to ONNX: it is {weight.dtype}, and onnxruntime's CPU "
                "provider multiplies in fp32. Call model.float() first, which keeps the codes of "
                "16-bit weights"
            )
    for name, layer in quantized_layers(model).items():
        if layer.quantizing and (fault := _fault_of_layer(layer)) is not None:
            rule = f", or leave it in float with rules={{{name!r}: None}}" if name else ""
            raise ValueError(f"cannot export {name or 'the model'} to ONNX: {fault}{rule}")


def fault_of_cast(cast: Cast) -> str | None:
    """What to change so that a graph can compute this cast, or None if it can."""
    if cast.rounding != "nearest_even":
        return f"use rounding='nearest_even' in place of {cast.rounding!r}"
    if cast.scale_rounding in ("stochastic", "mse"):
        return f"use another scale_rounding than {cast.scale_rounding!r}"
    if cast.overflow != "saturate":
        return "use overflow='saturate'"
    if cast.scale == "e8m0" and cast.format.emax < 0:
        return "under e8m0 scales, use a format whose largest value is at least 1"
    return None


def _fault_of_layer(layer: QuantLayer) -> str | None:
    spec, is_coded = layer.spec, bool(layer.weight_parts())
    if isinstance(layer, ExpertsLayer | ParallelExpertsLayer):
        return "experts are not supported; use format='compressed-tensors'"
    if layer.quantizers.weights_are_precast:
        return "it holds cast values and no codes, as after qat.load; export the trained model"
    if getattr(layer, "max_norm", None) is not None:
        return "max_norm changes the table at each lookup; set it to None"
    if isinstance(spec.output, Codec):
        return f"its output passes through the wire codec {spec.output}; use a cast"
    if spec.compute_dtype not in (None, torch.float32):
        return f"the graph multiplies in fp32; drop compute_dtype={spec.compute_dtype}"
    if is_coded and spec.weight is not None and spec.weight.format.bits not in _CODE_BITS:
        return f"weight={spec.weight} cannot be stored as codes; use a format of {_CODE_BITS} bits"
    # A stored weight was rounded here, so any rule will do for it.
    for role in ("input", "output") if is_coded else ("input", "weight", "output"):
        if (cast := spec.cast_for(role)) is not None and (fault := fault_of_cast(cast)):
            return f"a graph cannot compute {role}={cast}; {fault}"
    return None
