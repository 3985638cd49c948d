"""The sum of a matrix's rows, in their order, and its amax in the same pass."""

import struct
from functools import cache, partial
from typing import NamedTuple

import torch
from torch import Tensor

from qat_kernels.addresses import addresses
from qat_kernels.cpu import runtime
from qat_kernels.cpu.memory import MAGNITUDE, Elements
from qat_kernels.cpu.passes import raise_amax_of_rounded
from qat_kernels.cpu.vectors import (
    F32,
    I32,
    LANES,
    Value,
    Variable,
    constant,
    loop,
    maximum,
    minimum,
    vectors,
    when,
)

_COLUMNS = 8192


class _Arguments(NamedTuple):
    source: Value
    result: Value
    amax: Value
    rows: Value
    width: Value
    divisor: Value


def sum_rows(x: Tensor, out: Tensor, divisor: int, amax: Tensor | None) -> None:
    """Write the sum of x's rows over `divisor` to `out`, and raise `amax` to its amax."""
    job = struct.pack("6q", *addresses(x, out, amax), *x.shape, divisor)
    _kernel(x.dtype).run(job, -(-out.numel() // _COLUMNS), 1)


@cache
def _kernel(dtype: torch.dtype) -> runtime.Kernel:
    return runtime.Kernel(partial(_sum_task, dtype), _Arguments)


def _sum_task(dtype: torch.dtype, number: Value, job: _Arguments) -> None:
    source, result = Elements.at(job.source, dtype), Elements.at(job.result, dtype)
    left, peak = number * _COLUMNS, Variable(constant(0, I32, LANES))
    for column, count in vectors(left, minimum(left + _COLUMNS, job.width), True):
        total = Variable(source.load(column, count))
        for row in loop(1, job.rows):
            total.set(total.get() + source.load(row * job.width + column, count))
        values = total.get() / job.divisor.to(F32)
        result.store(column, count, values)
        peak.set(maximum(peak.get(), values.view(I32) & MAGNITUDE))
    with when(job.amax != 0):
        raise_amax_of_rounded(job.amax, peak.get(), dtype)
