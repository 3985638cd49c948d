"""What the linear children of one module share while its forward pass runs."""

from typing import Any

import torch
from torch import Tensor, nn

from qat._utils import compat
from qat.ops.reuse import stream_of
from qat.ops.shared_input import SharedInput


class ParentPass:
    """Follows a module's forward pass. Nothing outlasts one, as tensors may then change unseen.

    Attributes:
        kept: What the children have worked out in this pass. None between passes.
    """

    def __init__(self) -> None:
        self.kept: dict[Any, Any] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return ParentPass, ()

    def attach(self, parent: nn.Module) -> None:
        """Follow the passes of `parent`."""
        parent.register_forward_pre_hook(self._start)

    def detach(self, parent: nn.Module) -> None:
        """Undo `attach`."""
        compat.remove_hook(parent, self._start)
        compat.set_final_hook(parent, __name__, None)

    def shared_input(self, layer: nn.Module, x: Tensor) -> SharedInput | None:
        """The casts of `x`, for `layer`. Only the latest input of each width has them kept."""
        kept = self.kept
        # Only a tensor that counts its writes is known to be unchanged since it was cast.
        if kept is None or type(x) is not Tensor or x.is_inference():
            return None
        if x.is_nested or x.layout is not torch.strided:
            return None
        width, mark = x.shape[-1:], (compat.write_count(x), x.data_ptr(), stream_of(x))
        if has_foreign_hooks(layer):  # which may write through `.data`, and not be counted
            kept.pop(width, None)
            return None
        latest = kept.get(width)
        if latest is None or latest[0] is not x or latest[1] != mark:
            latest = kept[width] = x, mark, SharedInput()
        return latest[2]

    # The compiler tells forward hooks apart by their ids, so one that stayed would have each block
    # compiled anew. It merges repeated casts itself, and inside activation checkpointing it
    # refuses to change this state.
    def _start(self, parent: nn.Module, _: object) -> None:
        if not torch.compiler.is_compiling():
            self.kept = {}
            compat.set_final_hook(parent, __name__, self._end)

    def _end(self, parent: nn.Module, _: object, output: object) -> None:
        if not torch.compiler.is_compiling():
            if output is not None:  # after an error, torch is still going through the hooks
                compat.set_final_hook(parent, __name__, None)
            self.kept = None


def has_foreign_hooks(layer: nn.Module) -> bool:
    """Whether calling `layer` runs any hook but ours and those of tensor-parallel styles."""
    for hook in compat.hooks_of(layer):
        if not getattr(hook, "__module__", "").startswith(("qat.", "torch.distributed.tensor.")):
            return True
    return False
