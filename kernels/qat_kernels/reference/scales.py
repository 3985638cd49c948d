"""The scale of a block, from its largest magnitude."""

from typing import NamedTuple

import torch
from torch import Tensor

from qat_kernels.lowering.plan import BOOST, E8M0_LIMIT, FP32_MAX, SCALE_GRID, Plan
from qat_kernels.reference.rounding import power_of_two, round_to_grid, significand_and_exponent


class Scale(NamedTuple):
    """x becomes round((x * boost) * encode) * decode. Packing keeps `stored`.

    Under a 16-bit scale, x is divided by `encode` instead.
    """

    encode: Tensor
    decode: Tensor
    stored: Tensor
    boost: Tensor | float = 1.0


def e8m0_scale(amax: Tensor, plan: Plan, bump: Tensor | bool) -> Scale:
    """The power of two that puts amax in the format's top binade, doubled where `bump`."""
    _, exponent = significand_and_exponent(amax)
    shared = (exponent - plan.grid.emax + bump).clamp(-E8M0_LIMIT, E8M0_LIMIT)
    shared = torch.where(amax == 0, -E8M0_LIMIT, shared)
    return Scale(power_of_two(-shared), power_of_two(shared), power_of_two(shared))


def fp32_scale(amax: Tensor, plan: Plan) -> Scale:
    """The scale that maps amax to the largest value, in Transformer Engine's order."""
    encode = torch.where(amax == 0, 1.0, _quotient(plan.grid.largest, amax))
    decode = _quotient(1.0, encode)
    return Scale(encode, decode, decode)


def half_scale(amax: Tensor, plan: Plan) -> Scale:
    """The least 16-bit scale under which amax does not pass the largest value, if there is one."""
    # `tensor / number` may multiply by a reciprocal, which rounds twice.
    wanted = amax / torch.full_like(amax, plan.grid.largest)
    wanted = wanted.clamp(plan.least_scale, plan.scale_grid.largest)
    stored = round_to_grid(wanted, plan.scale_grid, "up")
    return Scale(stored, stored, stored)


def two_level_scale(amax: Tensor, tensor_amax: Tensor, plan: Plan, target: float) -> Scale:
    """An e4m3fn scale that maps amax to `target`, under an fp32 scale for the tensor (NVFP4)."""
    top, boost, peak = _tensor_level(tensor_amax, plan)
    overall = _quotient(top, peak)
    wanted = (amax * boost) * (overall * (1 / target))
    stored = round_to_grid(wanted.clamp(max=SCALE_GRID.largest), SCALE_GRID, "nearest_even")
    encode = _quotient(1.0, stored * _quotient(1.0, overall))
    return Scale(encode, two_level_decode(stored, tensor_amax, plan), stored, boost)


def tensor_scale(tensor_amax: Tensor, plan: Plan) -> Tensor:
    """The fp32 multiplier above e4m3fn scales."""
    top, boost, peak = _tensor_level(tensor_amax, plan)
    return _quotient(top, peak / boost)


def two_level_decode(stored: Tensor, tensor_amax: Tensor, plan: Plan) -> Tensor:
    """What an element is multiplied by, given its block's e4m3fn scale."""
    top, boost, peak = _tensor_level(tensor_amax, plan)
    decode = (stored * peak) * (1 / top)
    decode = torch.where(decode.isinf(), stored * (peak * (1 / top)), decode)
    return (decode / boost).clamp(max=FP32_MAX)


def _tensor_level(tensor_amax: Tensor, plan: Plan) -> tuple[float, Tensor, Tensor]:
    """The largest product of scale and element, the boost, and the amax that maps to it."""
    top = SCALE_GRID.largest * plan.target
    boost = torch.where(tensor_amax < 1 / BOOST, BOOST, 1.0).float()
    return top, boost, torch.where(tensor_amax == 0, top, tensor_amax * boost)


def _quotient(numerator: float, denominator: Tensor) -> Tensor:
    # `number / tensor` multiplies by a reciprocal, which rounds twice.
    return (torch.full_like(denominator, numerator) / denominator).clamp(max=FP32_MAX)
