"""One quantized layer of an export."""

from typing import Any, NamedTuple

from qat.exporting.compressed_tensors.schemes import Scheme
from qat.exporting.state import meta_copy
from qat.layers.huggingface.experts import ExpertsLayer

BLOCK_ROWS = 128


class Target(NamedTuple):
    """One quantized layer.

    Attributes:
        layer: The layer.
        scheme: Its casts.
        names: For each parameter and expert, the linear layers that the files divide it into.
    """

    layer: Any
    scheme: Scheme
    names: dict[tuple[str, int], list[str]]

    @property
    def kind(self) -> str:
        """As in the table of runtimes."""
        return "experts" if isinstance(self.layer, ExpertsLayer) else "linear"

    @property
    def is_rotated(self) -> bool:
        """Whether its inputs and its weight are rotated before their casts."""
        return self.layer.spec.weight.hadamard is not None

    @property
    def casts(self) -> str:
        """Its casts, in words."""
        return f"rotated {self.scheme}" if self.is_rotated else str(self.scheme)

    @property
    def rows(self) -> int:
        """The outputs of its first matrix."""
        part = self.layer.weight_parts()[0]
        return len(part.matrix(meta_copy(getattr(self.layer, part.name))))

    def cuts_a_block(self, rows: int) -> bool:
        """Whether a part of this many rows would end within a block."""
        return self.scheme.weight.startswith("fp8_block") and rows % BLOCK_ROWS > 0


def refusal(name: str, reason: str) -> ValueError:
    """The error for a layer that cannot be exported."""
    return ValueError(
        f"cannot export {name} as compressed-tensors: {reason}, or use format='packed'"
    )
