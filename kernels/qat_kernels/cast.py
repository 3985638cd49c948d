"""`Cast`: how one tensor is quantized."""

from __future__ import annotations

import ast
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from functools import lru_cache
from numbers import Real
from typing import Any, ClassVar, TypeAlias

from qat_kernels.checks import integer, known_keys, one_of
from qat_kernels.formats import Format

SCALES = ("fp32", "fp16", "bf16", "e5m7", "e8m0", "e4m3fn")
SCALE_RULES = ("floor", "ceil", "nearest", "even", "rceil", "stochastic", "mse")
ROUNDINGS = ("nearest_even", "nearest_away", "toward_zero", "up", "down", "stochastic")
OVERFLOWS = ("saturate", "nonfinite")
GRADIENTS = ("identity", "clipped")
AMAX_SOURCES = ("current", "running", "delayed")
HADAMARD_SIZES = (2, 4, 8, 16, 32, 64, 128, 256)

Block: TypeAlias = str | int | tuple[int, int] | None


@dataclass(frozen=True, init=False, repr=False)
class Cast:
    """How one tensor is quantized. Frozen, hashable, and checked when built.

    Args:
        format: The element format: a name or a `Format`.
        block: Which elements share a scale: None (no scale), "tensor", "row", n (runs along
            `dim`) or (m, n) (tiles, n along `dim` and m along the other dimensions, flattened).
        scale: The scale's format: "fp32"; "e8m0"; "e4m3fn" under one fp32 tensor scale; or, in 16
            bits and rounded up, "fp16", "bf16" or "e5m7", the values that both of those hold.
        scale_rounding: When an e8m0 scale takes the next power of two: a rule's name, or a
            threshold in (1, 2] on the significand of amax. "mse" also applies to e4m3fn scales.
        rounding: How elements are rounded.
        overflow: "saturate", or "nonfinite" for Inf or NaN past the largest value.
        gradient: "identity", or "clipped" for zero where the scaled input is out of range.
        amax: Where the tensor's largest magnitude, which sets a tensor-level scale, comes from:
            "current", "running", "delayed" or a number.
        hadamard: The size of a signed Hadamard rotation, applied in contractions.

    Raises:
        ValueError: A field has an unknown value, or is set where it can have no effect.
        TypeError: A field has the wrong type.

    Example:
        >>> qat.Cast("e2m1", 32, "e8m0", "even") == qat.Cast.preset("mxfp4")
        True
        >>> print(qat.Cast.preset("mxfp4", rounding="stochastic"))
        mxfp4(rounding=stochastic)
    """

    format: Format
    block: Block = None
    scale: str = "fp32"
    scale_rounding: str | float | None = None
    rounding: str = "nearest_even"
    overflow: str = "saturate"
    gradient: str = "identity"
    amax: str | float = "current"
    hadamard: int | None = None
    # This cast as a string, the form in which torch operators take it. Each instance has its own.
    key: ClassVar[str]

    def __init__(
        self,
        format: str | Format,
        block: Block = None,
        scale: str = "fp32",
        scale_rounding: str | float | None = None,
        rounding: str = "nearest_even",
        overflow: str = "saturate",
        gradient: str = "identity",
        amax: str | float = "current",
        hadamard: int | None = None,
    ) -> None:
        element = _format(format)
        options = {
            "block": _block(block),
            "scale": one_of("scale", scale, SCALES),
            "scale_rounding": _scale_rounding(scale_rounding),
            "rounding": one_of("rounding", rounding, ROUNDINGS),
            "overflow": one_of("overflow", overflow, OVERFLOWS),
            "gradient": one_of("gradient", gradient, GRADIENTS),
            "amax": _amax(amax),
            "hadamard": _hadamard(hadamard),
        }
        for field, reason in _without_effect(element, options).items():
            raise ValueError(f"{field}={options[field]!r} {reason}")
        object.__setattr__(self, "format", element)
        for field, value in options.items():
            object.__setattr__(self, field, value)
        facts = (element.exponent_bits, element.mantissa_bits, element.bias, element.specials)
        object.__setattr__(self, "key", repr((facts, *options.values())))

    @classmethod
    def preset(cls, name: str, **overrides: Any) -> Cast:
        """The cast called `name`, with the fields in `overrides` replaced."""
        preset = CAST_PRESETS[one_of("a cast preset", name, CAST_PRESETS)]
        return preset.replace(**overrides) if overrides else preset

    def replace(self, **overrides: Any) -> Cast:
        """A copy with the fields in `overrides` replaced.

        An inherited field that loses its effect goes back to its default, so that an MX cast
        with `scale="fp32"` drops its scale rule.
        """
        overrides = known_keys("a cast", overrides, _FIELDS)
        values = {name: getattr(self, name) for name in _FIELDS} | overrides
        values["block"] = _block(values["block"])
        values["scale"] = one_of("scale", values["scale"], SCALES)
        # In this order, since a dropped scale takes its rule and its amax with it.
        for field in ("scale", "scale_rounding", "amax"):
            if field not in overrides and field in _without_effect(self.format, values):
                values[field] = getattr(Cast, field)
        return Cast(**values)

    @classmethod
    def from_dict(cls, values: object) -> Cast:
        """The cast with the fields in the mapping `values`, which may name a `preset`."""
        given = known_keys("a cast", values, ("preset", *_FIELDS))
        if "preset" in given:
            return cls.preset(given.pop("preset"), **given)
        if "format" not in given:
            raise ValueError(f"a cast needs a format or a preset; got {values!r}")
        return cls(**given)

    def to_dict(self) -> dict[str, Any]:
        """The format and the fields that differ from their defaults, as plain values."""
        values = {"format": self.format.name or self.format.to_dict(), **self._changed()}
        if isinstance(self.block, tuple):
            values["block"] = list(self.block)
        return values

    @staticmethod
    @lru_cache(maxsize=1024)
    def from_key(key: str) -> Cast:
        """The cast whose `key` this is."""
        facts, *options = ast.literal_eval(key)
        return Cast(Format(*facts), *options)

    @property
    def is_random(self) -> bool:
        """Whether it rounds its elements or its scales stochastically, and so needs a seed."""
        return self.rounding == "stochastic" or self.scale_rounding == "stochastic"

    @property
    def has_tensor_scale(self) -> bool:
        """Whether some scale depends on the amax of the whole tensor."""
        return self.block == "tensor" or self.scale == "e4m3fn"

    @property
    def measures_amax(self) -> bool:
        """Whether some scale comes from an amax that is measured over the whole tensor."""
        return self.has_tensor_scale and isinstance(self.amax, str)

    @property
    def stores_amax(self) -> bool:
        """Whether a layer keeps an amax for this cast between calls."""
        return self.amax in ("running", "delayed")

    def block_shape(self, rows: int, length: int) -> tuple[int, int]:
        """The block's extent in a tensor of `rows` rows, each `length` long."""
        if self.block is None:
            return 1, 1
        if isinstance(self.block, str):
            return (rows if self.block == "tensor" else 1), length
        across, along = self.block if isinstance(self.block, tuple) else (1, self.block)
        return min(across, rows), min(along, length)

    def _changed(self) -> dict[str, Any]:
        values = {name: getattr(self, name) for name in _FIELDS[1:]}
        return {name: value for name, value in values.items() if value != getattr(Cast, name)}

    def __repr__(self) -> str:
        options = "".join(f", {name}={value!r}" for name, value in self._changed().items())
        return f"Cast({self.format.name or self.format!r}{options})"

    def __str__(self) -> str:
        """The shortest description: the nearest preset of this format, and what differs."""
        spellings = [(str(self.format), self._changed())]
        for name, preset in CAST_PRESETS.items():
            if (preset.format, preset.block, preset.scale) == (self.format, self.block, self.scale):
                differs = [
                    field for field in _FIELDS if getattr(self, field) != getattr(preset, field)
                ]
                spellings.append((name, {field: getattr(self, field) for field in differs}))
        name, changed = min(spellings, key=lambda spelling: len(spelling[1]))
        options = ", ".join(f"{field}={value}" for field, value in changed.items())
        return f"{name}({options})" if options else name


_FIELDS = tuple(field.name for field in fields(Cast))

CastLike: TypeAlias = Cast | str | Mapping[str, Any]


def as_cast(value: CastLike, field: str = "cast") -> Cast:
    """The `Cast` that a preset's name or a mapping of fields stands for."""
    if isinstance(value, Cast):
        return value
    if isinstance(value, Mapping):
        return Cast.from_dict(value)
    return CAST_PRESETS[one_of(field, value, CAST_PRESETS, also="a qat.Cast")]


def _without_effect(element: Format, options: Mapping[str, Any]) -> dict[str, str]:
    """The fields that are set where they can have no effect, each with the reason."""
    block, scale, rule = options["block"], options["scale"], options["scale_rounding"]
    reasons = {}
    if block is None and scale != "fp32":
        reasons["scale"] = "needs a block: 'tensor', 'row', n or (m, n)"
    if rule is not None and scale != "e8m0" and (scale, rule) != ("e4m3fn", "mse"):
        reasons["scale_rounding"] = (
            f"has no effect with scale={scale!r}: it needs scale='e8m0' (or 'e4m3fn', for 'mse')"
        )
    if options["amax"] != "current" and block != "tensor" and scale != "e4m3fn":
        reasons["amax"] = "needs a tensor-level scale: block='tensor' or scale='e4m3fn'"
    if options["overflow"] == "nonfinite" and not element.has_nan:
        reasons["overflow"] = f"needs a format with Inf or NaN; {element} can only 'saturate'"
    return reasons


def _is_number(value: object) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)


def _format(value: object) -> Format:
    if isinstance(value, Format):
        return value
    return Format.from_dict(value) if isinstance(value, Mapping) else Format.preset(value)  # type: ignore[arg-type]


def _block(value: Any) -> Block:
    if value is None:
        return None
    if _is_number(value):
        return integer("block", value, 1)
    if isinstance(value, str) or not isinstance(value, Sequence):
        return one_of("block", value, ("tensor", "row"), also="None, a length n or a tile (m, n)")
    if len(value) != 2:
        raise ValueError(f"block as a tile must have two sides, (m, n); got {value!r}")
    return integer("each side of block", value[0], 1), integer("each side of block", value[1], 1)


def _scale_rounding(value: Any) -> str | float | None:
    if value is None:
        return None
    if not _is_number(value):
        return one_of("scale_rounding", value, SCALE_RULES, also="a number in (1, 2]")
    if not 1 < value <= 2:
        raise ValueError(f"scale_rounding as a number must be in (1, 2]; got {value!r}")
    return float(value)


def _amax(value: Any) -> str | float:
    if not _is_number(value):
        return one_of("amax", value, AMAX_SOURCES, also="a positive number")
    if not 2.0**-149 <= value <= (2 - 2.0**-23) * 2.0**127:
        raise ValueError(f"amax as a number must be positive and finite in fp32; got {value!r}")
    return float(value)


def _hadamard(value: object) -> int | None:
    if value is None:
        return None
    size = integer("hadamard", value, HADAMARD_SIZES[0], HADAMARD_SIZES[-1])
    if size not in HADAMARD_SIZES:
        raise ValueError(f"hadamard must be None or one of {HADAMARD_SIZES}; got {value!r}")
    return size


CAST_PRESETS = {
    "mxfp8": Cast("e4m3fn", 32, "e8m0", "rceil"),
    "mxfp8_e5m2": Cast("e5m2", 32, "e8m0", "rceil"),
    "mxint8": Cast("int8", 32, "e8m0", "rceil"),
    "mxfp6": Cast("e2m3", 32, "e8m0", "even"),
    "mxfp6_e3m2": Cast("e3m2", 32, "e8m0", "even"),
    "mxfp4": Cast("e2m1", 32, "e8m0", "even"),
    "nvfp4": Cast("e2m1", 16, "e4m3fn"),
    "fp8": Cast("e4m3fn", "tensor"),
    "fp8_row": Cast("e4m3fn", "row"),
}
