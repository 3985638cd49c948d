"""A model's weights as the tensors of a GGUF file."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor

from qat.exporting.gguf.blocks import NVFP4, block_bytes, float_bytes, tensor_multiplier
from qat.exporting.gguf.layout import Slot
from qat.exporting.state import ModelState
from qat.exporting.weights import QuantizedWeight, whole

# The matrices that llama.cpp takes in fp32, as it does every vector.
_FP32 = ("ffn_gate_inp", "ffn_gate_inp_shexp", "ssm_conv1d")
_NARROW = (torch.bfloat16, torch.float16)


class Stored(NamedTuple):
    """One tensor: its name, its type's name, and its bytes in rows."""

    name: str
    type: str
    data: Tensor


def stored_tensors(
    slots: dict[str, list[Slot]],
    state: ModelState,
    weights: Iterable[QuantizedWeight],
    source_dtype: torch.dtype | None,
) -> Iterator[Stored]:
    """Fill each slot, from one parameter at a time."""
    for key in (key for key in slots if slots[key][0].type is None):
        values = whole(state.tensors[key])  # not a copy: an embedding may be most of a file
        if not _is_finite(values):
            raise ValueError(f"cannot export {key}: it holds NaN or Inf")
        yield from (_float(slot, values, source_dtype) for slot in slots[key])
    for key, parts in groupby(weights, lambda weight: f"{weight.name}.{weight.part.name}"):
        if key in slots:
            yield from _quantized(slots[key], parts, is_stack=state.tensors[key].dim() == 3)


def _quantized(
    slots: list[Slot], parts: Iterable[QuantizedWeight], is_stack: bool
) -> Iterator[Stored]:
    kind = slots[0].type
    assert kind is not None
    matrices, multipliers = defaultdict(list), []
    for weight in parts:
        packed = weight.pack()
        # We saturate a code times its scale, where llama.cpp would overflow.
        if not packed.unpack().abs_().max() < torch.finfo(packed.dtype).max:
            raise ValueError(f"cannot export {weight.name}: its cast weight decodes to NaN or Inf")
        packed = packed.to("cpu")
        data = block_bytes(packed, kind, slots[0].columns)
        for slot in slots:
            matrices[slot.name].append(data if slot.rows is None else data[slot.rows])
        if kind is NVFP4:
            multipliers.append(tensor_multiplier(packed))
    for name, found in matrices.items():
        yield Stored(name, kind.name, torch.stack(found) if is_stack else found[0])
        if multipliers:
            scale = name.removesuffix("weight") + "scale"
            yield Stored(scale, *float_bytes(torch.cat(multipliers)))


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
