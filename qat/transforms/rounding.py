"""GPTQ on one matrix (Frantar et al., 2023), such that the layer's own cast gives its codes back.

A layer stores no scales: it works each one out from its block's largest magnitude. So that element
is held where it is when the block's turn comes, and no other may pass it. The same goes for the
largest of a whole tensor, which siblings may share.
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

_PANEL = 128  # columns whose errors reach the later ones in one product


class Rounded(NamedTuple):
    """A solved matrix.

    Attributes:
        matrix: What to store.
        values: What the layer's cast makes of that, after any rotation.
    """

    matrix: Tensor
    values: Tensor


def rounded(weight: QuantizedWeight, moments: Moments) -> Rounded:
    """Round a weight column by column, and make up for each error in the columns still to come."""
    original, cast = weight.matrix, weight.quantizer.cast
    plain, start = cast.replace(hadamard=None), rotated(original, cast, -1).float()
    amax, pins = _tensor_amax(weight, start)
    groups, width, _ = moments.feedback.shape
    length = start.shape[1]
    _, run = cast.block_shape(*start.shape)

    # A convolution's row holds a run of channels for each place in its kernel.
    def columns(matrix: Tensor) -> Tensor:
        return matrix.reshape(groups, -1, width).mT.contiguous()

    work, pinned = columns(start), columns(pins)
    work = work + moments.correction.mT @ work
    values, anchored = torch.empty_like(work), torch.empty_like(work)
    for place in range(0, width, length):
        for first in range(place, place + length, run):
            span = slice(first, min(first + run, place + length))
            block = work[:, span].to(original.dtype, copy=True).float()
            if amax is not None:
                block = torch.where(pinned[:, span] != 0, pinned[:, span], block.clamp(-amax, amax))
            limits = _limits(block, pinned[:, span] != 0, plain, amax)
            _round_columns(work, values, span, limits, moments.feedback, plain)
            inside = values[:, span].clamp(-limits.peak, limits.peak)
            anchored[:, span] = torch.where(limits.is_held, block, inside)

    values, anchored = (x.mT.reshape(start.shape) for x in (values, anchored))
    on_grid = values if amax is None else torch.where(pins != 0, pins, values.clamp(-amax, amax))
    on_grid, anchored = (
        unrotated(x, cast, -1, original.shape[1]).to(original.dtype) for x in (on_grid, anchored)
    )
    # Values on the grid can give another scale, as 6 plus a rounding error does under `rceil`.
    again = fake_quant(rotated(on_grid, cast, -1), plain, amax=amax)
    values = values.to(original.dtype)
    moved = _over_bands((again != values).any(1, keepdim=True).float(), plain) > 0
    return Rounded(torch.where(moved, anchored, on_grid), values)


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
    """For one column of blocks. Each broadcasts to [groups, columns, rows].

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


def _limits(block: Tensor, is_pinned: Tensor, cast: Cast, amax: Tensor | None) -> _Limits:
    matrix = block.mT.flatten(0, 1)
    elements, scale = elements_and_scales(matrix, cast, None, amax)
    plan = plan_for(cast, torch.float32)
    if amax is not None and cast.scale == "e4m3fn":
        scale = two_level_decode(scale, amax, plan)
    # Under an e8m0 scale, an integer stands for a fraction.
    unit = plan.grid.largest / plan_for(Cast(cast.format), torch.float32).grid.largest
    elements, scale = elements / unit, scale * unit
    height, _ = cast.block_shape(*matrix.shape)
    scale = scale.repeat_interleave(height, 0)[: len(matrix)]
    size, place = matrix.abs().max(1, keepdim=True)
    peak = _over_bands(size, cast)
    top = _over_bands(elements.abs().amax(1, keepdim=True), cast)
    is_held = torch.zeros_like(matrix, dtype=torch.bool).scatter(1, place, size == peak)
    is_held |= is_pinned.mT.flatten(0, 1)
    bounds = (torch.where(is_held, elements, bound) for bound in (-top, top))
    parts = scale, peak, is_held, *bounds
    return _Limits(*(x.unflatten(0, (len(block), -1)).mT.contiguous() for x in parts))


def _over_bands(column: Tensor, cast: Cast) -> Tensor:
    """For each row, the largest entry among the rows that share its blocks."""
    height, _ = cast.block_shape(len(column), 1)
    bands = pad(column, (0, 0, 0, -len(column) % height)).view(-1, height)
    return bands.amax(1, keepdim=True).repeat_interleave(height, 0)[: len(column)]


def _round_columns(
    work: Tensor, values: Tensor, span: slice, limits: _Limits, feedback: Tensor, cast: Cast
) -> None:
    """Fill `span` of `values`, and pass the errors on in `work`."""
    element, scale = Cast(cast.format), limits.scale[:, 0]
    divisor = torch.where(scale > 0, scale, 1)
    for first in range(span.start, span.stop, _PANEL):
        stop = min(first + _PANEL, span.stop)
        for j in range(first, stop):
            column, own = work[:, j], j - span.start
            scaled = (column / divisor).clamp_(limits.lowest[:, own], limits.highest[:, own])
            column -= torch.mul(fake_quant(scaled, element), scale, out=values[:, j])
            later = slice(j + 1, stop)
            work[:, later].addcmul_(feedback[:, j, later, None], column[:, None], value=-1)
        # The columns that are done now hold their errors.
        work[:, stop:] -= feedback[:, first:stop, stop:].mT @ work[:, first:stop]
