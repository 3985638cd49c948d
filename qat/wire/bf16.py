"""c10d's bf16 codec."""

from dataclasses import dataclass

import torch
from torch import Tensor

from qat.wire.codec import Codec
from qat_kernels import Cast, pack

_CAST = Cast("bf16", rounding="nearest_away", overflow="nonfinite")


@dataclass(frozen=True)
class BF16(Codec):
    """bf16 with ties away from zero, held in a float16 tensor as c10d holds it."""

    name = "bf16"
    container = torch.float16

    def encoded_width(self, length: int) -> int:
        return length

    def _encode(self, rows: Tensor, seed: Tensor | None) -> Tensor:
        bits = pack(rows, _CAST).codes.view(torch.int16)
        # A cast gives every NaN one code, where c10d keeps its sign.
        return bits.bitwise_or_(rows.signbit().short() << 15).view(torch.float16)

    def _decode(self, rows: Tensor) -> Tensor:
        return rows.view(torch.bfloat16).float()
