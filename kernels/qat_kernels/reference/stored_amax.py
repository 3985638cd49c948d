"""The update of a stored amax."""

import torch
from torch import Tensor

from qat_kernels.lowering.call import AMAX_DECAY, AmaxUpdate


def update_amax(update: AmaxUpdate) -> Tensor:
    """Carry out `update`, and return the amax that was stored before it."""
    current, stored, row, length, rule, pass_id, replay = update
    values = stored.view(-1, length)[row]
    before = torch.where(values.max() > 0, values.max().float(), current)
    if pass_id is not None and replay is not None:
        replay.copy_(_pushed(replay, torch.stack([pass_id, before.view(torch.int32).long()])))
    if rule == "read":
        return before
    if rule == "delayed":
        updated = _pushed(values, current)
    else:
        updated = torch.maximum(values * AMAX_DECAY if rule == "running" else values, current)
    values.copy_(torch.where(current.isfinite() & (current > 0), updated, values))
    return before


def _pushed(history: Tensor, newest: Tensor) -> Tensor:
    return torch.cat([newest[None], history[:-1]])
