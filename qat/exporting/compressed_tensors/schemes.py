"""The casts that compressed-tensors can describe, and how it does."""

from typing import Any, NamedTuple

from torch import nn

from qat.exporting import rotation
from qat.exporting.state import meta_copy
from qat.layers.huggingface.experts import ExpertsLayer
from qat.layers.linear import LinearLayer
from qat.spec import Spec
from qat_kernels import Cast


def _arguments(bits: int, strategy: str, type: str = "float", **more: Any) -> dict[str, Any]:
    return {"num_bits": bits, "type": type, "symmetric": True, "strategy": strategy, **more}


_MXFP8 = _arguments(8, "group", group_size=32, scale_dtype="torch.uint8")
_MXFP4 = _arguments(4, "group", group_size=32, scale_dtype="torch.uint8")
_NVFP4 = _arguments(4, "tensor_group", group_size=16, scale_dtype="torch.float8_e4m3fn")
_BLOCKS = _arguments(8, "block", block_structure=[128, 128])
_RUNS = _arguments(8, "group", group_size=128, dynamic=True)

# Each scheme of weights: its cast's format, block and scale, then its storage format and arguments.
WEIGHTS: dict[str, tuple[tuple[Any, ...], str, dict[str, Any]]] = {
    "fp8_tensor": (("e4m3fn", "tensor", "fp32"), "float-quantized", _arguments(8, "tensor")),
    "fp8_row": (("e4m3fn", "row", "fp32"), "float-quantized", _arguments(8, "channel")),
    "fp8_block": (("e4m3fn", (128, 128), "fp32"), "float-quantized", _BLOCKS),
    "fp8_block_e8m0": (("e4m3fn", (128, 128), "e8m0"), "float-quantized", _BLOCKS),
    "mxfp8": (("e4m3fn", 32, "e8m0"), "mxfp8-quantized", _MXFP8),
    "mxfp4": (("e2m1", 32, "e8m0"), "mxfp4-pack-quantized", _MXFP4),
    "nvfp4": (("e2m1", 16, "e4m3fn"), "nvfp4-pack-quantized", _NVFP4),
    "int4": (("int4", 32, "e5m7"), "pack-quantized", _arguments(4, "group", "int", group_size=32)),
    "int8": (("int8", 32, "e5m7"), "pack-quantized", _arguments(8, "group", "int", group_size=32)),
}
# Each scheme of inputs: its cast as above, its scale rules, and its arguments. Runtimes cast
# inputs themselves, so these are the only rules that any follows.
INPUTS: dict[str, tuple[tuple[Any, ...], tuple[Any, ...], dict[str, Any] | None]] = {
    "float": ((), (), None),
    "fp8_tensor": (("e4m3fn", "tensor", "fp32"), (None,), _arguments(8, "tensor", dynamic=True)),
    "fp8_static": (("e4m3fn", "tensor", "fp32"), (None,), _arguments(8, "tensor", dynamic=False)),
    "fp8_row": (("e4m3fn", "row", "fp32"), (None,), _arguments(8, "token", dynamic=True)),
    "fp8_128": (("e4m3fn", 128, "fp32"), (None,), _RUNS),
    "fp8_128_e8m0": (("e4m3fn", 128, "e8m0"), ("rceil",), _RUNS),
    "mxfp8": (("e4m3fn", 32, "e8m0"), ("rceil", 1.75), _MXFP8 | {"dynamic": True}),
    "mxfp4_even": (("e2m1", 32, "e8m0"), ("even", 1.75), _MXFP4 | {"dynamic": True}),
    "mxfp4_rceil": (("e2m1", 32, "e8m0"), ("rceil",), _MXFP4 | {"dynamic": True}),
    "nvfp4": (("e2m1", 16, "e4m3fn"), (None,), _NVFP4 | {"dynamic": "local"}),
}
_PRESETS = "fp8, fp8_row, fp8_block, mxfp8, mxfp4, nvfp4 or one of the *_weights presets"


class Scheme(NamedTuple):
    """One layer's casts, as a key of `WEIGHTS` and a key of `INPUTS`."""

    weight: str
    input: str

    @property
    def group(self) -> dict[str, Any]:
        """Its config group, less the targets."""
        _, format, weights = WEIGHTS[self.weight]
        inputs = INPUTS[self.input][2]
        return {
            "format": format,
            "weights": weights | {"dynamic": False},
            "input_activations": None if inputs is None else dict(inputs),
        }

    def __str__(self) -> str:
        return f"{self.weight} weights with {self.input} inputs"


def supports_layer(layer: nn.Module, spec: Spec) -> bool:
    """Find out whether a layer is linear or holds experts, and has widths that suit `spec`.

    Args:
        layer: A converted layer.
        spec: The spec that it might be given.

    Returns:
        Whether compressed-tensors has a scheme for it.
    """
    if not isinstance(layer, LinearLayer | ExpertsLayer):
        return False
    try:
        for width in input_widths(layer):
            scheme_of(spec, width)
    except ValueError:
        return False
    return True


def input_widths(layer: Any) -> set[int]:
    """The number of inputs of each matrix in a layer."""
    parts = [part for part in layer.weight_parts() if part.expert == 0]
    return {part.matrix(meta_copy(getattr(layer, part.name))).shape[1] for part in parts}


def scheme_of(spec: Spec, width: int) -> Scheme:
    """Work out how compressed-tensors describes one linear layer.

    Args:
        spec: The layer's spec. Its backward casts do not matter.
        width: The layer's number of inputs.

    Returns:
        The names of the schemes of its `weight` and its `input`.

    Raises:
        ValueError: No scheme computes what the spec does. The message says what to change.
    """
    for field in ("output", "compute_dtype"):
        if getattr(spec, field) is not None:
            raise ValueError(f"runtimes have no {field}; set it to None")
    if spec.weight is None:
        raise ValueError(f"its weight is not cast; use {_PRESETS}")
    for role, cast in (("weight", spec.weight), ("input", spec.input)):
        if cast is not None and cast.hadamard is not None and not _is_served_rotation(cast):
            raise ValueError(
                f"the one rotation that is exported is that of mxfp4_rotated; use that, or give "
                f"the {role} hadamard=None"
            )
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
    weight = next((name for name, row in WEIGHTS.items() if row[0] == _kind(spec.weight)), None)
    if weight is None:
        raise ValueError(f"no scheme has weight={spec.weight}; use {_PRESETS}")
    return Scheme(weight, "float" if spec.input is None else _input_scheme(spec.input))


def _input_scheme(cast: Cast) -> str:
    rules = {name: row[1] for name, row in INPUTS.items() if row[0] == _kind(cast)}
    if not rules:
        raise ValueError(f"no scheme has input={cast}; use the input of {_PRESETS}")
    for field, allowed in (
        ("scale_rounding", [rule for each in rules.values() for rule in each]),
        ("rounding", ["nearest_even"]),
        ("overflow", ["saturate"]),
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
    if cast.block == "tensor" and cast.amax != "current":
        return "fp8_static"
    return next(name for name, each in rules.items() if cast.scale_rounding in each)


def _is_served_rotation(cast: Cast) -> bool:
    return (cast.hadamard, _kind(cast)) == (rotation.SIZE, WEIGHTS["mxfp4"][0])


def _kind(cast: Cast) -> tuple[Any, ...]:
    block = cast.block[1] if isinstance(cast.block, tuple) and cast.block[0] == 1 else cast.block
    return cast.format.name, block, cast.scale
