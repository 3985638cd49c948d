"""Packing: the codes of elements and scales, and their places in a string of bytes."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from qat_kernels.cast import Cast
from qat_kernels.lowering.plan import SCALE_DTYPES, SCALE_GRID, Grid, Plan, plan_for
from qat_kernels.reference.cast import elements_and_scales, rescaled, to_dtype
from qat_kernels.reference.rounding import power_of_two, significand_and_exponent
from qat_kernels.reference.scales import two_level_decode


def pack(
    matrix: Tensor, cast: Cast, seed: Tensor | None, amax: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The codes of each row, and the scale of each block."""
    plan = plan_for(cast, matrix.dtype)
    elements, stored = elements_and_scales(matrix, cast, seed, amax)
    if plan.scale == "e8m0":
        stored = (stored.float().view(torch.int32) >> 23).byte()
    elif plan.scale == "e4m3fn":
        stored = encode(stored, SCALE_GRID).byte()
    elif plan.half_scale:
        stored = to_dtype(stored, SCALE_DTYPES[plan.scale])
    return join_bits(encode(elements, plan.grid), plan.grid.bits), stored


def unpack(codes: Tensor, scales: Tensor, amax: Tensor | None, cast: Cast, out: Tensor) -> Tensor:
    """The values of a packed matrix, with the shape and the dtype of `out`."""
    plan, (rows, length) = plan_for(cast, out.dtype), out.shape
    elements = decode(split_bits(codes, plan.grid.bits, length), plan.grid)
    if out.dtype == torch.float64 and plan.scale in ("none", "e8m0"):
        elements = elements.double()
    if plan.scale == "none":
        return to_dtype(rescaled(elements, elements.new_ones(()), plan), out.dtype)
    table = scale_table(plan, amax, codes.device)
    scales = scales.float() if table is None else table[scales.long()]
    height, run = cast.block_shape(rows, length)
    scales = scales.repeat_interleave(height, 0)[:rows].repeat_interleave(run, 1)[:, :length]
    return to_dtype(rescaled(elements, scales, plan), out.dtype)


def scale_table(plan: Plan, amax: Tensor | None, device: torch.device) -> Tensor | None:
    """What each of the 256 codes of a one-byte scale multiplies its elements by."""
    if plan.scale_bytes != 1:
        return None
    codes = torch.arange(256, dtype=torch.int32, device=device)
    if plan.scale == "e8m0":
        return torch.where(codes == 255, torch.nan, power_of_two(codes - 127))
    assert amax is not None
    return two_level_decode(decode(codes, SCALE_GRID), amax.abs(), plan)


def encode(values: Tensor, grid: Grid) -> Tensor:
    """The int32 code of each value of the grid. Integers are in two's complement."""
    magnitude = values.abs().nan_to_num(0, posinf=0)
    _, exponent = significand_and_exponent(magnitude)
    exponent = torch.where(magnitude == 0, grid.low, exponent.clamp(grid.low, grid.high))
    steps = (magnitude / power_of_two(exponent - grid.precision)).int()
    codes = torch.where(
        values.isinf(), grid.top_code + 1, ((exponent - grid.low) << grid.precision) + steps
    )
    negated = -codes % 2**grid.bits if grid.is_integer else codes + 2 ** (grid.bits - 1)
    return torch.where(values.isnan(), grid.nan_code, torch.where(values.signbit(), negated, codes))


def decode(codes: Tensor, grid: Grid) -> Tensor:
    """The fp32 value of each int32 code."""
    sign = 2 ** (grid.bits - 1)
    if grid.is_integer:
        return torch.where(codes >= sign, codes - 2 * sign, codes).float() * 2.0**-grid.precision
    magnitude = codes % sign
    binade = ((magnitude >> grid.precision) - 1).clamp(min=0)
    steps = magnitude - (binade << grid.precision)
    values = steps * power_of_two(binade + grid.low - grid.precision)
    values = torch.where(magnitude > grid.top_code, torch.nan, values)
    values = torch.where((magnitude == grid.top_code + 1) & grid.has_inf, torch.inf, values)
    values = torch.where(codes >= sign, -values, values)
    return values if grid.signed_zero else torch.where(codes == sign, torch.nan, values)


def join_bits(codes: Tensor, bits: int) -> Tensor:
    """Each row's codes end to end, lowest bit first, in as few bytes as hold them."""
    rows, length = codes.shape
    groups = pad(codes.int(), (0, -length % 8)).view(rows, -1, 8)  # eight codes fill `bits` bytes
    joined = torch.zeros(*groups.shape[:2], bits, dtype=torch.uint8, device=codes.device)
    for code, byte, shift in _overlaps(bits):
        joined[..., byte] |= (_shifted(groups[..., code], shift) & 0xFF).byte()
    return joined.flatten(1)[:, : -(-length * bits // 8)]


def split_bits(joined: Tensor, bits: int, length: int) -> Tensor:
    """The inverse of `join_bits`, as int32."""
    groups = pad(joined, (0, -joined.shape[1] % bits)).view(len(joined), -1, bits)
    codes = torch.zeros(*groups.shape[:2], 8, dtype=torch.int32, device=joined.device)
    for code, byte, shift in _overlaps(bits):
        codes[..., code] |= _shifted(groups[..., byte].int(), -shift) & (2**bits - 1)
    return codes.flatten(1)[:, :length]


def _overlaps(bits: int) -> list[tuple[int, int, int]]:
    """Each code and byte of a group that share bits, and where in the byte the code starts."""
    pairs = ((code, byte, code * bits - 8 * byte) for code in range(8) for byte in range(bits))
    return [(code, byte, shift) for code, byte, shift in pairs if -bits < shift < 8]


def _shifted(values: Tensor, left: int) -> Tensor:
    return values << left if left >= 0 else values >> -left
