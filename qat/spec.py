"""`Spec`: what one layer does."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import torch

from qat._utils.yaml_files import read_values
from qat.wire import Codec
from qat_kernels.cast import CAST_PRESETS, Cast, CastLike, as_cast
from qat_kernels.checks import known_keys, one_of

__all__ = ["FIELDS", "ROLES", "SPEC_PRESETS", "Spec", "as_spec"]

FORWARD_ROLES = ("input", "weight", "output")
# The operands that the backward pass casts again, each with the role that gives its default.
BACKWARD_ROLES = {
    "input_for_grad_weight": "input",
    "weight_for_grad_input": "weight",
    "grad_output_for_grad_weight": "grad_output",
}
ROLES = ("input", "weight", "grad_output", "output", *BACKWARD_ROLES)
FIELDS = (*ROLES, "compute_dtype")

COMPUTE_DTYPES = {
    "fp32": torch.float32,
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
    "fp64": torch.float64,
    "float32": torch.float32,
    "bfloat16": torch.bfloat16,
    "float16": torch.float16,
    "float64": torch.float64,
}

# In the backward pass, where None means "as before", "float" asks for no cast.
BackwardCast: TypeAlias = Cast | Literal["float"] | None


@dataclass(frozen=True, init=False, repr=False)
class Spec:
    """The casts of one layer. None leaves a tensor alone.

    Args:
        input: The cast of the activations.
        weight: The cast of the weight.
        grad_output: The cast of the output's gradient. Without it, the backward pass is
            straight-through, on the values that the forward pass used. With it, each backward
            product casts its original operands afresh, along the dimension that it sums over.
        output: The cast of the result, or a `qat.wire` codec for it to pass through.
        compute_dtype: The dtype to which operands are converted before a product.
        input_for_grad_weight: Overrides `input` in the weight's gradient.
        weight_for_grad_input: Overrides `weight` in the input's gradient.
        grad_output_for_grad_weight: Overrides `grad_output` in the weight's gradient.

    Raises:
        ValueError: A cast is wrong, a field can have no effect, or two operands of one product
            have different rotations.
        TypeError: A field has the wrong type.

    Example:
        >>> print(qat.Spec(input="mxfp8", weight="mxfp4"))
        input=mxfp8, weight=mxfp4
        >>> print(qat.Spec.preset("nvfp4"))
        input=nvfp4(amax=running), weight=nvfp4
    """

    input: Cast | None
    weight: Cast | None
    grad_output: BackwardCast
    output: Cast | Codec | None
    compute_dtype: torch.dtype | None
    input_for_grad_weight: BackwardCast
    weight_for_grad_input: BackwardCast
    grad_output_for_grad_weight: BackwardCast

    def __init__(
        self,
        input: CastLike | None = None,
        weight: CastLike | None = None,
        grad_output: CastLike | None = None,
        output: CastLike | Codec | None = None,
        compute_dtype: torch.dtype | str | None = None,
        *,
        input_for_grad_weight: CastLike | None = None,
        weight_for_grad_input: CastLike | None = None,
        grad_output_for_grad_weight: CastLike | None = None,
    ) -> None:
        backward = input_for_grad_weight, weight_for_grad_input, grad_output_for_grad_weight
        for role, value in zip(ROLES, (input, weight, grad_output, output, *backward), strict=True):
            object.__setattr__(self, role, _cast(role, value))
            if role in BACKWARD_ROLES and value is not None and grad_output is None:
                raise ValueError(f"{role} has no effect without grad_output (a cast, or 'float')")
        object.__setattr__(self, "compute_dtype", _compute_dtype(compute_dtype))
        self._check_rotations()

    @classmethod
    def preset(cls, name: str, **overrides: Any) -> Spec:
        """The spec called `name`, with the `Cast` fields in `overrides` replaced in each cast."""
        preset = SPEC_PRESETS[one_of("a spec preset", name, SPEC_PRESETS)]
        return preset.override(**overrides) if overrides else preset

    def override(self, **fields: Any) -> Spec:
        """A copy with the given `Cast` fields replaced in each cast."""
        casts = {role: cast for role, cast in self._set().items() if isinstance(cast, Cast)}
        return self.replace(**{role: cast.replace(**fields) for role, cast in casts.items()})

    def replace(self, **fields: Any) -> Spec:
        """A copy with the given `Spec` fields replaced."""
        return Spec(**(self._set() | known_keys("a spec", fields, FIELDS)))

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> Spec:
        """The spec with the fields in the mapping `values`, which may name a `preset`."""
        given = known_keys("a spec", values, ("preset", *FIELDS))
        start = cls.preset(given.pop("preset")) if "preset" in given else cls()
        return start.replace(**given)

    def to_dict(self) -> dict[str, Any]:
        """The fields that are set, as plain values."""
        return {name: _plain(value) for name, value in self._set().items()}

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Spec:
        """The spec in the YAML or JSON file at `path`. A bad file is a ValueError."""
        values = read_values(path)
        try:
            return as_spec(values)
        except (TypeError, ValueError) as error:
            raise ValueError(f"{path}: {error}") from None

    def cast_for(self, role: str) -> Cast | None:
        """The cast that applies in `role`, once the backward casts have taken their defaults."""
        cast = getattr(self, role)
        if cast is None and role in BACKWARD_ROLES and self.grad_output is not None:
            cast = getattr(self, BACKWARD_ROLES[role])
        return cast if isinstance(cast, Cast) else None

    @property
    def casts(self) -> dict[str, Cast]:
        """Each role that has a cast."""
        return {role: cast for role in ROLES if (cast := self.cast_for(role)) is not None}

    @property
    def is_float(self) -> bool:
        """Whether a layer with this spec is the layer that it replaces."""
        return not self._set()

    def _set(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in FIELDS if getattr(self, name) is not None}

    def _check_rotations(self) -> None:
        sizes = {role: cast.hadamard for role, cast in self.casts.items()}
        if sizes.get("output") is not None:
            raise ValueError("output takes hadamard=None: there is no other operand to rotate")
        for first, second in (
            ("input", "weight"),
            ("grad_output", "weight_for_grad_input"),
            ("grad_output_for_grad_weight", "input_for_grad_weight"),
        ):
            if sizes.get(first) != sizes.get(second):
                raise ValueError(
                    f"{first} and {second} meet in a product, so they need the same hadamard; "
                    f"got {sizes.get(first)} and {sizes.get(second)}"
                )

    def __repr__(self) -> str:
        return f"Spec({', '.join(f'{name}={value!r}' for name, value in self._set().items())})"

    def __str__(self) -> str:
        return ", ".join(f"{name}={value}" for name, value in self._set().items()) or "float"


SpecLike: TypeAlias = Spec | Cast | str | Mapping[str, Any] | os.PathLike[str] | None


def as_spec(value: SpecLike, field: str = "spec") -> Spec:
    """Turn any of the ways to give a spec into a `Spec`.

    Args:
        value: A `Spec`; a `Cast`, for both input and weight; a preset's name; a mapping of fields;
            a `Path` to a file of them; or None for float.
        field: What an error calls the value.

    Returns:
        The spec.

    Raises:
        ValueError: It names no preset, or has a wrong field.
        TypeError: It is none of these.
    """
    if value is None:
        return _FLOAT
    if isinstance(value, Spec):
        return value
    if isinstance(value, Cast):
        return Spec(value, value)
    if isinstance(value, Mapping):
        return Spec.from_dict(value)
    if isinstance(value, os.PathLike):
        return Spec.load(value)
    return SPEC_PRESETS[one_of(field, value, SPEC_PRESETS, also="a qat.Spec")]


def _cast(role: str, value: Any) -> BackwardCast | Codec:
    if value is None:
        return None
    if isinstance(value, str) and value.strip().lower() == "float":
        return None if role in FORWARD_ROLES else "float"
    try:
        if (
            role == "output"
            and isinstance(value, Mapping)
            and "codec" in (str(k).strip().lower() for k in value)
        ):
            return Codec.from_dict(value)
        return value if role == "output" and isinstance(value, Codec) else as_cast(value, "a cast")
    except (TypeError, ValueError) as error:
        raise type(error)(f"{role}: {error}") from None


def _compute_dtype(value: object) -> torch.dtype | None:
    if value is None:
        return None
    name = str(value).removeprefix("torch.") if isinstance(value, str | torch.dtype) else value
    return COMPUTE_DTYPES[one_of("compute_dtype", name, COMPUTE_DTYPES)]


def _plain(value: Any) -> Any:
    return value.to_dict() if isinstance(value, Cast | Codec) else str(value).removeprefix("torch.")


def _as_deployed(cast: Cast) -> Spec:
    """Runtimes do not measure the amax of a whole activation tensor: they use a stored one."""
    return Spec(cast.replace(amax="running") if cast.has_tensor_scale else cast, cast)


_FLOAT = Spec()
SPEC_PRESETS = {
    **{name: _as_deployed(cast) for name, cast in CAST_PRESETS.items()},
    "fp8_block": Spec(Cast("e4m3fn", 128), Cast("e4m3fn", (128, 128))),
    "mxfp4_rotated": as_spec(Cast.preset("mxfp4", hadamard=32)),
    "fp8_weights": Spec(weight="fp8_row"),
    "mxfp4_weights": Spec(weight="mxfp4"),
    "nvfp4_weights": Spec(weight="nvfp4"),
    # vLLM holds these scales in the model's dtype, which may be bf16, and llama.cpp in fp16.
    "int4_weights": Spec(weight=Cast("int4", 32, "e5m7")),
    "int8_weights": Spec(weight=Cast("int8", 32, "e5m7")),
    "fp8_pretrain": Spec("fp8", "fp8", Cast("e5m2", "tensor")),
    "mxfp8_pretrain": Spec("mxfp8", "mxfp8", "mxfp8"),
    "nvfp4_pretrain": Spec(
        input="nvfp4",
        weight=Cast.preset("nvfp4", block=(16, 16)),
        grad_output=Cast.preset("nvfp4", rounding="stochastic"),
        input_for_grad_weight=Cast.preset("nvfp4", hadamard=16),
        grad_output_for_grad_weight=Cast.preset("nvfp4", rounding="stochastic", hadamard=16),
    ),
}
