"""The CPU back end: Numba kernels that LLVM vectorises, run on torch's own threads."""

from qat_kernels.cpu.launch import amax, cast, rotate, unpack
from qat_kernels.cpu.stored_amax import update_amax

__all__ = ["amax", "cast", "rotate", "unpack", "update_amax"]
