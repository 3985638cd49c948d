"""The fused wire codecs against their reference, bit for bit."""

import pytest
import torch

from qat_kernels.lowering.wire import MX4_THRESHOLDS, WireFormat
from qat_kernels.ops import wire as ops
from support import DTYPES, assert_same_bits, device_of, every_value

FORMATS = [
    WireFormat("bf16"),
    *(WireFormat("mx4", 32, rule) for rule in MX4_THRESHOLDS),
    *(WireFormat("mx4", size, "even") for size in (2, 6, 16, 128, 1030, 20_000)),
    WireFormat("mx4", 10, "stochastic"),
    *(WireFormat("fp8_rowwise", 0, way) for way in ("forward", "backward")),
    *(WireFormat("padded_fp8_rowwise", size, "forward") for size in (4, 12, 256, 1028, 20_000)),
    WireFormat("padded_fp8_rowwise", 64, "backward"),
]
each_format = pytest.mark.parametrize("wire", FORMATS, ids=lambda f: "-".join(map(str, f)))
SEED = torch.tensor(2**40 + 7)


def misaligned(x, device):
    room = torch.empty(x.numel() + 1, dtype=x.dtype, device=device)
    return room[1:].view(x.shape).copy_(x)


def assert_agrees(backend, wire, x, place=torch.Tensor.to):
    device, note = device_of(backend), f"{tuple(x.shape)} {x.dtype}"
    data = ops.encode(x, *wire, SEED, "reference")
    arguments = place(x, device), *wire, SEED.to(device), backend
    assert torch.equal(ops.encode(*arguments).cpu(), data), note
    assert_same_bits(ops.round_trip(*arguments), ops.round_trip(x, *wire, SEED, "reference"), note)
    options = *wire, x.shape[-1], x.dtype, False
    decoded = ops.decode(place(data, device), *options, backend)
    assert_same_bits(decoded, ops.decode(data, *options, "reference"), note)


@each_format
def test_shapes_dtypes_and_alignments(fused, wire):
    shapes = [(1,), (3, 37), (2, 3, 512), (70, 32), (1, 1024), (2, 20_501), (5, 1100)]
    for index, shape in enumerate(shapes):
        x = torch.randn(shape) * torch.randn(*shape[:-1], 1).mul(3).exp()
        place = misaligned if index % 2 else torch.Tensor.to
        assert_agrees(fused, wire, x.to(DTYPES[index % 3]), place)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("wire", [FORMATS[i] for i in (0, 1, 2, 3, 4, 13, 17, -1)], ids=str)
def test_every_16_bit_value_with_nan_inf_and_subnormals(fused, wire, dtype):
    x = every_value(torch.bfloat16 if dtype == torch.float32 else dtype).to(dtype)
    if dtype == torch.float32:  # at a tie of the 16 bits above, and on each side of one
        x.view(torch.int32).bitwise_or_(torch.tensor([0, 0x7FFF, 0x8000, 0x8001]).repeat(2**14))
    # In order, each group has one magnitude. Mixed, its small values reach every code.
    mixed = x.view(-1, 2048)[:, torch.randperm(2048)]
    assert_agrees(fused, wire, torch.cat([x.view(-1, 256), mixed.view(-1, 256)]))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("wire", [FORMATS[i] for i in (0, 4, 7, 13, 16, -1)], ids=str)
def test_any_bytes_decode_alike(fused, wire, dtype):
    data = torch.randint(256, (40, wire.row_bytes(190)), dtype=torch.uint8)
    for saturate in (False, True):
        options = *wire, 190, dtype, saturate
        decoded = ops.decode(data.to(device_of(fused)), *options, fused)
        assert_same_bits(decoded, ops.decode(data, *options, "reference"))


def test_the_operators_are_registered_soundly():
    x, wire = torch.randn(3, 40), WireFormat("mx4", 32, "stochastic")
    torch.library.opcheck(ops.encode, (x, *wire, SEED, "cpu"))
    torch.library.opcheck(ops.round_trip, (x, *wire, SEED, "cpu"))
    data = ops.encode(x, *wire, SEED, "cpu")
    torch.library.opcheck(ops.decode, (data, *wire, 40, torch.float16, True, "cpu"))
    with pytest.raises(ValueError, match="takes 51 bytes; got 34"):
        ops.decode(data, *wire, 65, torch.float32, False, "cpu")
