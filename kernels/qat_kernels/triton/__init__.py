"""The GPU back end: Triton kernels, specialised for each cast."""

from qat_kernels.triton.launch import amax, cast, rotate, unpack

__all__ = ["amax", "cast", "rotate", "unpack"]
