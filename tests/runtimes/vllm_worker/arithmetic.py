"""Decoding of stored weights, and the casts that vLLM's kernels apply to their inputs."""

from typing import NamedTuple

import torch
from vllm.model_executor.layers.quantization.utils import mxfp8_utils, nvfp4_emulation_utils

_E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
# What differs among GPUs and back ends. Each request sets these.
settings = {"mxfp4_rule": "rceil", "deep_gemm": False}


def scaled(values, scales, block=None):
    """`values` times `scales`, each of which covers a tile of the last two dimensions."""
    scales = scales.view(torch.float8_e8m0fnu) if scales.dtype == torch.uint8 else scales
    rows, columns = values.shape[-2:]
    block = block or (rows // scales.shape[-2], columns // scales.shape[-1])
    scales = scales.float().repeat_interleave(block[0], -2).repeat_interleave(block[1], -1)
    return values.float() * scales[..., :rows, :columns]


def e2m1(packed):
    codes = torch.stack([packed & 15, packed >> 4], -1).flatten(-2).int()
    return torch.cat([_E2M1, -_E2M1])[codes]


def integers(packed, bits):
    fields = packed[..., None] >> torch.arange(0, 32, bits) & (2**bits - 1)
    return fields.flatten(-2) - 2 ** (bits - 1)


def to_fp8(x, scale):
    return (x.float() / scale).clamp(-448, 448).to(torch.float8_e4m3fn)


class Inputs(NamedTuple):
    """A cast of a layer's inputs, with the amax that any stored scale stands for."""

    kind: str = "float"
    amax: float | None = None

    def __call__(self, x):
        return _CASTS[self.kind](x.float().reshape(-1, x.shape[-1]), self.amax).view(x.shape).to(x)


def kind_of(key):
    """Our name for one of vLLM's activation keys."""
    if key is None:
        return "float"
    rows, columns = key.scale.group_shape
    if columns in (16, 32):
        return (
            "nvfp4" if columns == 16 else "mxfp8" if key.dtype == torch.float8_e4m3fn else "mxfp4"
        )
    if key.scale.static:
        return "fp8 static"
    return {(1, -1): "fp8 token", (1, 128): "fp8 1x128"}[rows, columns]


def _fp8(x, amax, power_of_two=False):
    scale = torch.as_tensor(amax).clamp(min=1e-10) / 448
    scale = scale.log2().ceil().exp2() if power_of_two else scale
    return to_fp8(x, scale).float() * scale


def _fp8_blocks(x, width, power_of_two=False):
    blocks = x.reshape(-1, width)
    return _fp8(blocks, blocks.abs().amax(-1, keepdim=True), power_of_two)


def _mxfp4(x, _):
    blocks = x.reshape(-1, 32)
    amax = blocks.abs().amax(-1, keepdim=True).clamp(min=1e-30)
    if settings["mxfp4_rule"] == "rceil":
        scale = (amax / 6).log2().ceil().exp2()
    else:
        scale = (amax / 3.5).log2().floor().exp2()
    return nvfp4_emulation_utils.cast_to_fp4((blocks / scale).clamp(-6, 6)) * scale


_CASTS = {
    "float": lambda x, _: x,
    "fp8 static": _fp8,
    "fp8 over all experts": lambda x, _: _fp8_blocks(x, x.numel()),
    "fp8 token": lambda x, _: _fp8_blocks(x, x.shape[-1]),
    "fp8 1x128": lambda x, _: _fp8_blocks(x, 128, settings["deep_gemm"]),
    "mxfp8": lambda x, _: scaled(*mxfp8_utils._mxfp8_e4m3_quantize_torch(x)),
    "mxfp4": _mxfp4,
    "nvfp4": lambda x, amax: nvfp4_emulation_utils.ref_nvfp4_quant_dequant(
        x, torch.tensor(448 * 6 / amax, dtype=torch.float32), 16
    ),
}
