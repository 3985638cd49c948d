"""When a cast that has run may stand in for another."""

import torch
from torch import Tensor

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


def stream_of(x: Tensor) -> torch.Stream | None:
    """The stream that would cast `x`. Another would not wait for that cast, so cannot reuse it."""
    return torch.accelerator.current_stream(x.device) if x.is_cuda else None


def is_capturing() -> bool:
    """Whether a CUDA graph is being captured, which would outlive a cast from before it."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
