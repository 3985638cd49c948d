"""The operators that turn a matrix, or a stack of them, into codes and scales, and back."""

import math
from functools import lru_cache

import torch
from torch import Tensor

from qat_kernels.cast import Cast
from qat_kernels.lowering.call import Call, Packing
from qat_kernels.lowering.layout import Layout, layout_of
from qat_kernels.lowering.plan import SCALE_DTYPES, plan_for
from qat_kernels.ops.casting import entry, run_slice_amax, slice_states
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
    return (rows, -(-length * cast.format.bits // 8)), blocks, SCALE_DTYPES[cast.scale]


def part_sizes(cast: Cast, rows: int, length: int) -> list[int]:
    """The bytes of a packed matrix's codes, scales and amax, which is their order in a buffer."""
    codes, scales, dtype = packed_shapes(cast, rows, length)
    return [math.prod(codes), math.prod(scales) * dtype.itemsize, 4 * (cast.scale == "e4m3fn")]


def reinterpreted(data: Tensor, dtype: torch.dtype) -> Tensor:
    """Bytes as a flat tensor of `dtype`. They are copied, since they may not be aligned."""
    result = data.new_empty(data.numel() // dtype.itemsize, dtype=dtype)
    if data.numel():
        result.view(torch.uint8).view(data.shape).copy_(data)
    return result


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
    layout, slot = _lower(key, *x.shape)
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
    layout, slot = _lower(key, *out.shape)
    if slot != bits:
        codes = reference.split_bits(codes, bits, length).to(_SLOT_DTYPES[slot])
    assert (amax is not None) == (cast.scale == "e4m3fn")
    packing = Packing(codes.contiguous().view(torch.uint8), slot, scales.contiguous(), amax)
    backend_module(backend).unpack(packing, out, layout, plan)
    return out


def _empty_rows(x: Tensor, key: str, *_: object) -> Tensor:
    size = sum(part_sizes(Cast.from_key(key), *x.shape[1:]))
    return x.new_empty(x.shape[0], size, dtype=torch.uint8)


def run_pack_stack(
    x: Tensor,
    key: str,
    seed: Tensor | None,
    amax: Tensor | None,
    own_amax: Tensor | None,
    backend: str,
) -> Tensor:
    """A stack as a row of bytes for each slice: its codes, its scales, then any amax."""
    cast, data = Cast.from_key(key), _empty_rows(x, key)
    seed, amax, own_amax = slice_states(x, len(x), seed, amax, own_amax)
    if x.numel() and backend != "reference":
        return pack_slices(x.contiguous(), x.shape, cast, seed, amax, own_amax, backend)

    codes, scales, kept = data.split(part_sizes(cast, *x.shape[1:]), 1)
    if cast.scale == "e4m3fn":
        amax = run_slice_amax(x, None, 2, backend) if amax is None else amax
        kept.copy_(amax.abs().view(torch.uint8).view(kept.shape))
    for i in range(len(x) if x.numel() else 0):
        parts = _pack(x[i], key, entry(seed, i), entry(amax, i), backend)
        for row, part in zip((codes, scales), parts, strict=True):
            row[i] = part.flatten().view(torch.uint8)
    return data


def pack_slices(
    x: Tensor,
    shape: tuple[int, ...],
    cast: Cast,
    seed: Tensor | None,
    amax: Tensor | None,
    own_amax: Tensor | None,
    backend: str,
    align: int = 1,
) -> Tensor:
    """The fused `run_pack_stack` of contiguous `x`, padded with zeros to `shape`.

    Each row of the result is a multiple of `align` bytes long. Its padding is left unset.
    """
    (slices, rows, length), bits = shape, cast.format.bits
    (layout, slot), sizes = _lower(cast.key, rows, length), part_sizes(cast, rows, length)
    padding = -sum(sizes) % align
    data = x.new_empty(slices, sum(sizes) + padding, dtype=torch.uint8)
    codes, scales, kept, _ = data.split_with_sizes([*sizes, padding], 1)
    slots = codes if slot == bits else x.new_empty(slices, rows * length, dtype=_SLOT_DTYPES[slot])
    packing = Packing(slots.view(torch.uint8), slot, scales, kept if sizes[2] else None)
    layout, plan = layout.stack(slices, math.prod(shape) - x.numel()), plan_for(cast, x.dtype)
    backend_module(backend).cast(Call(x, x, layout, plan, seed, amax, own_amax, packing=packing))
    if slot != bits:
        codes.copy_(reference.join_bits(slots.view(-1, length), bits).reshape(slices, -1))
    return data


def run_unpack_stack(
    data: Tensor, key: str, rows: int, length: int, dtype: torch.dtype, backend: str
) -> Tensor:
    """The stack that `run_pack_stack` turned into `data`."""
    cast, out = Cast.from_key(key), data.new_empty(len(data), rows, length, dtype=dtype)
    sizes = part_sizes(cast, rows, length)
    if (data.dtype, data.shape[1:]) != (torch.uint8, (sum(sizes),)):
        raise ValueError(
            f"{cast} in shape {(rows, length)} takes rows of {sum(sizes)} bytes; "
            f"got {data.dtype} of shape {tuple(data.shape)}"
        )
    if out.numel() and backend != "reference":
        unpack_slices(
            data if data.stride(1) == 1 else data.contiguous(), out, out.shape, cast, backend
        )
        return out

    code_shape, scale_shape, scale_dtype = packed_shapes(cast, rows, length)
    for i in range(len(data) if out.numel() else 0):
        codes, scales, kept = data[i].split(sizes)
        amax = reinterpreted(kept, torch.float32)[0] if len(kept) else None
        scales = reinterpreted(scales, scale_dtype).view(scale_shape)
        out[i] = _unpack(codes.reshape(code_shape), scales, amax, key, length, dtype, backend)
    return out


def unpack_slices(
    data: Tensor, out: Tensor, shape: tuple[int, ...], cast: Cast, backend: str
) -> None:
    """The fused `run_unpack_stack`, into contiguous `out`, which may end short of `shape`."""
    (slices, rows, length), bits = shape, cast.format.bits
    (layout, slot), sizes = _lower(cast.key, rows, length), part_sizes(cast, rows, length)
    codes, scales, kept, _ = data.split_with_sizes([*sizes, data.shape[1] - sum(sizes)], 1)
    if slot != bits:
        codes = reference.split_bits(codes.reshape(slices * rows, -1), bits, length)
        codes = codes.to(_SLOT_DTYPES[slot]).contiguous().view(slices, -1).view(torch.uint8)
    packing = Packing(codes, slot, scales, kept if sizes[2] else None)
    layout = layout.stack(slices, math.prod(shape) - out.numel())
    backend_module(backend).unpack(packing, out, layout, plan_for(cast, out.dtype))


@lru_cache(maxsize=4096)
def _lower(key: str, rows: int, length: int) -> tuple[Layout, int]:
    """The layout of a contiguous matrix, and the bits that a kernel gives each code.

    Threads must not share a byte. So where blocks do not start on a multiple of eight codes, or
    the width is unusual, codes get whole bytes and a second step closes the gaps.
    """
    layout, bits = (
        layout_of((rows, length), (length, 1), 1, key, False),
        Cast.from_key(key).format.bits,
    )
    if layout.width != length and length * bits % 8:
        # Each row is padded to a whole byte, so rows cannot be joined into one line.
        layout = layout_of((rows, length), (length, 1), 1, key, True)
    width = layout.block_width
    aligned = width % 8 == 0 or width in (1, 4, layout.width) or (width, bits) == (2, 4)
    if aligned and layout.width >= 8 and bits in (2, 4, 6):
        return layout, bits
    return layout, next(slot for slot in _SLOT_DTYPES if slot >= bits)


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
pack_stack = register(
    "pack_stack(Tensor x, str cast, Tensor? seed, Tensor? amax, Tensor? own_amax, str backend) "
    "-> Tensor",
    run_pack_stack,
    _empty_rows,
)
unpack_stack = register(
    "unpack_stack(Tensor data, str cast, SymInt rows, SymInt length, ScalarType dtype, "
    "str backend) -> Tensor",
    run_unpack_stack,
    lambda data, _, rows, length, dtype, __: data.new_empty(
        data.shape[0], rows, length, dtype=dtype
    ),
)
