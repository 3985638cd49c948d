"""FBGEMM's MX4, as its Triton kernel writes it."""

from dataclasses import dataclass

from torch import Tensor

from qat.wire.codec import Codec
from qat_kernels.checks import integer, one_of
from qat_kernels.lowering.wire import MX4_THRESHOLDS, WireFormat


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
        rule = one_of("scale_rounding", self.scale_rounding, MX4_THRESHOLDS)
        object.__setattr__(self, "scale_rounding", rule)
        super().__post_init__()

    @property
    def is_random(self) -> bool:
        return self.scale_rounding == "stochastic"

    def _wire_format(self) -> WireFormat:
        return WireFormat(self.name, self.group_size, self.scale_rounding)

    def _checked_length(self, data: Tensor) -> tuple[int, Tensor | None]:
        return self._count(data, self.group_size // 2 + 1, "groups") * self.group_size, None
