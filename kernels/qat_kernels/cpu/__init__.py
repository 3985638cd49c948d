"""The CPU back end: vector kernels that LLVM compiles for each cast, run on torch's threads."""

from qat_kernels.cpu.launch import (
    amax,
    cast,
    fuses_rotation,
    rotate,
    rotated_amax,
    slice_amax,
    unpack,
    wire,
)
from qat_kernels.cpu.stored_amax import update_amax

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
