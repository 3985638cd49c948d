"""The update of a stored amax. It touches so few values that NumPy views of them will do."""

import math

import numpy as np
import torch
from torch import Tensor

from qat_kernels import addresses
from qat_kernels.lowering.call import AMAX_DECAY, AmaxUpdate

_DECAY = np.float32(AMAX_DECAY)


def update_amax(update: AmaxUpdate) -> Tensor:
    """Carry out `update`, and return the amax that was stored before it."""
    current, stored, row, length, rule, pass_id, replay = update
    with addresses.lock:
        amax, values = current.item(), stored.numpy().reshape(-1, length)[row]
    before = np.array((values[0] if length == 1 else values.max()) or amax, np.float32)
    if pass_id is not None and replay is not None:
        pairs = replay.numpy()
        pairs[1:] = pairs[:-1]
        pairs[0] = pass_id.item(), before.view(np.int32)
    if 0 < amax < math.inf:
        if rule == "running":
            values[0] = max(values[0] * _DECAY, amax)
        elif rule == "delayed":
            values[1:] = values[:-1]
            values[0] = amax
        elif rule == "calibrate":
            np.maximum(values, amax, out=values)
    return torch.from_numpy(before)
