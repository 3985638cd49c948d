"""Keeping the process's memory near what its tensors take."""

import ctypes
import sys

_M_MMAP_THRESHOLD = -3
_LARGE = 2**17  # bytes


def map_large_blocks() -> None:
    """From now on, have glibc give each large block back to the system when it is freed.

    It cannot fit an aligned block into the hole that one of the same size has left between small
    ones. So weights that are made for each product, and dropped, would each take new memory.
    """
    mallopt = getattr(ctypes.CDLL(None), "mallopt", None) if sys.platform == "linux" else None
    if mallopt is not None:
        mallopt(_M_MMAP_THRESHOLD, _LARGE)
