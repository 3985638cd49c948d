"""GPTQ on one matrix (Frantar et al., 2023), such that the layer's own cast gives its codes back.

A layer stores no scales: it works each one out from its block's largest magnitude. So that element
is held where it is, and no other may pass it. The same goes for the largest of a whole tensor,
which siblings may share.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from qat.exporting.weights import QuantizedWeight
from qat.ops.rotation import rotated, unrotated
from qat.transforms.moments import Moments
from qat_kernels import Cast, fake_quant
from qat_kernels.functional import default_backend
from qat_kernels.lowering.plan import plan_for
from qat_kernels.reference.cast import elements_and_scales
from qat_kernels.reference.scales import two_level_decode

_PANEL = 64  # columns whose errors reach the later ones in one product


class Rounded(NamedTuple):
    """A solved matrix.

    Attributes:
        matrix: What to store.
        values: What the layer's cast makes of that, after any rotation.
    """

    matrix: Tensor
    values: Tensor


def rounded(weight: QuantizedWeight, moments: Moments, on_grid: bool) -> Rounded:
    """Round a weight column by column, and make up for each error in the columns still to come.

    Unless it is to be `on_grid`, each weight is stored as it was just before it was rounded.
    """
    original, cast = weight.matrix, weight.quantizer.cast
    plain, start = cast.replace(hadamard=None), rotated(original, cast, -1).float()
    amax, pins = _tensor_amax(weight, start)
    groups, width, _ = moments.feedback.shape

    # A convolution's row holds a run of channels for each place in its kernel.
    def columns(matrix: Tensor) -> Tensor:
        by_columns = matrix.reshape(groups, -1, width).mT
        return by_columns.take_along_dim(moments.order[..., None], 1).contiguous()

    ideal = start.reshape(groups, -1, width)
    ideal = ideal + ideal @ moments.correction
    best = ideal.reshape(start.shape).to(original.dtype).float()
    if amax is not None:
        best = torch.where(pins != 0, pins, best.clamp(-amax, amax))
    limits = _limits(best, pins != 0, plain, amax)
    bounds = map(columns, (limits.scale, limits.lowest, limits.highest))
    values, errors = (
        x.take_along_dim(moments.order.argsort()[..., None], 1).mT.reshape(start.shape)
        for x in _round_columns(columns(ideal), *bounds, feedback=moments.feedback, cast=plain)
    )

    def anchored(x: Tensor) -> Tensor:
        return torch.where(limits.is_held, best, x.clamp(-limits.peak, limits.peak))

    def as_stored(x: Tensor) -> Tensor:
        return unrotated(x, cast, -1, original.shape[1]).to(original.dtype)

    if not on_grid:
        wanted = anchored(values + errors)
    elif amax is not None:
        wanted = torch.where(pins != 0, pins, values.clamp(-amax, amax))
    else:
        wanted = values
    wanted, safe = as_stored(wanted), as_stored(anchored(values))
    # Values on the grid can give another scale, as 6 plus a rounding error does under `rceil`.
    again = fake_quant(rotated(wanted, cast, -1), plain, amax=amax)
    values = values.to(original.dtype)
    height, _ = cast.block_shape(*start.shape)
    moved = _over_bands((again != values).any(1, keepdim=True).float(), height) > 0
    return Rounded(torch.where(moved, safe, wanted), values)


def _tensor_amax(weight: QuantizedWeight, start: Tensor) -> tuple[Tensor | None, Tensor]:
    """The amax of any tensor-level scale, and zeros but for the element that it comes from."""
    quantizer, pins = weight.quantizer, start.new_zeros(start.shape)
    if not quantizer.cast.has_tensor_scale:
        return None, pins
    x = quantizer.operand(weight.matrix, -1)
    state = quantizer.state(x, weight.layer, "eval", default_backend(x), weight.known_amax)
    amax = state.own_amax if state.amax is None else state.amax
    if start.abs().max() == amax:
        place = start.abs().argmax()
        pins.view(-1)[place] = start.flatten()[place]
    return amax, pins


class _Limits(NamedTuple):
    """Each has the matrix's shape.

    Attributes:
        scale: What an element is multiplied by.
        peak: The block's largest magnitude.
        is_held: Where that lies.
        lowest: The least element that each place may take.
        highest: The greatest.
    """

    scale: Tensor
    peak: Tensor
    is_held: Tensor
    lowest: Tensor
    highest: Tensor


def _limits(matrix: Tensor, is_pinned: Tensor, cast: Cast, amax: Tensor | None) -> _Limits:
    elements, scale = elements_and_scales(matrix, cast, None, amax)
    plan = plan_for(cast, torch.float32)
    if amax is not None and cast.scale == "e4m3fn":
        scale = two_level_decode(scale, amax, plan)
    # Under an e8m0 scale, an integer stands for a fraction.
    unit = plan.grid.largest / plan_for(Cast(cast.format), torch.float32).grid.largest
    elements, scale = elements / unit, scale * unit
    (rows, length), (height, run) = matrix.shape, cast.block_shape(*matrix.shape)

    def runs(x: Tensor) -> Tensor:
        return pad(x.abs(), (0, -length % run)).view(rows, -1, run)

    def along_runs(x: Tensor) -> Tensor:
        return x.repeat_interleave(run, 1)[:, :length]

    size, place = runs(matrix).max(2)
    peak, top = _over_bands(size, height), along_runs(_over_bands(runs(elements).amax(2), height))
    place += torch.arange(0, length, run, device=place.device)
    is_held = torch.zeros_like(is_pinned).scatter(1, place, size == peak) | is_pinned
    bounds = (torch.where(is_held, elements, bound) for bound in (-top, top))
    scale = along_runs(scale.repeat_interleave(height, 0)[:rows])
    return _Limits(scale, along_runs(peak), is_held, *bounds)


def _over_bands(x: Tensor, height: int) -> Tensor:
    """For each entry, the largest in its column among the rows that share its blocks."""
    bands = pad(x, (0, 0, 0, -len(x) % height)).unflatten(0, (-1, height))
    return bands.amax(1).repeat_interleave(height, 0)[: len(x)]


def _round_columns(
    work: Tensor, scale: Tensor, lowest: Tensor, highest: Tensor, *, feedback: Tensor, cast: Cast
) -> tuple[Tensor, Tensor]:
    """The values of [groups, columns, rows], and `work`, which ends as each one's error."""
    element, values, width = Cast(cast.format), torch.empty_like(work), work.shape[1]
    divisor = torch.where(scale > 0, scale, 1)
    for first in range(0, width, _PANEL):
        stop = min(first + _PANEL, width)
        for j in range(first, stop):
            column = work[:, j]
            scaled = (column / divisor[:, j]).clamp_(lowest[:, j], highest[:, j])
            column -= torch.mul(fake_quant(scaled, element), scale[:, j], out=values[:, j])
            later = slice(j + 1, stop)
            work[:, later].addcmul_(feedback[:, j, later, None], column[:, None], value=-1)
        # The columns that are done now hold their errors.
        work[:, stop:] -= feedback[:, first:stop, stop:].mT @ work[:, first:stop]
    return values, work
