"""A model's weights as the tensors of a GGUF file."""

from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor

from qat._utils.imports import require
from qat.exporting.gguf.blocks import NVFP4, BlockType, block_bytes, float_bytes, tensor_multiplier
from qat.exporting.gguf.layout import Layout, Slot
from qat.exporting.state import ModelState
from qat.exporting.weights import QuantizedWeight

# The matrices that llama.cpp takes in fp32, as it does every vector.
_FP32 = ("ffn_gate_inp", "ffn_gate_inp_shexp", "ssm_conv1d")
_NARROW = (torch.bfloat16, torch.float16)


class Stored(NamedTuple):
    """One tensor: its name, its type's name, and its bytes in rows."""

    name: str
    type: str
    data: Tensor


def stored_tensors(
    slots: Layout, state: ModelState, source_dtype: torch.dtype | None
) -> Iterator[Stored]:
    """Fill each slot, from one parameter at a time."""
    cast = {}
    for (key, owner, attribute), found in slots.items():
        if found[0].type is not None:
            cast[owner, attribute] = found, state.tensors[key].shape
        else:
            yield from _floats(key, found, state.values(key), source_dtype)
    for parameter, parts in groupby(state.weights(), lambda x: (x.layer, x.part.name)):
        if parameter in cast:
            yield from _quantized(*cast[parameter], parts)


def stored_size(slots: Layout, tensors: dict[str, Tensor]) -> int:
    """The bytes of all the slots, if each float matrix keeps its dtype."""
    total = 0
    for (key, _, _), found in slots.items():
        x = tensors[key]
        if found[0].type is not None:
            total += sum(_room(slot, found[0].type, x.shape, "meta").nbytes for slot in found)
        else:
            total += x.numel() * (4 if x.dim() == 1 or found[0].kind in _FP32 else x.itemsize)
    return total


def _room(slot: Slot, kind: BlockType, shape: torch.Size, device: str = "cpu") -> Tensor:
    gguf, (*experts, rows, width) = require("gguf", "gguf"), shape
    own = *experts, rows if slot.rows is None else len(slot.rows), width
    size = gguf.quant_shape_to_byte_shape(own, gguf.GGMLQuantizationType[kind.name])
    return torch.empty(size, dtype=torch.uint8, device=device)


def _quantized(
    slots: list[Slot], shape: torch.Size, parts: Iterable[QuantizedWeight]
) -> Iterator[Stored]:
    kind, multipliers = slots[0].type, []
    assert kind is not None
    blocks = {slot.name: _room(slot, kind, shape) for slot in slots}
    for weight in parts:
        packed = weight.pack()
        # We saturate a code times its scale, where llama.cpp would overflow.
        if not packed.unpack().abs_().max() < torch.finfo(packed.dtype).max:
            raise ValueError(f"cannot export {weight.name}: its cast weight decodes to NaN or Inf")
        packed = packed.to("cpu")
        data = block_bytes(packed, kind, slots[0].columns)
        for slot in slots:
            rows = data if slot.rows is None else data[slot.rows]
            blocks[slot.name].view(-1, *rows.shape)[weight.part.expert] = rows
        if kind is NVFP4:
            multipliers.append(tensor_multiplier(packed))
    for slot in slots:
        yield Stored(slot.name, kind.name, blocks[slot.name])
        if multipliers:
            name = slot.name.removesuffix("weight") + "scale"
            yield Stored(name, *float_bytes(torch.cat(multipliers)))


def _floats(
    key: str, slots: list[Slot], x: Tensor, source_dtype: torch.dtype | None
) -> list[Stored]:
    if not _is_finite(x):
        raise ValueError(f"cannot export {key}: it holds NaN or Inf")
    return [_float(slot, x, source_dtype) for slot in slots]


def _float(slot: Slot, x: Tensor, source_dtype: torch.dtype | None) -> Stored:
    if slot.convert is not None:
        x = slot.convert(x.float())
    if slot.rows is not None:
        x = x[:, slot.rows] if x.dim() == 3 else x[slot.rows]
    if slot.columns is not None:
        x = x[:, slot.columns]
    is_fp32 = x.dim() == 1 or slot.kind in _FP32
    return Stored(slot.name, *float_bytes(x.float() if is_fp32 else _narrowed(x, source_dtype)))


def _narrowed(x: Tensor, source_dtype: torch.dtype | None) -> Tensor:
    """In 16 bits, if the model was released in them or they lose nothing. Or else in fp32."""
    if x.itemsize == 2:
        return x
    if source_dtype in _NARROW and _is_finite(narrow := x.to(source_dtype)):
        return narrow
    for dtype in _NARROW:
        if all(torch.equal(part.to(dtype).to(x.dtype), part) for part in x.split(256)):
            return x.to(dtype)
    return x.float()


def _is_finite(x: Tensor) -> bool:
    return bool(torch.stack(x.aminmax()).isfinite().all())
