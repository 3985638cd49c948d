"""The operators that turn a matrix into codes and scales, and back."""

import torch
from torch import Tensor

from qat_kernels.cast import Cast
from qat_kernels.lowering.call import Call, Packing
from qat_kernels.lowering.layout import Layout, layout_of
from qat_kernels.lowering.plan import plan_for
from qat_kernels.ops.library import backend_module, register
from qat_kernels.reference import codes as reference

_SLOT_DTYPES = {8: torch.uint8, 16: torch.uint16, 32: torch.int32}


def packed_shapes(
    cast: Cast, rows: int, length: int
) -> tuple[tuple[int, int], tuple[int, int], torch.dtype]:
    """The shape of the codes, and the shape and the dtype of the scales."""
    blocks = 0, 0
    if cast.block is not None and rows * length != 0:
        height, run = cast.block_shape(rows, length)
        blocks = -(-rows // height), -(-length // run)
    dtype = torch.float32 if cast.scale == "fp32" else torch.uint8
    return (rows, -(-length * cast.format.bits // 8)), blocks, dtype


def _empty(x: Tensor, key: str, *_: object) -> tuple[Tensor, Tensor]:
    codes, scales, dtype = packed_shapes(Cast.from_key(key), *x.shape)
    return x.new_empty(codes, dtype=torch.uint8), x.new_empty(scales, dtype=dtype)


def _pack(
    x: Tensor, key: str, seed: Tensor | None, amax: Tensor | None, backend: str
) -> tuple[Tensor, Tensor]:
    cast, (codes, scales) = Cast.from_key(key), _empty(x, key)
    if x.numel() == 0:
        return codes, scales
    if backend == "reference":
        written, stored = reference.pack(x, cast, seed, amax)
        return codes.copy_(written), scales if cast.block is None else scales.copy_(stored)

    x, bits = x.contiguous(), cast.format.bits
    layout = layout_of(x.shape, x.stride(), 1, key, False)
    slot = _slot(bits, x.shape[1], layout)
    slots = codes if slot == bits else x.new_empty(x.shape, dtype=_SLOT_DTYPES[slot])
    packing = Packing(slots.view(torch.uint8), slot, scales)
    backend_module(backend).cast(
        Call(x, x, layout, plan_for(cast, x.dtype), seed, amax, packing=packing)
    )
    return codes if slot == bits else codes.copy_(reference.join_bits(slots, bits)), scales


def _unpack(
    codes: Tensor,
    scales: Tensor,
    amax: Tensor | None,
    key: str,
    length: int,
    dtype: torch.dtype,
    backend: str,
) -> Tensor:
    cast, out = Cast.from_key(key), codes.new_empty(len(codes), length, dtype=dtype)
    expected = packed_shapes(cast, *out.shape)
    if (codes.shape, scales.shape, scales.dtype) != expected or codes.dtype != torch.uint8:
        raise ValueError(f"codes and scales do not fit {cast} of shape {tuple(out.shape)}")
    if out.numel() == 0:
        return out
    if backend == "reference":
        return out.copy_(reference.unpack(codes, scales, amax, cast, out))

    plan, bits = plan_for(cast, dtype), cast.format.bits
    layout = layout_of(out.shape, out.stride(), 1, key, False)
    slot = _slot(bits, length, layout)
    if slot != bits:
        codes = reference.split_bits(codes, bits, length).to(_SLOT_DTYPES[slot])
    table = reference.scale_table(plan, amax, out.device)
    packing = Packing(codes.contiguous().view(torch.uint8), slot, scales.contiguous(), table)
    backend_module(backend).unpack(packing, out, layout, plan)
    return out


def _slot(bits: int, length: int, layout: Layout) -> int:
    """The bits that a kernel gives each code.

    Threads must not share a byte. So where rows or blocks do not start on a multiple of eight
    codes, or the width is unusual, codes get whole bytes and a second step closes the gaps.
    """
    aligned = length % 8 == 0 and (layout.block_width % 8 == 0 or layout.block_width in (1, 2, 4))
    return (
        bits
        if aligned and bits in (2, 4, 6)
        else next(slot for slot in _SLOT_DTYPES if slot >= bits)
    )


pack = register(
    "pack(Tensor x, str cast, Tensor? seed, Tensor? amax, str backend) -> (Tensor, Tensor)",
    _pack,
    _empty,
)
unpack = register(
    "unpack(Tensor codes, Tensor scales, Tensor? amax, str cast, SymInt length, ScalarType dtype, "
    "str backend) -> Tensor",
    _unpack,
    lambda codes, _, __, ___, length, dtype, ____: codes.new_empty(
        codes.shape[0], length, dtype=dtype
    ),
)
