"""The CPU back end: Numba kernels that LLVM vectorises, run on torch's own threads."""

from qat_kernels.cpu.launch import (
    amax,
    cast,
    fuses_rotation,
    rotate,
    rotated_amax,
    slice_amax,
    unpack,
)
from qat_kernels.cpu.stored_amax import update_amax
from qat_kernels.reference.wire import wire

__all__ = [
    "amax",
    "cast",
    "fuses_rotation",
    "rotate",
    "rotated_amax",
    "slice_amax",
    "unpack",
    "update_amax",
    "wire",
]
