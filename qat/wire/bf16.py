"""c10d's bf16 codec."""

from dataclasses import dataclass

import torch
from torch import Tensor

from qat.wire.codec import Codec
from qat_kernels.lowering.wire import WireFormat


@dataclass(frozen=True)
class BF16(Codec):
    """bf16 with ties away from zero, held in a float16 tensor as c10d holds it."""

    name = "bf16"
    container = torch.float16

    def _wire_format(self) -> WireFormat:
        return WireFormat(self.name)

    def _checked_length(self, data: Tensor) -> tuple[int, Tensor | None]:
        return data.shape[-1], None
