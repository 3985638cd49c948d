"""The operators of the wire formats. Each is one kernel, and none reads the device.

They take a `WireFormat` as its three fields. Rows run along the last dimension.
"""

import torch
from torch import Tensor

from qat_kernels.lowering.wire import WireCall, WireFormat, wire_plan
from qat_kernels.ops.library import backend_module, register


def _encoded(x: Tensor, kind: str, group: int, option: str, *_: object) -> Tensor:
    width = WireFormat(kind, group, option).row_bytes(x.shape[-1])
    return x.new_empty(*x.shape[:-1], width, dtype=torch.uint8)


def _encode(
    x: Tensor, kind: str, group: int, option: str, seed: Tensor | None, backend: str
) -> Tensor:
    data, wire = _encoded(x, kind, group, option), WireFormat(kind, group, option)
    if x.numel() == 0:
        return data.zero_()
    return _run("encode", x, data, x, wire, False, seed, backend)


def _decode(
    data: Tensor,
    kind: str,
    group: int,
    option: str,
    length: int,
    dtype: torch.dtype,
    saturate: bool,
    backend: str,
) -> Tensor:
    wire, values = (
        WireFormat(kind, group, option),
        data.new_empty(*data.shape[:-1], length, dtype=dtype),
    )
    if (data.dtype, data.shape[-1]) != (torch.uint8, wire.row_bytes(length)):
        raise ValueError(
            f"a row of {length} values in {kind} takes {wire.row_bytes(length)} bytes; "
            f"got {data.shape[-1]} of {data.dtype}"
        )
    return _run("decode", data, values, values, wire, saturate, None, backend)


def _round_trip(
    x: Tensor, kind: str, group: int, option: str, seed: Tensor | None, backend: str
) -> Tensor:
    wire = WireFormat(kind, group, option)
    return _run("round_trip", x, x.new_empty(x.shape), x, wire, True, seed, backend)


def _run(
    stage: str,
    source: Tensor,
    result: Tensor,
    values: Tensor,
    wire: WireFormat,
    saturate: bool,
    seed: Tensor | None,
    backend: str,
) -> Tensor:
    if values.numel():
        plan, length = wire_plan(wire, values.dtype, saturate), values.shape[-1]
        sizes = values.numel() // length, length, wire.groups(length)
        seed = seed if plan.write.rule == "stochastic" else None
        call = WireCall(stage, source.contiguous(), result, plan, *sizes, seed)
        backend_module(backend).wire(call)
    return result


_FORMAT = "str kind, int group, str option"

encode = register(
    f"wire_encode(Tensor x, {_FORMAT}, Tensor? seed, str backend) -> Tensor", _encode, _encoded
)
decode = register(
    f"wire_decode(Tensor data, {_FORMAT}, SymInt length, ScalarType dtype, bool saturate, "
    "str backend) -> Tensor",
    _decode,
    lambda data, _, __, ___, length, dtype, *____: data.new_empty(
        *data.shape[:-1], length, dtype=dtype
    ),
)
round_trip = register(
    f"round_trip(Tensor x, {_FORMAT}, Tensor? seed, str backend) -> Tensor",
    _round_trip,
    lambda x, *_: x.new_empty(x.shape),
)
