"""Codes and scales as the tensors that compressed-tensors stores for one linear layer."""

from collections.abc import Sequence

import torch
from torch import Tensor

from qat.exporting.compressed_tensors.schemes import Scheme
from qat.exporting.decoding import e2m1_values
from qat_kernels import Cast, Packed
from qat_kernels.lowering.plan import plan_for
from qat_kernels.reference.scales import fp32_scale, tensor_scale

_E8M0_BIAS = 127
# The exponents of the e4m3 scales that every kernel keeps: Marlin takes smaller ones for zero.
_LOWEST, _HIGHEST = -6, 8


def weight_tensors(packed: Packed, scheme: Scheme) -> dict[str, Tensor]:
    """The tensors of a weight, by the last part of their names."""
    codes, scales = packed.codes, packed.scales
    if scheme.weight in ("int4", "int8"):
        return _integers(codes, scales, packed.cast.format.bits)
    if scheme.weight == "mxfp4":
        return {"weight_packed": codes, "weight_scale": scales}
    if packed.amax is not None:
        global_scale = tensor_scale(packed.amax, plan_for(packed.cast, torch.float32))
        return _nvfp4(codes, scales.view(torch.float8_e4m3fn), global_scale)
    if scheme.weight == "fp8_block_e8m0":
        scales = _powers_of_two(scales.int() - _E8M0_BIAS)
    scales = scales.view(1) if scheme.weight == "fp8_tensor" else scales
    return {"weight": codes.view(torch.float8_e4m3fn), "weight_scale": scales}


def input_tensors(cast: Cast, amax: Tensor) -> dict[str, Tensor]:
    """The scale of an input whose amax is stored or fixed."""
    plan = plan_for(cast, torch.float32)
    if cast.scale == "e4m3fn":
        return {"input_global_scale": tensor_scale(amax, plan).view(1)}
    return {"input_scale": fp32_scale(amax, plan).decode.view(1)}


def cache_tensors(amax: Sequence[Tensor]) -> dict[str, Tensor]:
    """The scales of an FP8 cache, from the amax of its keys and of its values."""
    scales = (input_tensors(Cast.preset("fp8"), each)["input_scale"] for each in amax)
    return dict(zip(("k_scale", "v_scale"), scales, strict=True))


def split(tensors: dict[str, Tensor], count: int) -> list[dict[str, Tensor]]:
    """A layer's tensors as those of `count` layers that each have a share of its rows."""
    if count == 1:
        return [tensors]
    parts = [
        {name: x.chunk(count)[index] if x.dim() == 2 else x.clone() for name, x in tensors.items()}
        for index in range(count)
    ]
    for part in parts if "weight_shape" in tensors else ():
        part["weight_shape"][0] //= count
    return parts


def with_float_inputs(fused: Sequence[Packed]) -> tuple[Scheme, list[dict[str, Tensor]]]:
    """MXFP4 weights, with the same values, in a scheme for which vLLM casts no inputs.

    That is NVFP4 with the same codes and power-of-two scales, if the layers' scales span few
    enough binades to share a global scale. Otherwise it is int8, which holds any.
    """
    exponents = [packed.scales.int() - _E8M0_BIAS for packed in fused]
    # The scale of a block of zeros is free.
    used = [(packed.codes & 0x77).unflatten(1, (-1, 16)).any(2).bool() for packed in fused]
    lowest, highest = 0, 0
    if not fused[0].codes.is_meta and any(mask.any() for mask in used):
        found = torch.cat([each[mask] for each, mask in zip(exponents, used, strict=True)])
        lowest, highest = int(found.min()), int(found.max())
    shift = _HIGHEST - highest
    if highest - lowest > _HIGHEST - _LOWEST or abs(shift) > 100:
        pairs = zip(fused, exponents, strict=True)
        return Scheme("int8", "float"), [_as_int8(packed.codes, each) for packed, each in pairs]
    layers = []
    for packed, each in zip(fused, exponents, strict=True):
        scales = _powers_of_two((each + shift).clamp(_LOWEST, _HIGHEST)).repeat_interleave(2, 1)
        global_scale = torch.tensor(2.0**shift, dtype=torch.float32, device=scales.device)
        layers.append(_nvfp4(packed.codes, scales.to(torch.float8_e4m3fn), global_scale))
    return Scheme("nvfp4", "float"), layers


def _nvfp4(codes: Tensor, scales: Tensor, global_scale: Tensor) -> dict[str, Tensor]:
    return {
        "weight_packed": codes,
        "weight_scale": scales,
        "weight_global_scale": global_scale.view(1),
    }


def _integers(codes: Tensor, scales: Tensor, bits: int) -> dict[str, Tensor]:
    """The format stores each integer with an offset, where ours are in two's complement."""
    return {
        "weight_packed": (codes ^ (0x88 if bits == 4 else 0x80)).view(torch.int32),
        "weight_scale": scales,
        "weight_shape": torch.tensor([len(codes), codes.shape[1] * 8 // bits], device="cpu"),
    }


def _as_int8(codes: Tensor, exponents: Tensor) -> dict[str, Tensor]:
    values = (2 * e2m1_values(codes)).to(torch.int8)
    return _integers(values.view(torch.uint8), _powers_of_two(exponents - 1).bfloat16(), 8)


def _powers_of_two(exponents: Tensor) -> Tensor:
    return exponents.double().exp2().float()
