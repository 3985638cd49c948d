"""The GPU back end: Triton kernels, specialised for each cast."""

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
from qat_kernels.triton.wire_launch import wire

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
