"""The operator that adds up what the ranks of a collective sent."""

from torch import Tensor

from qat_kernels.ops.library import backend_module, register


def run_sum_rows(x: Tensor, divisor: int, backend: str, amax: Tensor | None = None) -> Tensor:
    """The sum of a matrix's rows over `divisor`, in fp32 or wider and in the rows' order.

    It is rounded once to x's dtype. An fp32 `amax` that holds zero gets its largest magnitude.
    """
    out = x.new_empty(x.shape[1])
    if x.numel() == 0:
        return out.zero_()
    backend_module(f"{backend}.sums").sum_rows(x.contiguous(), out, divisor, amax)
    return out


sum_rows = register(
    "sum_rows(Tensor x, int divisor, str backend) -> Tensor",
    run_sum_rows,
    lambda x, *_: x.new_empty(x.shape[1]),
)
