"""FBGEMM's MX4, as its Triton kernel writes it."""

from dataclasses import dataclass

import torch
from torch import Tensor

from qat.wire.codec import Codec, padded_groups
from qat_kernels import Cast, Packed, pack
from qat_kernels.checks import integer, one_of
from qat_kernels.reference.noise import block_noise
from qat_kernels.reference.rounding import power_of_two, significand_and_exponent

# The scale goes up a step where the significand of amax is above this. The fp32 value of
# "nearest" is the last one below the square root of two.
_THRESHOLDS = {"floor": 2.0, "ceil": 1.0, "nearest": 1.4142135381698608, "even": 1.75}
_ELEMENTS = Cast("e2m1", rounding="nearest_away")
_LOWEST, _HIGHEST, _NAN = -127, 125, 255


@dataclass(frozen=True)
class MX4(Codec):
    """Groups of e2m1 codes, rounded with ties away from zero, each followed by an e8m0 scale.

    `scale_rounding` has FBGEMM's meanings, which are not `Cast`'s: "even" goes up above 1.75,
    and "stochastic" with probability max(0, 2s - 3).

    Args:
        group_size: The codes that share a scale, an even number.
        scale_rounding: FBGEMM's rule: "floor", "ceil", "nearest", "even" or "stochastic".
    """

    name = "mx4"
    group_size: int = 32
    scale_rounding: str = "even"

    def __post_init__(self) -> None:
        if integer("group_size", self.group_size, 2, 2**20) % 2:
            raise ValueError(f"group_size must be even; got {self.group_size}")
        rule = one_of("scale_rounding", self.scale_rounding, [*_THRESHOLDS, "stochastic"])
        object.__setattr__(self, "scale_rounding", rule)
        super().__post_init__()

    @property
    def is_random(self) -> bool:
        return self.scale_rounding == "stochastic"

    def encoded_width(self, length: int) -> int:
        return -(-length // self.group_size) * (self.group_size // 2 + 1)

    def _encode(self, rows: Tensor, seed: Tensor | None) -> Tensor:
        groups = padded_groups(rows, self.group_size)
        amax = torch.linalg.vector_norm(groups, torch.inf, dim=2)
        significand, exponent = significand_and_exponent(amax)
        threshold: Tensor | float = _THRESHOLDS.get(self.scale_rounding, 1.5)
        if seed is not None and self.is_random:
            numbers = torch.arange(len(rows), device=rows.device)
            threshold = threshold + block_noise(seed, numbers, amax.shape[1]) / 2
        shared = (exponent + (significand > threshold) - _ELEMENTS.format.emax).clamp(
            _LOWEST, _HIGHEST
        )
        shared = torch.where(amax == 0, _LOWEST, shared)

        scaled = (groups * power_of_two(-shared)[..., None]).nan_to_num_(0)
        codes = pack(scaled, _ELEMENTS).codes.view(*amax.shape, -1)
        scales = torch.where(amax.isfinite(), shared + 127, _NAN).byte()
        return torch.cat([codes, scales[..., None]], 2)

    def _decode(self, rows: Tensor) -> Tensor:
        groups = self._split(rows, self.group_size // 2 + 1, "groups")
        shape = len(rows), groups.shape[1] * self.group_size
        if groups.numel() == 0:
            return rows.new_empty(shape, dtype=torch.float32)
        cast = Cast("e2m1", self.group_size, "e8m0")
        return Packed(
            groups[..., :-1].flatten(1), groups[..., -1], None, cast, shape, torch.float32, 1
        ).unpack()
