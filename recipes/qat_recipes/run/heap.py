"""Keeping the process's memory near what its tensors take."""

import ctypes
import sys
from typing import Any

from lightning.pytorch import Callback

from qat.utils import trim_heap

_M_MMAP_THRESHOLD = -3
_LARGE = 2**17  # bytes


class TrimHeap(Callback):
    """Releases the free memory that a forward pass and the last gradients leave in the heap.

    It costs less time than `map_large_blocks`, under which each temporary takes new pages.
    """

    def on_train_batch_start(self, trainer: Any, module: Any, batch: Any, batch_idx: int) -> None:
        if batch_idx % trainer.accumulate_grad_batches == 0:  # sooner than Lightning would
            trainer.optimizers[0].zero_grad()

    def on_before_backward(self, *_: Any, **__: Any) -> None:
        trim_heap()


def map_large_blocks() -> None:
    """From now on, have glibc give each large block back to the system when it is freed.

    It cannot fit an aligned block into the hole that one of the same size has left between small
    ones. So weights that are made for each product, and dropped, would each take new memory.
    """
    mallopt = getattr(ctypes.CDLL(None), "mallopt", None) if sys.platform == "linux" else None
    if mallopt is not None:
        mallopt(_M_MMAP_THRESHOLD, _LARGE)
