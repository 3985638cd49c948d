"""The GPU back end: Triton kernels, specialised for each cast."""

from qat_kernels.reference.wire import wire
from qat_kernels.triton.launch import (
    amax,
    cast,
    fuses_rotation,
    rotate,
    rotated_amax,
    slice_amax,
    unpack,
    update_amax,
)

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
