"""The sum of a matrix's rows, in their order, and its amax in the same pass."""

from functools import lru_cache

import triton
import triton.language as tl
from torch import Tensor

from qat_kernels.triton.launch import Launcher
from qat_kernels.triton.numbers import (
    MAGNITUDE,
    NAN,
    bits_of,
    constant,
    float_of,
    load_fp32,
    store_rounded,
)

_COLUMNS = 4096


def sum_rows(x: Tensor, out: Tensor, divisor: int, amax: Tensor | None) -> None:
    """Write the sum of x's rows over `divisor` to `out`, and raise `amax` to its amax."""
    _launcher(*x.shape, divisor)(x, out, amax)


@lru_cache(maxsize=4096)
def _launcher(rows: int, width: int, divisor: int) -> Launcher:
    return Launcher(sum_columns, triton.cdiv(width, _COLUMNS), 8, width, rows, divisor, _COLUMNS)


@triton.jit
def sum_columns(
    source: tl.tensor,
    result: tl.tensor,
    amax: tl.tensor,
    width: tl.tensor,
    ROWS: tl.constexpr,
    DIVISOR: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    column = tl.program_id(0).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)
    mask = column < width
    total = load_fp32(source + column, mask)
    for _ in range(1, ROWS):
        source += width
        total += load_fp32(source + column, mask)
    if DIVISOR & (DIVISOR - 1) == 0:
        total *= constant(1 / DIVISOR)  # exact, and far cheaper than a division
    else:
        total = tl.div_rn(total, tl.full(total.shape, DIVISOR, tl.float32))
    store_rounded(result + column, total, mask)

    if amax is not None:
        # Rounding keeps the order, so the largest rounded value is the largest value, rounded.
        largest = tl.minimum(tl.max(bits_of(total) & MAGNITUDE), NAN)
        if result.dtype.element_ty == tl.bfloat16:
            largest = (largest + 0x7FFF + ((largest >> 16) & 1)) >> 16 << 16
        else:
            largest = bits_of(float_of(largest).to(result.dtype.element_ty).to(tl.float32))
        tl.atomic_max(amax.to(tl.pointer_type(tl.int32)), largest & MAGNITUDE, sem="relaxed")
