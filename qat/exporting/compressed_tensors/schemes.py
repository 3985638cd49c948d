"""Which specs compressed-tensors can hold and its runtimes compute as training did."""

from typing import Any, NamedTuple

from torch import nn

from qat.layers.base import quantized_layers
from qat.layers.huggingface.conv1d import TransposedLinearLayer
from qat.layers.linear import LinearLayer
from qat.model import families
from qat.spec import Spec
from qat_kernels import Cast


class Scheme(NamedTuple):
    """One storage format, with compressed-tensors' description of its elements and scales."""

    format: str
    arguments: dict[str, Any]


def _arguments(bits: int, strategy: str, **more: Any) -> dict[str, Any]:
    return {"num_bits": bits, "type": "float", "symmetric": True, "strategy": strategy, **more}


_MXFP8 = _arguments(8, "group", group_size=32, scale_dtype="torch.uint8")
_MXFP4 = _arguments(4, "group", group_size=32, scale_dtype="torch.uint8")
_NVFP4 = _arguments(4, "tensor_group", group_size=16, scale_dtype="torch.float8_e4m3fn")

# By a cast's format, block and scale.
_WEIGHTS = {
    ("e4m3fn", "tensor", "fp32"): Scheme("float-quantized", _arguments(8, "tensor")),
    ("e4m3fn", "row", "fp32"): Scheme("float-quantized", _arguments(8, "channel")),
    ("e4m3fn", (128, 128), "fp32"): Scheme(
        "float-quantized", _arguments(8, "block", block_structure=[128, 128])
    ),
    ("e4m3fn", 32, "e8m0"): Scheme("mxfp8-quantized", _MXFP8),
    ("e2m1", 32, "e8m0"): Scheme("mxfp4-pack-quantized", _MXFP4),
    ("e2m1", 16, "e4m3fn"): Scheme("nvfp4-pack-quantized", _NVFP4),
}
# Runtimes cast activations themselves, so these also name the scale rules that they follow.
_INPUTS: dict[tuple[Any, ...], tuple[dict[str, Any], tuple[Any, ...]]] = {
    ("e4m3fn", "tensor", "fp32"): (_arguments(8, "tensor"), (None,)),
    ("e4m3fn", "row", "fp32"): (_arguments(8, "token"), (None,)),
    ("e4m3fn", 128, "fp32"): (_arguments(8, "group", group_size=128), (None,)),
    ("e4m3fn", 32, "e8m0"): (_MXFP8, ("rceil", 1.75)),
    ("e2m1", 32, "e8m0"): (_MXFP4, ("even", 1.75)),
    ("e2m1", 16, "e4m3fn"): (_NVFP4, (None,)),
}
_PRESETS = "fp8, fp8_row, fp8_block, mxfp8, mxfp4 or nvfp4"


def layer_schemes(model: nn.Module) -> dict[str, dict[str, Any]]:
    """Work out how compressed-tensors describes each layer. The model needs no weights for it.

    Args:
        model: A prepared Hugging Face model.

    Returns:
        Each quantized layer's config group, less its targets, by name.

    Raises:
        ValueError: The model cannot be exported. The message says what to change.
    """
    pretrained = families.pretrained_models(model)
    if not pretrained or pretrained[0] is not model:
        raise ValueError(
            "compressed-tensors holds a Hugging Face model; pass that itself, or use "
            "format='packed'"
        )
    schemes = {}
    by_layer: dict[nn.Module, dict[str, Any]] = {}
    for name, layer in quantized_layers(model).items():
        if not layer.quantizing:
            continue
        try:
            if not isinstance(layer, LinearLayer) or isinstance(layer, TransposedLinearLayer):
                raise ValueError(
                    f"runtimes load Linear layers only, not {type(layer).__name__}; leave it in "
                    "float with a rule"
                )
            if layer.quantizers.weights_are_precast:
                raise ValueError(
                    "qat.load keeps its values, not its codes; export the trained model"
                )
            if "weight" not in dict(layer.named_parameters(recurse=False)):
                raise ValueError("its weight is parametrized or pruned; make that permanent first")
            schemes[name] = by_layer[layer] = scheme_of(layer.spec, layer.weight.shape[1])
        except ValueError as error:
            raise ValueError(
                f"cannot export {name} as compressed-tensors: {error}, or use format='packed'"
            ) from None

    names = {module: name for name, module in model.named_modules()}
    for group in families.fused_groups(model):
        if any(by_layer.get(layer) != by_layer.get(group[0]) for layer in group):
            listed = ", ".join(names[layer] for layer in group)
            raise ValueError(
                f"runtimes fuse {listed} into one matrix; give them one spec, or use "
                "format='packed'"
            )
    return schemes


def supports_layer(layer: nn.Module, spec: Spec) -> bool:
    """Find out whether a layer is linear, and has a width at which `spec` has a scheme.

    Args:
        layer: A converted layer.
        spec: The spec that it might be given.

    Returns:
        Whether both hold.
    """
    if not isinstance(layer, LinearLayer):
        return False
    try:
        scheme_of(spec, layer.as_matrix(layer.weight).shape[1])
    except ValueError:
        return False
    return True


def scheme_of(spec: Spec, width: int) -> dict[str, Any]:
    """Work out how compressed-tensors describes one linear layer.

    Args:
        spec: The layer's spec. Its backward casts do not matter.
        width: The layer's number of inputs.

    Returns:
        The config group, less its targets.

    Raises:
        ValueError: No scheme computes what the spec does. The message says what to change.
    """
    for field in ("output", "compute_dtype"):
        if getattr(spec, field) is not None:
            raise ValueError(f"runtimes have no {field}; set it to None")
    if spec.weight is None:
        raise ValueError(f"its weight is not cast; use {_PRESETS}")
    for role, cast in (("weight", spec.weight), ("input", spec.input)):
        if cast is not None and cast.hadamard is not None:
            raise ValueError(f"runtimes do not rotate; give the {role} hadamard=None")
        if cast is not None and isinstance(run := _kind(cast)[1], int) and width % run:
            raise ValueError(
                f"blocks of {run} do not divide its {width} inputs; give it fp8_row or "
                "None with a rule"
            )
    if spec.weight.is_random:
        raise ValueError(
            "a stochastic weight has no one set of codes; prepare again with nearest_even and a "
            "fixed scale rule"
        )
    if _kind(spec.weight) not in _WEIGHTS:
        raise ValueError(f"no scheme has weight={spec.weight}; use {_PRESETS}")
    scheme = _WEIGHTS[_kind(spec.weight)]
    weights, inputs = scheme.arguments | {"dynamic": False}, _input_arguments(spec.input)
    return {"format": scheme.format, "weights": weights, "input_activations": inputs}


def _input_arguments(cast: Cast | None) -> dict[str, Any] | None:
    if cast is None:
        return None
    if _kind(cast) not in _INPUTS:
        raise ValueError(f"no scheme has input={cast}; use the input of {_PRESETS}")
    arguments, rules = _INPUTS[_kind(cast)]
    for field, allowed in (
        ("scale_rounding", rules),
        ("rounding", ("nearest_even",)),
        ("overflow", ("saturate",)),
    ):
        if getattr(cast, field) not in allowed:
            raise ValueError(
                f"runtimes would not follow the input's {field}={getattr(cast, field)!r}; set "
                f"{field}={allowed[0]!r}"
            )
    if cast.scale == "e4m3fn" and cast.amax == "current":
        raise ValueError(
            "runtimes take an NVFP4 input's amax from the file; give the input amax='running'"
        )
    return arguments | {"dynamic": "local" if cast.scale == "e4m3fn" else cast.amax == "current"}


def _kind(cast: Cast) -> tuple[Any, ...]:
    block = cast.block[1] if isinstance(cast.block, tuple) and cast.block[0] == 1 else cast.block
    return cast.format.name, block, cast.scale
