"""Casting one tensor of every expert at once, each as its own quantizer would."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from qat.ops.amax import Phase
from qat.ops.groups import Groups
from qat.ops.quantizer import UNKNOWN, KnownAmax, Quantizer, Uncast
from qat.ops.rotation import rotated
from qat.spec import FORWARD_ROLES
from qat_kernels.functional import (
    CastState,
    checked_amax,
    draw_seed,
    measure_slices,
)


class GroupedQuantizer(Quantizer):
    """Casts a stack: of the experts' weights, or of the pages of their tokens.

    Its states hold an amax for each expert, and a seed for each slice of the stack.

    Args:
        quantizers: Each expert's own.
        groups: Where each expert's tokens are, in this call.
    """

    def __init__(self, quantizers: Sequence[Quantizer], groups: Groups) -> None:
        first = quantizers[0]
        super().__init__(first.role, first.cast, first.stored)
        self.is_precast, self._quantizers, self._groups = first.is_precast, quantizers, groups
        self._casts_stack = True
        self._casts_tokens = not self.role.startswith("weight")

    def state(
        self,
        x: Tensor,
        layer: Any,
        phase: Phase,
        backend: str,
        known: KnownAmax = UNKNOWN,
        dim: int = -1,
    ) -> CastState:
        """As `Quantizer.state`. An expert that has no token keeps its stored amax."""
        own = known.own
        if own is None and self._needs_own_amax:
            own = self._of_experts(measure_slices(x, backend, self.cast.hadamard, dim))
        amax = own if self.measures else checked_amax(x, self.cast, None)
        if self.stored is not None:
            assert own is not None
            is_used = None if self._casts_tokens else self._groups.lengths() > 0
            amax = self.stored.step_rows(own, is_used, layer, phase, self.role in FORWARD_ROLES)
            if phase == "calibrate" and self._casts_activations:
                return Uncast()
        return CastState(draw_seed(self.cast, x.device, (x.shape[0],)), amax, own)

    def apply(
        self, x: Tensor, dim: int, state: CastState, backend: str, rows: Tensor | None = None
    ) -> Tensor:
        """As `Quantizer.apply`. It waits for the device if any expert's cast is observed."""
        result = self.values(x, dim, state, backend)
        if any(quantizer.observer is not None for quantizer in self._quantizers):
            clipped = self.clip(torch.ones_like(result), x, dim, state, always=True) == 0
            self._tell_observers((rotated(x, self.cast, dim), result, clipped), dim)
        return result

    def values(
        self,
        x: Tensor,
        dim: int,
        state: CastState,
        backend: str,
        rows: Tensor | None = None,
        after: Tensor | None = None,
    ) -> Tensor:
        """As `Quantizer.values`."""
        return super().values(x, dim, self._of_slices(state), backend, None, after)

    def clip(
        self,
        grad: Tensor,
        x: Tensor,
        dim: int,
        state: CastState,
        rows: Tensor | None = None,
        always: bool = False,
    ) -> Tensor:
        """As `Quantizer.clip`."""
        return super().clip(grad, x, dim, self._of_slices(state), None, always)

    def _of_experts(self, amaxes: Tensor) -> Tensor:
        """Each expert's amax, from those of the slices."""
        if not self._casts_tokens:
            return amaxes
        # As integers, magnitudes keep their order and NaN is the largest.
        bits, experts = amaxes.view(torch.int32), self._groups.pages(self.role).experts
        largest = bits.new_zeros(self._groups.count + 1).scatter_reduce(0, experts, bits, "amax")
        return largest[:-1].view(torch.float32)

    def _of_slices(self, state: CastState) -> CastState:
        """The state with an amax for each slice. Pages of no expert take the last one's."""
        seed, amax, own = state
        if not self._casts_tokens or own is None:
            return state
        experts = self._groups.pages(self.role).experts.clamp(max=self._groups.count - 1)
        amax = amax[experts] if self.measures and amax is not None else amax
        return CastState(seed, amax, own[experts] if self.cast.block == "tensor" else None)

    def _tell_observers(self, stacks: Sequence[Tensor], dim: int) -> None:
        lengths = self._groups.lengths().tolist()
        if self._casts_tokens:
            starts = [0, *self._groups.pages(self.role).ends.tolist()]
            run = (self.cast.hadamard or 1) if dim == -2 else 1
        for i, (quantizer, length) in enumerate(zip(self._quantizers, lengths, strict=True)):
            if quantizer.observer is None or length == 0:
                continue
            if self._casts_tokens:
                rows = slice(starts[i], starts[i] + length + -length % run)
                quantizer.observer(*(stack.flatten(0, 1)[rows] for stack in stacks))
            else:
                quantizer.observer(*(stack[i] for stack in stacks))
