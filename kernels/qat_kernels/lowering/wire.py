"""The numbers that a wire format comes down to, and what its operators hand to a back end."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from qat_kernels.cast import Cast
from qat_kernels.formats import Format
from qat_kernels.lowering.plan import Plan, plan_for

# An FP8 bucket's scale is largest / (amax + FP8_EPSILON). An fp32 scale and an int32 follow it.
FP8_EPSILON = 1e-20
FP8_TRAILER = 8
# FBGEMM caps the exponent of an MX4 scale, so that no code stands for more than fp32 holds.
MX4_HIGHEST_EXPONENT = 125
# An MX4 scale goes up a step where the significand of amax is above this. The fp32 value of
# "nearest" is the last one below the square root of two. "stochastic" adds up to a half.
MX4_THRESHOLDS = {
    "floor": 2.0,
    "ceil": 1.0,
    "nearest": 1.4142135381698608,
    "even": 1.75,
    "stochastic": 1.5,
}
_FP8_FIELDS = {"forward": (4, 3, 15), "backward": (5, 2, 31)}


class WireFormat(NamedTuple):
    """A wire format, in the plain values that operators take.

    Attributes:
        kind: "fp8_rowwise", "padded_fp8_rowwise", "mx4" or "bf16".
        group: The values that share a scale. Zero where a row has one scale, or none.
        option: "forward" or "backward" for FP8, and the scale rule for MX4.
    """

    kind: str
    group: int = 0
    option: str = ""

    def groups(self, length: int) -> tuple[int, int, int]:
        """A row of `length` values as: how many groups, the codes in each, and its bytes."""
        if self.kind == "bf16":
            return 1, length, 2 * length
        if self.kind == "fp8_rowwise":
            codes = length + -length % 4
            return 1, codes, codes + FP8_TRAILER
        size = self.group // 2 + 1 if self.kind == "mx4" else self.group + FP8_TRAILER
        return -(-length // self.group), self.group, size

    def row_bytes(self, length: int) -> int:
        """The size of an encoded row of `length` values."""
        count, _, size = self.groups(length)
        return count * size


@dataclass(frozen=True, eq=False)
class WirePlan:
    """One wire format, for values of one dtype. Cached and hashed by identity, as a `Plan` is.

    Attributes:
        kind: As in `WireFormat`.
        write: How a scaled value is rounded to a code, and how MX4 chooses its scale.
        read: How a code is read, and the largest finite magnitude that a result may have.
    """

    kind: str
    write: Plan
    read: Plan


class WireCall(NamedTuple):
    """One pass of a wire codec over `rows` contiguous rows, each of `length` values.

    Attributes:
        stage: "encode" takes values to bytes, "decode" bytes to values, and "round_trip" values
            to values. The bytes may start at any address.
        groups: What `WireFormat.groups` gives for this length.
        seed: An int64 scalar, for MX4's stochastic scales.
    """

    stage: str
    source: Tensor
    result: Tensor
    plan: WirePlan
    rows: int
    length: int
    groups: tuple[int, int, int]
    seed: Tensor | None


@lru_cache(maxsize=1024)
def wire_plan(wire: WireFormat, dtype: torch.dtype, saturate: bool) -> WirePlan:
    """With `saturate`, a finite value past the largest of `dtype` is read as that largest."""
    if wire.kind == "bf16":
        write = read = _plan(Cast("bf16", rounding="nearest_away", overflow="nonfinite"))
    elif wire.kind == "mx4":
        rule = "stochastic" if wire.option == "stochastic" else None
        cast = Cast("e2m1", wire.group, "e8m0", rule, rounding="nearest_away")
        write = read = replace(
            _plan(cast), threshold=min(math.nextafter(MX4_THRESHOLDS[wire.option], 3), 2.0)
        )
    else:
        # FBGEMM never writes the top exponent, but it reads those codes as numbers.
        fields = _FP8_FIELDS[wire.option]
        write, read = _plan(Cast(Format(*fields, "ieee"))), _plan(Cast(Format(*fields)))
    limit = torch.finfo(dtype if saturate else torch.float32).max
    return WirePlan(wire.kind, write, replace(read, limit=limit))


def _plan(cast: Cast) -> Plan:
    return plan_for(cast, torch.float32)
