"""The CPU back end: Numba kernels that LLVM vectorises, run on torch's own threads."""

from qat_kernels.cpu.launch import amax, cast, rotate, unpack

__all__ = ["amax", "cast", "rotate", "unpack"]
