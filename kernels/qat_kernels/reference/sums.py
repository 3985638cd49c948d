"""The sum of a matrix's rows, in their order."""

import torch
from torch import Tensor


def sum_rows(x: Tensor, out: Tensor, divisor: int, amax: Tensor | None) -> None:
    """Write the sum of x's rows over `divisor` to `out`, and raise `amax` to its amax."""
    total = x[0].to(torch.promote_types(x.dtype, torch.float32), copy=True)
    for row in x[1:]:
        total += row
    # On a GPU, `tensor / number` multiplies by a reciprocal, which rounds twice.
    out.copy_(total / total.new_full((), divisor))
    if amax is not None:
        amax.copy_(torch.maximum(amax, out.abs().max().float()))
