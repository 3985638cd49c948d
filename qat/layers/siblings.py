"""Sibling projections, such as q, k and v, that inference runtimes fuse into one matrix.

A fused matrix has one tensor-level scale, so in training their weights share one amax.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from qat._utils import compat
from qat.ops.quantizer import UNKNOWN, KnownAmax, Quantizer, sharing_one_scale
from qat_kernels.functional import is_dtensor


class FusedSiblings:
    """The children of `parent` that have these names.

    They are looked up when used, since specs change and adapters come and go. While the parent's
    forward pass runs, what one sibling has measured is kept for the others. It is never kept
    longer, because nothing tells us reliably when a weight has changed.
    """

    def __init__(self, parent: nn.Module, names: Sequence[str]) -> None:
        self.parent, self.names = parent, tuple(names)
        self._measured: dict[Any, Any] | None = None

    def attach(self) -> None:
        """Tell each sibling of the others, and watch the parent's forward pass."""
        for layer in self._layers():
            vars(layer)["siblings"] = self
        self.parent.register_forward_pre_hook(self._start_pass)
        self.parent.register_forward_hook(self._end_pass, always_call=True)

    def detach(self) -> None:
        """Undo `attach`."""
        for layer in self._layers():
            vars(layer).pop("siblings", None)
        compat.remove_hook(self.parent, self._start_pass)
        compat.remove_hook(self.parent, self._end_pass)

    def sharing(self) -> list[Any]:
        """The siblings whose weight has a scale from a measured amax."""
        return [layer for layer in self._layers() if getattr(layer, "measures_weight", False)]

    def weight_amax(self, layer: Any, quantizer: Quantizer, matrix: Tensor) -> KnownAmax:
        """The amax of `matrix`, which is the weight of `layer`, and that of all the siblings."""
        measured, key = self._this_pass(), (quantizer.cast.hadamard, matrix.dtype)
        if key not in measured:
            layers = self.sharing()
            matrices = [matrix if x is layer else _matrix_of(x, matrix) for x in layers]
            amaxes = sharing_one_scale([quantizer.measure(x) for x in matrices])
            measured[key] = list(zip(layers, amaxes, strict=True))
        return next((amax for other, amax in measured[key] if other is layer), UNKNOWN)

    def input_amax(self, quantizer: Quantizer, x: Tensor) -> KnownAmax:
        """The amax of `x`, which the siblings usually all take as their input."""
        # Only a tensor that counts its writes is known to be unchanged since it was measured.
        if torch.compiler.is_compiling() or x.is_inference():
            return UNKNOWN
        measured, key = self._this_pass(), (id(x), compat.write_count(x), quantizer.cast.hadamard)
        if key not in measured:
            measured[key] = x, KnownAmax(quantizer.measure(x))  # holding x keeps its id unique
        return measured[key][1]

    def _layers(self) -> list[nn.Module]:
        children = [getattr(self.parent, name, None) for name in self.names]
        return [getattr(child, "base_layer", child) for child in children if child is not None]

    # The compiler merges repeated measurements itself, and cannot keep this state in a checkpoint.
    def _this_pass(self) -> dict[Any, Any]:
        measured = None if torch.compiler.is_compiling() else self._measured
        return {} if measured is None else measured

    def _start_pass(self, *_: object) -> None:
        if not torch.compiler.is_compiling():
            self._measured = {}

    def _end_pass(self, *_: object) -> None:
        if not torch.compiler.is_compiling():
            self._measured = None


def _matrix_of(sibling: Any, own: Tensor) -> Tensor:
    """A sibling's weight as it will cast it, seen from a layer whose own weight is `own`."""
    weight = sibling.weight
    if weight.is_meta and not own.is_meta:
        raise RuntimeError(
            "this layer shares its weight's scale with siblings that are offloaded; keep whole "
            "blocks on one device, or use a cast with no tensor-level scale"
        )
    with torch.no_grad():
        if is_dtensor(weight):  # FSDP2 has sharded it apart from this one
            weight = weight.full_tensor().to(own.dtype)
        return sibling.as_matrix(sibling.effective_weight(weight))
