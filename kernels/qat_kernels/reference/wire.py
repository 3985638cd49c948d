"""The definition of each wire format. A group that holds NaN or Inf has a NaN scale and zeros."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from qat_kernels.lowering.plan import E8M0_LIMIT, Plan
from qat_kernels.lowering.wire import (
    FP8_EPSILON,
    FP8_TRAILER,
    MX4_HIGHEST_EXPONENT,
    MX4_THRESHOLDS,
    WireCall,
)
from qat_kernels.reference import codes
from qat_kernels.reference.noise import block_noise
from qat_kernels.reference.rounding import (
    power_of_two,
    round_to_grid,
    settle_overflow,
    significand_and_exponent,
)


def wire(call: WireCall) -> None:
    """Carry out `call`."""
    count, group, size = call.groups
    if call.stage == "decode":
        data = call.source.view(call.rows, count, size)
    else:
        values = pad(call.source.view(call.rows, -1).float(), (0, count * group - call.length))
        data = _ENCODERS[call.plan.kind](values.view(call.rows, count, group), call)
    if call.stage == "encode":
        call.result.view(data.shape).copy_(data)
        return
    plan = call.plan.read
    values = _DECODERS[call.plan.kind](data, plan).flatten(1)[:, : call.length]
    values = torch.where(values.isinf(), values, values.clamp(-plan.limit, plan.limit))
    call.result.view(values.shape).copy_(values)


def _encode_fp8(buckets: Tensor, call: WireCall) -> Tensor:
    plan, amax = call.plan.write, buckets.abs().amax(2, keepdim=True)
    # `number / tensor` multiplies by a reciprocal, which rounds twice.
    scales = torch.full_like(amax, plan.grid.largest) / (amax + FP8_EPSILON)
    scales = torch.where(amax.isfinite(), scales, torch.nan)
    elements = _element_codes(torch.where(amax.isfinite(), buckets * scales, 0), plan).byte()
    words = _pad_words(call).to(buckets.device)[:, None].expand(scales.shape)
    trailers = torch.cat([scales.view(torch.int32), words], 2)
    return torch.cat([elements, trailers.view(torch.uint8)], 2)


def _pad_words(call: WireCall) -> Tensor:
    """The last word of a row counts its padding, and the others count down to that one."""
    count, group, _ = call.groups
    if call.plan.kind == "fp8_rowwise":
        return torch.zeros(1, dtype=torch.int32)
    words, padding = torch.arange(1 - count, 1, dtype=torch.int32), count * group - call.length
    # FBGEMM counts from one further off where several rows fill their buckets exactly.
    words -= int(call.rows > 1 and padding == 0)
    words[-1] = padding
    return words


def _decode_fp8(buckets: Tensor, plan: Plan) -> Tensor:
    scales = _copied(buckets[..., -FP8_TRAILER:]).view(torch.float32)[..., :1]
    return codes.decode(buckets[..., :-FP8_TRAILER].int(), plan.grid) / scales


def _encode_mx4(groups: Tensor, call: WireCall) -> Tensor:
    plan, amax = call.plan.write, groups.abs().amax(2)
    significand, exponent = significand_and_exponent(amax)
    if call.seed is None:
        bump = significand >= 1 + plan.threshold_bits / 2**23
    else:
        noise = block_noise(call.seed, torch.arange(call.rows, device=amax.device), amax.shape[1])
        bump = significand > MX4_THRESHOLDS["stochastic"] + noise / 2
    shared = (exponent + bump - plan.grid.emax).clamp(-E8M0_LIMIT, MX4_HIGHEST_EXPONENT)
    shared, finite = torch.where(amax == 0, -E8M0_LIMIT, shared)[..., None], amax.isfinite()
    scaled = torch.where(finite[..., None], groups * power_of_two(-shared), 0)
    low, high = _element_codes(scaled, plan).unflatten(2, (-1, 2)).unbind(3)
    scales = torch.where(finite[..., None], shared + E8M0_LIMIT, 255)
    return torch.cat([low | high << 4, scales], 2).byte()


def _decode_mx4(groups: Tensor, plan: Plan) -> Tensor:
    pairs, scales = groups[..., :-1].int(), groups[..., -1:].int()
    elements = codes.decode(torch.stack([pairs & 15, pairs >> 4], 3).flatten(2), plan.grid)
    values = elements * torch.where(scales == 255, torch.nan, power_of_two(scales - E8M0_LIMIT))
    return values.clamp(-plan.limit, plan.limit)


def _encode_bf16(values: Tensor, call: WireCall) -> Tensor:
    # c10d keeps the sign of NaN.
    halves = _element_codes(values, call.plan.write) | values.signbit().int() << 15
    return halves.short().view(torch.uint8)


def _decode_bf16(data: Tensor, plan: Plan) -> Tensor:
    return _copied(data).view(torch.bfloat16).float()


def _element_codes(scaled: Tensor, plan: Plan) -> Tensor:
    rounded = round_to_grid(scaled, plan.grid, plan.rounding)
    return codes.encode(settle_overflow(rounded, plan.grid, plan.overflow), plan.grid)


def _copied(data: Tensor) -> Tensor:
    """Bytes at an aligned address, where they can be read as wider numbers."""
    return data.new_empty(data.shape).copy_(data)


_ENCODERS = {"mx4": _encode_mx4, "bf16": _encode_bf16}
_DECODERS = {"mx4": _decode_mx4, "bf16": _decode_bf16}
for _kind in ("fp8_rowwise", "padded_fp8_rowwise"):
    _ENCODERS[_kind], _DECODERS[_kind] = _encode_fp8, _decode_fp8
