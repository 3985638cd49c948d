"""The GPU back end: Triton kernels, specialised for each cast."""

from qat_kernels.triton.launch import amax, cast, rotate, unpack, update_amax

__all__ = ["amax", "cast", "rotate", "unpack", "update_amax"]
