"""The numbers that a `Cast` comes down to. Back ends see these, and never a format's name."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cache, cached_property, lru_cache

import torch

from qat_kernels.cast import Cast
from qat_kernels.formats import FORMATS, Format

FP32_MAX = torch.finfo(torch.float32).max
E8M0_LIMIT = 127
PHILOX_ROUNDS = 7  # the fewest that pass BigCrush (Salmon et al., 2011)
PHILOX_MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
PHILOX_KEY_STEPS = (0x9E3779B9, 0xBB67AE85)
# Bit i is set where Transformer Engine's fixed signs, +++-+------+-+--, are negative.
HADAMARD_SIGNS = 0b1101_0111_1110_1000
# Below 1/BOOST, a two-level scale would overflow fp32, so the tensor is scaled up by BOOST first.
BOOST = 2.0**64


@dataclass(frozen=True)
class Grid:
    """The values of a format: near 2^e they lie 2^(clamp(e, low, high) - precision) apart."""

    low: int
    high: int
    precision: int
    largest: float
    emax: int
    signed_zero: bool
    bits: int
    is_integer: bool
    top_code: int
    has_inf: bool
    nan_code: int

    # The kernels multiply a magnitude by 2^(headroom - clamp(e)), and so round at a constant step.
    @property
    def headroom(self) -> int:
        """One for a grid that reaches 2^127, whose reciprocal is not a normal number."""
        return int(self.high == 127)

    @property
    def step(self) -> float:
        return 2.0 ** (self.headroom - self.precision)

    @property
    def reciprocal(self) -> int:
        """The bits of that multiplier are these, less the bits of 2^clamp(e)."""
        return (254 + self.headroom) << 23

    # A code's magnitude is the fp32 pattern, less `rebias`, shifted right. Below `normal`, it
    # counts last places of `anchor`, a power of two whose last place is the smallest step.
    @property
    def rebias(self) -> int:
        return (self.low + 126) << 23

    @property
    def normal(self) -> int:
        return 0x7FFFFFFF if self.is_integer else (self.low + 127) << 23

    @property
    def anchor(self) -> int:
        return (self.low + 127 + 23 - self.precision) << 23

    @classmethod
    def of(cls, element: Format, fixed_point: bool = False) -> Grid:
        """With `fixed_point`, an integer is read as MX reads it: one bit before the point."""
        shift = element.emax if fixed_point and element.is_integer else 0
        return cls(
            low=element.emin,
            high=0 if element.is_integer else min(element.emax + 1, 127),
            precision=shift if element.is_integer else element.mantissa_bits,
            largest=element.max / 2**shift,
            emax=element.emax - shift,
            signed_zero=element.has_negative_zero,
            bits=element.bits,
            is_integer=element.is_integer,
            top_code=element.top_code,
            has_inf=element.has_inf,
            nan_code=element.nan_code,
        )


SCALE_GRID = Grid.of(FORMATS["e4m3fn"])
_FP16_GRID = Grid.of(FORMATS["fp16"])
_HALF_SCALE_GRIDS = {
    "fp16": _FP16_GRID,
    "bf16": Grid.of(FORMATS["bf16"]),
    # bf16's eight significant bits, from fp16's least step of 2^-24 up to its largest binade.
    "e5m7": replace(_FP16_GRID, low=-17, precision=7, largest=255 * 2.0**8),
}
SCALE_DTYPES = {
    "fp32": torch.float32,
    "fp16": torch.float16,
    "bf16": torch.bfloat16,
    "e5m7": torch.float16,
    "e8m0": torch.uint8,
    "e4m3fn": torch.uint8,
}


@dataclass(frozen=True, eq=False)
class Plan:
    """One cast of one dtype. Plans are cached and hash by identity, which keeps launches cheap.

    Attributes:
        scale: "none", or the format of the scale.
        rule: How the scale is chosen: "threshold", "stochastic" or "mse".
        threshold: An e8m0 scale goes up a step when the significand of amax is at least this.
        overflow: What a value past the largest becomes: "saturate", "inf" or "nan".
        limit: The largest magnitude of a result that has not overflowed.
        target: The element value to which an e4m3fn scale maps a block's amax.
        second_target: The other value that "mse" tries.
        hadamard: The size of the rotation that comes first, or 0. Its result is rounded to the
            tensor's dtype, as it would be if it were stored.
    """

    grid: Grid
    scale: str
    rule: str
    threshold: float
    rounding: str
    overflow: str
    limit: float
    target: float
    second_target: float
    hadamard: int

    @property
    def threshold_bits(self) -> int:
        """The threshold as the 23 fraction bits of an fp32 amax."""
        return math.ceil((self.threshold - 1) * 2**23)

    @property
    def scale_bytes(self) -> int:
        return 0 if self.scale == "none" else SCALE_DTYPES[self.scale].itemsize

    @property
    def half_scale(self) -> bool:
        """Whether the scale has 16 bits. Elements are then divided by it, so that ties are true."""
        return self.scale in _HALF_SCALE_GRIDS

    @property
    def scale_grid(self) -> Grid:
        """The values of a 16-bit scale, or else of an e4m3fn one."""
        return _HALF_SCALE_GRIDS.get(self.scale, SCALE_GRID)

    @property
    def least_scale(self) -> float:
        """The least 16-bit scale. It is a normal fp32 number, so no hardware takes it for zero."""
        return 2.0 ** max(self.scale_grid.low - self.scale_grid.precision, -126)

    @cached_property
    def trial(self) -> Plan:
        """The plan by which "mse" judges a scale. Judging by random numbers would bias them."""
        rounding = "nearest_even" if self.rounding == "stochastic" else self.rounding
        return replace(self, rounding=rounding, overflow="saturate")

    @property
    def away_thresholds(self) -> tuple[float, float]:
        """The excess past which a positive and a negative value round away from zero."""
        never = self.grid.step * (1 - 2.0**-24)
        return {
            "nearest_away": (never / 2, never / 2),
            "up": (0.0, never),
            "down": (never, 0.0),
        }.get(self.rounding, (never, never))


# Casts that differ only in what a kernel is told at run time, such as a fixed amax, get one plan
# and so share their compiled kernels.
_shared_plan = cache(Plan)


@lru_cache(maxsize=1024)
def plan_for(cast: Cast, dtype: torch.dtype) -> Plan:
    grid = Grid.of(cast.format, fixed_point=cast.scale == "e8m0")
    nonfinite = "inf" if cast.format.has_inf else "nan"
    return _shared_plan(
        grid=grid,
        scale="none" if cast.block is None else cast.scale,
        rule=str(cast.scale_rounding)
        if cast.scale_rounding in ("stochastic", "mse")
        else "threshold",
        threshold=_threshold(cast.scale_rounding, grid),
        rounding=cast.rounding,
        overflow=nonfinite if cast.overflow == "nonfinite" else "saturate",
        limit=_limit(cast, dtype),
        # Capped, because 448 times the largest value of a format as wide as bf16 overflows.
        target=min(grid.largest, 2.0**16),
        second_target=2.0 ** min(grid.emax, 15),
        hadamard=cast.hadamard or 0,
    )


def _limit(cast: Cast, dtype: torch.dtype) -> float:
    if cast.block is not None and cast.scale != "e8m0":
        dtype = torch.float32 if dtype == torch.float64 else dtype  # these scales work in fp32
    # These scales map the largest value back to amax, so only their rounding could pass the limit.
    follows_amax = cast.block is not None and SCALE_DTYPES[cast.scale].is_floating_point
    clamps = cast.overflow == "saturate" or follows_amax
    return torch.finfo(dtype).max if clamps else math.inf


def _threshold(rule: str | float | None, grid: Grid) -> float:
    if isinstance(rule, float):
        return rule
    return {
        "ceil": math.nextafter(1, 2),
        "nearest": math.sqrt(2),
        "even": 2 - 2.0 ** -(grid.precision + 1),
        "rceil": math.nextafter(grid.largest / 2.0**grid.emax, 2),
    }.get(rule or "floor", 2.0)


def gain_unit(block_elements: int) -> float:
    """The fixed-point unit in which "mse" sums a block's gains in squared error.

    Integer sums do not depend on their order, so every back end makes the same choice. Each
    gain is clamped to ±16 first, so the sum fits in 63 bits.
    """
    return 2.0 ** (58 - block_elements.bit_length())
