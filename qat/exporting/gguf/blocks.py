"""GGUF's tensor types: which casts they hold, and their bytes."""

from typing import NamedTuple

import torch
from torch import Tensor

from qat_kernels import Cast, Packed
from qat_kernels.lowering.plan import plan_for
from qat_kernels.reference.scales import two_level_decode


class BlockType(NamedTuple):
    """One quantized type.

    Attributes:
        name: Its name in `gguf.GGMLQuantizationType`.
        file_type: The name in `gguf.LlamaFileType` of a file that is mostly of it.
        run: How many values share a scale.
        block: How many values a block holds: its runs' scales, and then their codes.
        flip: The bits to invert in each byte of codes.
    """

    name: str
    file_type: str
    run: int
    block: int
    flip: int = 0


MXFP4 = BlockType("MXFP4", "MOSTLY_MXFP4_MOE", 32, 32)
NVFP4 = BlockType("NVFP4", "MOSTLY_NVFP4", 16, 64)
Q4_0 = BlockType("Q4_0", "MOSTLY_Q4_0", 32, 32, flip=0x88)  # it stores each value plus 8
Q8_0 = BlockType("Q8_0", "MOSTLY_Q8_0", 32, 32)
# By a cast's format and scale.
_TYPES = {
    ("e2m1", "e8m0"): MXFP4,
    ("e2m1", "e4m3fn"): NVFP4,
    ("int4", "fp16"): Q4_0,
    ("int4", "e5m7"): Q4_0,
    ("int8", "fp16"): Q8_0,
    ("int8", "e5m7"): Q8_0,
}
_FLOAT_TYPES = {torch.float32: "F32", torch.bfloat16: "BF16", torch.float16: "F16"}
_CHOICES = "mxfp4_weights, nvfp4_weights, int4_weights or int8_weights"


def block_type(cast: Cast, width: int) -> BlockType:
    """The type that holds a weight with `width` inputs. Raises ValueError if none does."""
    if cast.is_random:
        raise ValueError(
            "a stochastic weight has no one set of codes; prepare again with nearest_even and a "
            "fixed scale rule"
        )
    kind = _TYPES.get((cast.format.name or "", cast.scale))
    if kind is None:
        if cast.block is not None and (cast.format.name, "fp16") in _TYPES:
            raise ValueError("GGUF's integers have fp16 scales; give the weight scale='fp16'")
        raise ValueError(f"GGUF has no type for weight={cast}; use {_CHOICES}")
    if width % kind.block:
        raise ValueError(
            f"{kind.name}'s blocks of {kind.block} do not divide its {width} inputs; give it "
            "another format or None with a rule"
        )
    if cast.block_shape(1, width)[1] % kind.run:
        raise ValueError(
            f"{kind.name} has one scale for {kind.run} values; give the weight block={kind.run}"
        )
    return kind


def block_bytes(packed: Packed, kind: BlockType, columns: list[int] | None) -> Tensor:
    """A matrix as uint8 [rows, bytes]. `columns` gives their order, and moves whole runs."""
    rows, width = packed.shape
    runs = width // kind.run
    # A scale that training shared more widely is repeated for each run under it.
    across, along = packed.cast.block_shape(rows, width)
    scales = packed.scales[torch.arange(rows) // across][:, torch.arange(runs) * kind.run // along]
    codes = packed.codes.reshape(rows, runs, -1)
    if columns is not None:
        order = [column // kind.run for column in columns[:: kind.run]]
        scales, codes = scales[:, order], codes[:, order]
    if packed.cast.format.bits == 4:
        # Our bytes hold neighbours. GGUF's hold a value from each half of the run.
        low, high = torch.stack([codes & 15, codes >> 4], -1).flatten(-2).chunk(2, -1)
        codes = (low | high << 4) ^ kind.flip
    parts = scales.contiguous().view(torch.uint8), codes
    return torch.cat([x.reshape(rows, width // kind.block, -1) for x in parts], -1).flatten(1)


def tensor_multiplier(packed: Packed) -> Tensor:
    """The fp32 factor above an NVFP4 matrix's block scales, which GGUF stores as a tensor."""
    assert packed.amax is not None
    return two_level_decode(torch.ones(1), packed.amax, plan_for(packed.cast, torch.float32))


def float_bytes(x: Tensor) -> tuple[str, Tensor]:
    """The name of a float tensor's type, and its bytes."""
    return _FLOAT_TYPES[x.dtype], x.cpu().contiguous().view(torch.uint8)
