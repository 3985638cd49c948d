"""The update of a stored amax."""

import torch
from torch import Tensor

from qat_kernels.lowering.call import AMAX_DECAY, AmaxUpdate


def update_amax(update: AmaxUpdate) -> Tensor:
    """Carry out `update`, and return the amax that was stored before it."""
    current, stored, row, length, rule, token, log = update
    values = stored.view(-1, length)[row]
    before = torch.where(values.max() > 0, values.max(), current)
    if token is not None and log is not None:
        log.copy_(_pushed(log, torch.stack([token, before.view(torch.int32).long()])))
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
