"""Giving freed memory back to the system."""

import ctypes
import sys

# glibc keeps what is freed below any small block that lives on. Other C libraries lack this call.
_trim = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None


def trim_heap() -> None:
    """Return the heap's free pages, after dropping large tensors that lay on the CPU."""
    if _trim is not None:
        _trim(ctypes.c_size_t(0))
