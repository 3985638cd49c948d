"""What the operators hand to a fused back end."""

from typing import Any, NamedTuple

from torch import Tensor

from qat_kernels.lowering.layout import Layout
from qat_kernels.lowering.plan import Plan

# What a running amax is multiplied by at each update.
AMAX_DECAY = 0.99
# How many past forward passes of a layer activation checkpointing can repeat, for a delayed amax.
REPLAYABLE_PASSES = 256


class Origin(NamedTuple):
    """Where a shard starts in the whole tensor, whose random numbers it is to draw.

    A shard's seed is a vector: the seed itself, and then these.

    Attributes:
        row: The number of its first row.
        column: Where its rows start along the cast's dimension. A multiple of eight.
        band: The number of its first row of blocks.
        block: The number of the first block in each of those.
    """

    row: Any = 0
    column: Any = 0
    band: Any = 0
    block: Any = 0


def has_origin(seed: Tensor | None, layout: Layout) -> bool:
    """Whether `seed` is a shard's."""
    return seed is not None and not layout.stacked and seed.dim() == 1


class Call(NamedTuple):
    """One cast of `x` into `out`, both dense as `layout` says. They may be the same tensor.

    The plan has a rotation only where the back end's `fuses_rotation` allows it, and never with
    `rows`, `grad` or `packing`. Each amax is then that of the rotated tensor, and `own_amax` is
    given wherever the cast needs it.

    For a stack, the seed and each amax are contiguous vectors with an entry for each slice. The
    plan then has no rotation, and there are no `rows`.

    Attributes:
        amax: The amax that sets the tensor-level scale. By default, that of `x`.
        own_amax: The amax of `x`, if it is known already. That saves a pass over `x`.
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
    own_amax: Tensor | None = None
    rows: Tensor | None = None
    grad: Tensor | None = None
    packing: "Packing | None" = None


def needs_own_amax(layout: Layout, plan: Plan, given_amax: Tensor | None) -> bool:
    """Whether a cast depends on its whole tensor's amax, and so takes a pass to measure it."""
    return layout.whole or (plan.scale == "e4m3fn" and given_amax is None)


class Packing(NamedTuple):
    """The packed form of a matrix, for a kernel to write or to read.

    For a stack, each tensor is bytes, with a row for each slice. Rows may start at any address,
    and those of `amax` lie as far apart as those of `scales`.

    Attributes:
        codes: Bytes, `slot` bits to a code. Each line is padded to a whole byte.
        scales: One for each block: fp32, 16 bits or a byte.
        amax: The fp32 amax above e4m3fn scales. Packing writes it, if it is given.
    """

    codes: Tensor
    slot: int
    scales: Tensor
    amax: Tensor | None = None


class AmaxUpdate(NamedTuple):
    """One update of a stored amax. Back ends return the amax that was stored before it.

    Where nothing was stored, which zero marks, they return `current`.

    Attributes:
        current: The amax of the tensor at hand. One that is zero or not finite is not stored.
        stored: A contiguous fp32 buffer, of rows that hold one running maximum or one history.
        row: Which of those rows to use.
        length: The values in a row.
        rule: "read" changes nothing; "calibrate" raises each value to `current`; "running"
            decays the value first; "delayed" pushes `current` on the front of the history.
        pass_id: If given, it and the bits of the result are pushed on the front of `replay`.
        replay: int64, `REPLAYABLE_PASSES` such pairs.
    """

    current: Tensor
    stored: Tensor
    row: int
    length: int
    rule: str
    pass_id: Tensor | None = None
    replay: Tensor | None = None
