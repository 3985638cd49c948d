"""The sum of a matrix's rows, in their order, and its amax in the same pass."""

import numpy as np
import torch
from numba import float32, int32
from torch import Tensor

from qat_kernels.cpu import runtime
from qat_kernels.cpu.intrinsics import atomic_max, bits_of, pointer, stack
from qat_kernels.cpu.job import BF16, BUFFER, FP16, FP32, PIECE, Struct
from qat_kernels.cpu.memory import MAGNITUDE, load, store

_DTYPES = {torch.float32: FP32, torch.bfloat16: BF16, torch.float16: FP16}
_FIELDS = "dtype", "source", "result", "amax", "rows", "width", "divisor"
_JOB = np.dtype([(name, "i8") for name in _FIELDS])
# Fewer pieces than this are not worth waking another thread for.
_LEAST_PIECES = 32


def sum_rows(x: Tensor, out: Tensor, divisor: int, amax: Tensor | None) -> None:
    """Write the sum of x's rows over `divisor` to `out`, and raise `amax` to its amax."""
    (rows, width), cell = x.shape, 0 if amax is None else amax.data_ptr()
    fields = _DTYPES[x.dtype], x.data_ptr(), out.data_ptr(), cell, rows, width, divisor
    _KERNEL.run(np.array(fields, _JOB).tobytes(), -(-width // PIECE), -(-_LEAST_PIECES // rows))


def sum_pieces(begin: int, end: int, job: Struct) -> None:
    total, buffer = stack(BUFFER, float32), stack(BUFFER, float32)
    divisor, peak = float32(job.divisor), int32(0)
    for column in range(begin * PIECE, end * PIECE, PIECE):
        count = min(PIECE, job.width - column)
        for i in range(count):
            total[i] = -0.0  # adding to it changes nothing, not even a zero's sign
        for row in range(job.rows):
            values = load(job.dtype, job.source, row * job.width + column, count, buffer)
            for i in range(count):
                total[i] += values[i]
        for i in range(count):
            total[i] /= divisor
        store(job.dtype, job.result, column, count, total)
        if job.amax:
            rounded = load(job.dtype, job.result, column, count, buffer)
            for i in range(count):
                peak = max(peak, int32(bits_of(rounded[i]) & MAGNITUDE))
    if job.amax:
        atomic_max(pointer(job.amax, int32), peak)


_KERNEL = runtime.Kernel(sum_pieces, _JOB)
