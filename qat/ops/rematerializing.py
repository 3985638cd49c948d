"""Weights that the backward pass recomputes, as saving them would double a model's memory."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from qat._utils import compat
from qat.ops.contents import Place

_RECIPE = "_qat_made_by"


def made_by(weight: Tensor, make: Callable[..., Tensor], tensors: Sequence[Tensor]) -> None:
    """Note that `make(*tensors)` gives `weight` again, with its bits and its strides."""
    if _is_eager():
        vars(weight)[_RECIPE] = make, tensors


def saved_for(weight: Tensor) -> tuple[Callable[..., Tensor] | None, Sequence[Tensor]]:
    """What gives `weight` back, and the tensors to save for that; or None, and the weight."""
    if not _is_eager():
        return None, (weight,)
    base = weight if (viewed := compat.view_base(weight)) is None else viewed
    # For one expert of a stack, making all of them would cost more than it saves.
    if _RECIPE not in vars(base) or base.numel() != weight.numel():
        return None, (weight,)
    (make, tensors), place = vars(base)[_RECIPE], Place.of(weight)
    return lambda *saved: place.within(make(*saved)), tensors


def _is_eager() -> bool:
    """The compiler decides for itself what to save."""
    return not (torch.compiler.is_compiling() or compat.is_recording())
