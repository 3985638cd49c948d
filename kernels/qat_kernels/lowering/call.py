"""What the operators hand to a fused back end."""

from typing import NamedTuple

from torch import Tensor

from qat_kernels.lowering.layout import Layout
from qat_kernels.lowering.plan import Plan


class Call(NamedTuple):
    """One cast of `x` into `out`, both dense as `layout` says. They may be the same tensor.

    Attributes:
        amax: The tensor-level amax, if it is not to be measured.
        rows: If given, `x` is a table, and line i is its row `rows[i]`.
        grad: If given, `out` gets this instead, with zeros where the cast clips.
        packing: If given, codes and scales go there, and nothing to `out`.
    """

    x: Tensor
    out: Tensor
    layout: Layout
    plan: Plan
    seed: Tensor | None
    amax: Tensor | None
    rows: Tensor | None
    grad: Tensor | None
    packing: "Packing | None" = None


class Packing(NamedTuple):
    """The packed form of a matrix, for a kernel to write or to read.

    Attributes:
        codes: Bytes, `slot` bits to a code, with no gap between rows.
        scales: One for each block: fp32, or a byte.
        table: For reading one-byte scales, what each of the 256 stands for.
    """

    codes: Tensor
    slot: int
    scales: Tensor
    table: Tensor | None = None
