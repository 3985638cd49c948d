"""Sibling projections, such as q, k and v, that inference runtimes fuse into one matrix.

A fused matrix has one tensor-level scale, so in training their weights share one amax.
"""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from qat._utils import compat
from qat.layers.base import QuantLayer
from qat.layers.parent_pass import ParentPass
from qat.ops.local import local
from qat.ops.quantizer import UNKNOWN, KnownAmax, Quantizer, sharing_one_scale
from qat.ops.weight_cache import Sources
from qat_kernels.functional import is_dtensor


class FusedSiblings:
    """The children of `parent` that have these names.

    They are looked up when used, since specs change and adapters come and go. While the parent's
    forward pass runs, what one sibling has measured is kept for the others.
    """

    def __init__(self, parent: nn.Module, names: Sequence[str], parent_pass: ParentPass) -> None:
        self.names, self._pass = tuple(names), parent_pass
        # A strong reference makes a cycle, and a deleted model would hold its memory for a while.
        self._parent: Callable[[], Any] = weakref.ref(parent)
        self._kept_parent: nn.Module | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_parent": self._parent()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        parent = state["_parent"]
        vars(self).update(state, _parent=(lambda: None) if parent is None else weakref.ref(parent))

    def attach(self) -> None:
        """Tell each sibling of the others."""
        for layer in self._layers():
            vars(layer)["fused_siblings"] = self
        if self.sharing():
            self.keep_alive()

    def detach(self) -> None:
        """Undo `attach`."""
        for layer in self._layers():
            vars(layer).pop("fused_siblings", None)

    def keep_alive(self) -> None:
        """Hold the siblings for as long as any one is held, since its scale depends on them."""
        self._kept_parent = self._parent()

    def sharing(self) -> list[Any]:
        """The siblings whose weight has a scale from a measured amax."""
        return [layer for layer in self._layers() if getattr(layer, "measures_weight", False)]

    def add_sources(self, sources: Sources) -> None:
        """Add to `sources` all that the shared amax comes from."""
        parent = self._parent()
        for name in () if parent is None else self.names:
            child = parent
            for part in name.split("."):
                child = None if child is None else sources.entry(compat.child_table(child), part)
            for module in () if child is None else child.modules():
                sources.entry(vars(module), "quantizers")
                for inner in compat.child_table(module):
                    sources.entry(compat.child_table(module), inner)
        for layer in self.sharing():
            layer.add_weight_sources(sources)

    def weight_amax(
        self, layer: Any, quantizer: Quantizer, matrix: Tensor, afresh: bool
    ) -> KnownAmax:
        """The amax of `matrix`, which is the weight of `layer`, and that of all the siblings.

        With `afresh`, for a result that will outlast this pass, nothing measured earlier is used.
        """
        measured, key = self._this_pass(), (self, quantizer.cast.hadamard, matrix.dtype)
        found = measured.get(key)
        if found is None or afresh or layer.may_change_weight:
            if not (layers := self.sharing()):
                return UNKNOWN
            shard = quantizer.shard
            mesh = None if shard is None else layer.weight.device_mesh
            matrices = [matrix if x is layer else _matrix_of(x, matrix, mesh) for x in layers]
            own = [quantizer.measure(x) for x in matrices]
            # One collective serves all the siblings.
            amaxes = sharing_one_scale(own if shard is None else [*shard.maximum(torch.stack(own))])
            found = measured[key] = list(zip(layers, amaxes, strict=True))
        for sibling, amax in found:
            if sibling is layer:
                return amax
        # A replica of a sibling, as `nn.DataParallel` makes for each device.
        return KnownAmax(shared=amax.shared.to(matrix.device))

    def _layers(self) -> list[nn.Module]:
        children = [child_at(self._parent(), name) for name in self.names]
        return [_inner_layer(child) for child in children if child is not None]

    def _this_pass(self) -> dict[Any, Any]:
        kept = None if torch.compiler.is_compiling() else self._pass.kept
        return {} if kept is None else kept


def child_at(parent: nn.Module | None, name: str) -> nn.Module | None:
    """The submodule with this dotted name, or None."""
    for part in name.split("."):
        parent = getattr(parent, part, None)
    return parent if isinstance(parent, nn.Module) else None


def _inner_layer(child: nn.Module) -> nn.Module:
    """The quantized layer inside any wrappers, such as LoRA's or checkpointing's."""
    for module in child.modules():
        if isinstance(module, QuantLayer):
            return module
    return getattr(child, "base_layer", child)


def _matrix_of(sibling: Any, own: Tensor, mesh: Any) -> Tensor:
    """A sibling's weight as it will cast it, seen from a layer whose own weight is `own`.

    If tensor parallelism has split both on `mesh`, this rank's shard is enough.
    """
    weight = sibling.weight
    if weight.is_meta and not own.is_meta:
        raise RuntimeError(
            "this layer shares its weight's scale with siblings that are offloaded; keep whole "
            "blocks on one device, or use a cast with no tensor-level scale"
        )
    with torch.no_grad():
        if mesh is not None and is_dtensor(weight) and weight.device_mesh == mesh:
            return sibling.as_matrix(local(sibling.effective_weight(weight)))
        if is_dtensor(weight):  # FSDP2 has sharded it apart from this one
            weight = weight.full_tensor().to(own.dtype)
        return sibling.as_matrix(sibling.effective_weight(weight))
