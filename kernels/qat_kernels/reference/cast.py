"""Fake quantization: cut into blocks, choose each block's scale, round, and scale back."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from qat_kernels.cast import Cast
from qat_kernels.lowering.call import Origin
from qat_kernels.lowering.plan import FP32_MAX, Plan, gain_unit, plan_for
from qat_kernels.reference.noise import block_noise, element_noise
from qat_kernels.reference.rounding import (
    power_of_two,
    round_to_grid,
    settle_overflow,
    significand_and_exponent,
)
from qat_kernels.reference.scales import Scale, e8m0_scale, fp32_scale, half_scale, two_level_scale

_WITHIN_BLOCK = (1, 3)


class _Blocks:
    """A tensor as [rows of blocks, block height, blocks per row, block length], zero-padded."""

    def __init__(self, x: Tensor, cast: Cast, dim: int, numbers: Tensor | None) -> None:
        self.dim, self.shape = dim, x.movedim(dim, -1).shape
        self.rows, self.length = x.numel() // x.shape[dim], x.shape[dim]
        self.height, self.run = cast.block_shape(self.rows, self.length)
        # Random numbers follow a row's number, which for a gathered row is its place in the table.
        self.numbers = torch.arange(self.rows, device=x.device) if numbers is None else numbers
        self.band_numbers = self.numbers[:: self.height] // self.height * (cast.block != "tensor")
        self.values = self.cut(_widen(x, cast).movedim(dim, -1).reshape(self.rows, self.length))
        self.amax = self.values.abs().amax(_WITHIN_BLOCK, keepdim=True)

    def cut(self, matrix: Tensor) -> Tensor:
        matrix = pad(matrix, (0, -self.length % self.run, 0, -self.rows % self.height))
        return matrix.reshape(-1, self.height, matrix.shape[1] // self.run, self.run)

    def join(self, blocks: Tensor) -> Tensor:
        matrix = blocks.flatten(2).flatten(0, 1)[: self.rows, : self.length]
        return matrix.reshape(self.shape).movedim(-1, self.dim)


def fake_quant(
    x: Tensor,
    cast: Cast,
    dim: int,
    seed: Tensor | None,
    amax: Tensor | None,
    numbers: Tensor | None,
) -> Tensor:
    """The values that `x` has after the cast, in x's dtype."""
    plan, blocks = plan_for(cast, x.dtype), _Blocks(x, cast, dim, numbers)
    elements, scale = _quantize(blocks, plan, seed, amax)
    return to_dtype(blocks.join(rescaled(elements, scale.decode, plan)), x.dtype)


def elements_and_scales(
    matrix: Tensor, cast: Cast, seed: Tensor | None, amax: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The values that a matrix's codes stand for, and the stored scale of each block."""
    blocks = _Blocks(matrix, cast, 1, None)
    elements, scale = _quantize(blocks, plan_for(cast, matrix.dtype), seed, amax)
    return blocks.join(elements), scale.stored.expand_as(blocks.amax)[:, 0, :, 0]


def rescaled(elements: Tensor, decode: Tensor, plan: Plan) -> Tensor:
    result = elements * decode
    return torch.where(elements.isfinite(), result.clamp(-plan.limit, plan.limit), result)


def to_dtype(x: Tensor, dtype: torch.dtype) -> Tensor:
    result = x.to(dtype)
    return result.masked_fill(result.isnan(), torch.nan)  # one NaN, whatever the payload was


def _quantize(
    blocks: _Blocks, plan: Plan, seed: Tensor | None, amax: Tensor | None
) -> tuple[Tensor, Scale]:
    scale, noise = _choose_scale(blocks, plan, seed, amax), None
    if seed is not None and plan.rounding == "stochastic":
        key, origin = _key_and_origin(seed)
        rows = blocks.numbers + origin.row
        noise = blocks.cut(element_noise(key, rows, blocks.length, origin.column))
    rounded = round_to_grid(_scaled(blocks, scale, plan), plan.grid, plan.rounding, noise)
    elements = torch.where(
        _fits_by_construction(blocks, plan, amax),
        settle_overflow(rounded, plan.grid, "saturate"),
        settle_overflow(rounded, plan.grid, plan.overflow),
    )
    poisoned = _poisoned(blocks, plan, amax)
    decode, stored = (
        torch.where(poisoned, torch.nan, part) for part in (scale.decode, scale.stored)
    )
    return torch.where(poisoned, torch.nan, elements), scale._replace(decode=decode, stored=stored)


def clip_gradient(
    grad: Tensor,
    x: Tensor,
    cast: Cast,
    dim: int,
    seed: Tensor | None,
    amax: Tensor | None,
    numbers: Tensor | None,
) -> Tensor:
    """`grad`, with zeros where the scaled `x` lies strictly beyond the largest value."""
    plan, blocks = plan_for(cast, x.dtype), _Blocks(x, cast, dim, numbers)
    scale = _choose_scale(blocks, plan, seed, amax)
    beyond = _scaled(blocks, scale, plan).abs() > plan.grid.largest
    exempt = _fits_by_construction(blocks, plan, amax) | _poisoned(blocks, plan, amax)
    return grad.masked_fill(blocks.join(beyond & ~exempt), 0)


def _key_and_origin(seed: Tensor) -> tuple[Tensor, Origin]:
    key, *origin = seed.reshape(-1)
    return key, Origin(*origin)


def _widen(x: Tensor, cast: Cast) -> Tensor:
    if x.dtype != torch.float64:
        return x.float()
    if cast.block is None or cast.scale == "e8m0":
        return x  # these casts round once, so they take fp64 as it is
    return torch.where(x.isinf(), x, x.clamp(-FP32_MAX, FP32_MAX)).float()


def _choose_scale(blocks: _Blocks, plan: Plan, seed: Tensor | None, given: Tensor | None) -> Scale:
    if plan.scale == "none":
        one = blocks.values.new_ones(())
        return Scale(one, one, one)
    if plan.scale == "e4m3fn":
        tensor_amax = blocks.amax.max() if given is None else given.abs()
        scale = two_level_scale(blocks.amax, tensor_amax, plan, plan.target)
        if plan.rule != "mse":
            return scale
        other = two_level_scale(blocks.amax, tensor_amax, plan, plan.second_target)
        return _better(scale, other, blocks, plan)

    amax = blocks.amax if given is None else given.abs().expand_as(blocks.amax)
    if plan.scale == "fp32":
        return fp32_scale(amax, plan)
    if plan.half_scale:
        return half_scale(amax, plan)
    if plan.rule == "mse":
        return _better(e8m0_scale(amax, plan, False), e8m0_scale(amax, plan, True), blocks, plan)
    significand, _ = significand_and_exponent(amax)
    if seed is not None and plan.rule == "stochastic":
        key, origin = _key_and_origin(seed)
        noise = block_noise(key, blocks.band_numbers + origin.band, amax.shape[2], origin.block)
        return e8m0_scale(amax, plan, significand - 1 > noise.view_as(amax))
    threshold = plan.threshold if amax.dtype == torch.float64 else 1 + plan.threshold_bits / 2**23
    return e8m0_scale(amax, plan, significand >= threshold)


def _better(first: Scale, second: Scale, blocks: _Blocks, plan: Plan) -> Scale:
    """Per block, `second` if it lowers the squared error."""
    _, exponent = significand_and_exponent(blocks.amax)
    norm = power_of_two(1 - exponent.clamp(-126, 127))

    def error(scale: Scale) -> Tensor:
        rounded = round_to_grid(_scaled(blocks, scale, plan), plan.grid, plan.trial.rounding)
        saturated = settle_overflow(rounded, plan.grid, "saturate")
        return (blocks.values - rescaled(saturated, scale.decode, plan)) * norm

    before, after = error(first), error(second)
    gain = ((before - after) * (before + after)).nan_to_num(0).clamp(-16, 16)
    total = (gain * gain_unit(blocks.height * blocks.run)).long().sum(_WITHIN_BLOCK, keepdim=True)
    pairs = zip(second[:3], first[:3], strict=True)
    encode, decode, stored = (torch.where(total > 0, *pair) for pair in pairs)
    return Scale(encode, decode, stored, first.boost)


def _scaled(blocks: _Blocks, scale: Scale, plan: Plan) -> Tensor:
    if plan.half_scale:
        return blocks.values / scale.encode
    return (blocks.values * scale.boost) * scale.encode


def _fits_by_construction(blocks: _Blocks, plan: Plan, given: Tensor | None) -> Tensor:
    """Under an fp32 scale whose amax covers the block, only rounding passes the largest value."""
    if plan.scale == "fp32" and given is not None:
        return blocks.amax <= given.abs()
    return torch.full_like(blocks.amax, plan.scale == "fp32", dtype=torch.bool)


def _poisoned(blocks: _Blocks, plan: Plan, given: Tensor | None) -> Tensor:
    """The blocks that hold NaN or Inf, or whose scale comes from one."""
    if plan.scale == "none":
        return torch.zeros_like(blocks.amax, dtype=torch.bool)
    poisoned = ~blocks.amax.isfinite()
    if given is not None:
        return poisoned | ~given.isfinite()
    return poisoned | poisoned.any() if plan.scale == "e4m3fn" else poisoned
