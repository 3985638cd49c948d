"""Element formats, described by the facts of their encoding."""

from __future__ import annotations

from dataclasses import asdict, dataclass, fields
from typing import Any

from qat_kernels.checks import integer, known_keys, one_of

SPECIALS = ("none", "fn", "fnuz", "ieee")


@dataclass(frozen=True, init=False)
class Format:
    """A signed number format with subnormals. With no exponent bits, a symmetric integer.

    Args:
        exponent_bits: 0 to 8.
        mantissa_bits: The stored bits after the sign and the exponent, 0 to 21.
        bias: The exponent bias. By default IEEE's, and one more for `fnuz`.
        specials: The codes that are not finite numbers. `none`: all are finite. `fn`: the top
            code is NaN. `fnuz`: the code of -0 is NaN. `ieee`: the top exponent is Inf and NaN.

    Raises:
        ValueError: A field is out of range, or the fields describe no usable format.
        TypeError: A field has the wrong type.

    Example:
        >>> qat.Format(exponent_bits=3, mantissa_bits=4, specials="ieee").max
        15.5
    """

    exponent_bits: int
    mantissa_bits: int
    bias: int
    specials: str

    def __init__(
        self,
        exponent_bits: int,
        mantissa_bits: int,
        bias: int | None = None,
        specials: str = "none",
    ) -> None:
        exponent_bits = integer("exponent_bits", exponent_bits, 0, 8)
        specials = one_of("specials", specials, SPECIALS)
        # An integer needs a magnitude bit, and IEEE needs one to tell NaN from Inf.
        fewest = int(exponent_bits == 0 or specials == "ieee")
        mantissa_bits = integer("mantissa_bits", mantissa_bits, fewest, 21)
        if exponent_bits == 0 and (bias or specials != "none"):
            raise ValueError(
                "an integer format (exponent_bits=0) has no bias and no special codes; "
                f"got bias={bias!r}, specials={specials!r}"
            )
        if bias is None:
            bias = 2 ** (exponent_bits - 1) - (specials != "fnuz") if exponent_bits else 0
        object.__setattr__(self, "exponent_bits", exponent_bits)
        object.__setattr__(self, "mantissa_bits", mantissa_bits)
        object.__setattr__(self, "bias", integer("bias", bias, 0, 127))
        object.__setattr__(self, "specials", specials)
        if exponent_bits and self.top_code >> mantissa_bits == 0:
            raise ValueError(f"{self._facts} has no normal numbers; give it more exponent_bits")
        if not -16 <= self.emax <= 127:
            raise ValueError(
                f"the largest exponent of a format must be from -16 to 127; {self._facts} "
                f"has {self.emax}, so change its bias or exponent_bits"
            )

    @classmethod
    def integer(cls, bits: int) -> Format:
        """The symmetric integer of `bits` bits, sign included."""
        return cls(0, integer("bits", bits, 2, 22) - 1)

    @classmethod
    def preset(cls, name: str) -> Format:
        """The format called `name`."""
        return FORMATS[one_of("format", name, FORMATS, also="a qat.Format")]

    @classmethod
    def from_dict(cls, values: object) -> Format:
        """The format with the fields in the mapping `values`."""
        given = known_keys("a format", values, [field.name for field in fields(cls)])
        if not {"exponent_bits", "mantissa_bits"} <= given.keys():
            raise ValueError(f"a format needs exponent_bits and mantissa_bits; got {values!r}")
        if given.get("specials", "") is None:  # as YAML reads `none`
            del given["specials"]
        return cls(**given)

    def to_dict(self) -> dict[str, Any]:
        """The fields, as plain values."""
        return asdict(self)

    @property
    def name(self) -> str | None:
        """The preset's name, or None for a custom format."""
        return next((name for name, preset in FORMATS.items() if preset == self), None)

    @property
    def bits(self) -> int:
        """The width of a code, sign included."""
        return 1 + self.exponent_bits + self.mantissa_bits

    @property
    def is_integer(self) -> bool:
        """Whether it has no exponent bits."""
        return self.exponent_bits == 0

    @property
    def has_inf(self) -> bool:
        """Whether it has codes for ±Inf."""
        return self.specials == "ieee"

    @property
    def has_nan(self) -> bool:
        """Whether it has a code for NaN."""
        return self.specials != "none"

    @property
    def has_negative_zero(self) -> bool:
        """Whether -0 has a code of its own."""
        return not self.is_integer and self.specials != "fnuz"

    @property
    def emin(self) -> int:
        """The exponent of the smallest normal number."""
        return 0 if self.is_integer else 1 - self.bias

    @property
    def emax(self) -> int:
        """The exponent of the largest value."""
        if self.is_integer:
            return self.mantissa_bits - 1
        return (self.top_code >> self.mantissa_bits) - self.bias

    @property
    def max(self) -> float:
        """The largest finite value."""
        if self.is_integer:
            return float(self.top_code)
        steps = 2**self.mantissa_bits
        return float((1 + self.top_code % steps / steps) * 2.0**self.emax)

    @property
    def top_code(self) -> int:
        """The code of the largest value."""
        reserved = {"ieee": 1 << self.mantissa_bits, "fn": 1}.get(self.specials, 0)
        return (1 << (self.bits - 1)) - 1 - reserved

    @property
    def nan_code(self) -> int:
        """The code that stands for NaN, or 0 if none does."""
        sign = 1 << (self.bits - 1)
        quiet = self.top_code + 1 + (1 << self.mantissa_bits >> 1)
        return {"none": 0, "fn": sign - 1, "fnuz": sign, "ieee": quiet}[self.specials]

    @property
    def _facts(self) -> str:
        return f"Format({self.exponent_bits}, {self.mantissa_bits}, {self.bias}, {self.specials!r})"

    def __str__(self) -> str:
        return self.name or self._facts


FORMATS = {
    "e4m3fn": Format(4, 3, specials="fn"),
    "e5m2": Format(5, 2, specials="ieee"),
    "e4m3fnuz": Format(4, 3, specials="fnuz"),
    "e5m2fnuz": Format(5, 2, specials="fnuz"),
    "e4m3b11fnuz": Format(4, 3, bias=11, specials="fnuz"),
    "e3m2": Format(3, 2),
    "e2m3": Format(2, 3),
    "e2m1": Format(2, 1),
    "int8": Format.integer(8),
    "int4": Format.integer(4),
    "int2": Format.integer(2),
    "bf16": Format(8, 7, specials="ieee"),
    "fp16": Format(5, 10, specials="ieee"),
}
