"""When a cast that has run may stand in for another."""

import torch

from qat._utils import compat
from qat_kernels.compat import dispatcher_is_watched, in_forward_mode


class SeesEveryCast(compat.TorchDispatchMode):
    """A dispatch mode under which no cast is reused."""


def may_reuse() -> bool:
    """False where operators are recorded, as the record must hold all that a result comes from."""
    if torch.compiler.is_compiling() or in_forward_mode():
        return False
    return not dispatcher_is_watched() or not (
        compat.is_recording() or any(isinstance(m, SeesEveryCast) for m in compat.dispatch_modes())
    )
