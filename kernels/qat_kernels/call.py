"""What the operators hand to a fused back end."""

from typing import NamedTuple

from torch import Tensor

from qat_kernels.layout import Layout
from qat_kernels.plan import Plan


class Call(NamedTuple):
    """One cast of `x` into `out`, both dense as `layout` says. They may be the same tensor.

    Attributes:
        amax: The tensor-level amax, if it is not to be measured.
        rows: If given, `x` is a table, and line i is its row `rows[i]`.
        grad: If given, `out` gets this instead, with zeros where the cast clips.
    """

    x: Tensor
    out: Tensor
    layout: Layout
    plan: Plan
    seed: Tensor | None
    amax: Tensor | None
    rows: Tensor | None
    grad: Tensor | None
