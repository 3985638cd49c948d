"""The wire formats against bytes recorded from FBGEMM and c10d, and against damage."""

import contextlib
import copy
import json
import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import qat
from qat import Spec, wire
from support import DTYPES, assert_same_bits, assert_same_values, vectors

CODECS = [
    wire.BF16(),
    wire.MX4(),
    wire.MX4(16, "ceil"),
    wire.FP8Rowwise(),
    wire.FP8Rowwise(False),
    wire.PaddedFP8Rowwise(row_dim=16),
]
each_codec = pytest.mark.parametrize("codec", CODECS, ids=str)


def recorded_cases(name, prefix=""):
    recorded = vectors(name)
    keys = [key for key in recorded if key.startswith(prefix) and key.endswith(("packed", "bits"))]
    assert len(keys) >= 4
    return [
        (recorded, key.split("/"), recorded[key], recorded[key.rpartition("/")[0] + "/y"])
        for key in keys
    ]


def test_padded_fp8_rowwise_bytes():
    for recorded, (_, case, way, size, _), packed, y in recorded_cases(
        "fbgemm_fp8_rowwise_hostbuild", "padded"
    ):
        layout = way == "fwd", int(size.removeprefix("row_dim"))
        assert torch.equal(
            wire.to_padded_fp8_rowwise(recorded[f"padded/{case}/x"], *layout), packed
        ), case
        assert_same_values(wire.from_padded_fp8_rowwise(packed, *layout), y, case)


def test_plain_fp8_rowwise_bytes():
    for recorded, (_, case, way, _), packed, y in recorded_cases(
        "fbgemm_fp8_rowwise_hostbuild", "rowwise"
    ):
        assert torch.equal(
            wire.to_fp8_rowwise(recorded[f"rowwise/{case}/x"], way == "fwd"), packed
        ), case
        assert_same_values(wire.from_fp8_rowwise(packed, way == "fwd"), y, case)


@pytest.mark.parametrize("way", ["fwd", "bwd"])
def test_the_element_codec_matches_fbgemms_own_operators(way):
    recorded, trailer = vectors("fbgemm_hfp8"), torch.tensor([1.0, 0]).view(torch.uint8)
    every_code = torch.cat([torch.arange(256, dtype=torch.uint8), trailer])
    assert_same_values(
        wire.from_fp8_rowwise(every_code, way == "fwd"), recorded[f"{way}/decode_table"]
    )
    top = 0.9375 if way == "fwd" else 0.875
    for case in ("random", "ties"):
        x = torch.cat(
            [recorded[f"{way}/{case}/x"].clamp(-top, top), torch.tensor([top])]
        )  # a scale of one
        assert torch.equal(
            wire.to_fp8_rowwise(x, way == "fwd")[: len(x) - 1], recorded[f"{way}/{case}/codes"]
        )


def test_mx4_bytes():
    for recorded, (case, _, size, rule, _), packed, y in recorded_cases("fbgemm_mx4"):
        assert torch.equal(wire.to_mx4(recorded[f"{case}/x"], int(size[1:]), rule), packed), (
            case,
            size,
            rule,
        )
        assert_same_values(wire.from_mx4(packed, int(size[1:])), y, case)


def test_bf16_bytes():
    for recorded, (case, _), bits, y in recorded_cases("c10d_bf16"):
        encoded = wire.to_bf16(recorded[f"{case}/x"])
        assert torch.equal(encoded.view(torch.int16), bits)
        assert_same_bits(wire.from_bf16(encoded), y)


def test_bf16_bytes_against_the_c10d_that_is_installed():
    # Every bf16 value, with the bits below it at a tie and on each side of one.
    tails = torch.tensor([0, 0x7FFF, 0x8000, 0x8001])
    x = (torch.arange(-(2**15), 2**15)[:, None] << 16 | tails).int().view(torch.float32)
    x = x[x.isfinite().all(1)]
    theirs = torch.ops.quantization._FloatToBfloat16Quantized(x)
    assert torch.equal(wire.to_bf16(x).view(torch.int16), theirs.view(torch.int16))
    assert_same_bits(
        wire.from_bf16(theirs), torch.ops.quantization._Bfloat16QuantizedToFloat(theirs)
    )


def test_the_padded_layout():
    encoded = wire.to_padded_fp8_rowwise(torch.ones(20), row_dim=8).view(3, 16)
    assert encoded[:, :8].tolist() == [[0x77] * 8, [0x77] * 8, [0x77] * 4 + [0] * 4]
    assert encoded[:, 8:].contiguous().view(torch.float32)[:, 0].tolist() == [0.9375] * 3
    assert encoded[:, 8:].contiguous().view(torch.int32)[:, 1].tolist() == [-2, -1, 4]


@pytest.mark.parametrize("rows", [(), (3,)])
def test_pieces_packed_apart_can_be_concatenated(rows):
    pieces = [
        wire.to_padded_fp8_rowwise(torch.randn(*rows, length), row_dim=8)
        for length in (5, 24, 1, 20)
    ]
    apart = torch.cat([wire.from_padded_fp8_rowwise(piece, row_dim=8) for piece in pieces], -1)
    assert apart.shape == (*rows, 50)
    assert torch.equal(wire.from_padded_fp8_rowwise(torch.cat(pieces, -1), row_dim=8), apart)


def test_mx4_stochastic_scales_and_the_capped_exponent():
    for significand, chance in ((1.4, 0), (1.6, 0.2), (1.9, 0.8)):
        scales = wire.to_mx4(torch.full((20_000, 2), significand), 2, "stochastic")[:, 1]
        assert (scales - 125.0).mean().item() == pytest.approx(chance, abs=0.015)
    huge = torch.full((32,), 3.4e38)
    assert wire.to_mx4(huge)[-1] == 252
    assert wire.from_mx4(wire.to_mx4(huge)).isfinite().all()


@each_codec
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_dtypes_strides_and_sizes(codec, dtype):
    x = torch.randn(37, 3, 2).to(dtype).permute(2, 1, 0)
    encoded = codec.encode(x)
    assert_same_bits(encoded, codec.encode(x.float().contiguous()))
    assert encoded.nbytes == codec.nbytes(x.shape)
    strided = encoded.transpose(0, 2).contiguous().transpose(0, 2)
    assert_same_bits(codec.decode(strided, dtype), codec.decode(encoded).to(dtype))
    for empty in (x[:0], x[..., :0]):
        assert codec(empty).shape == empty.shape


@each_codec
@pytest.mark.parametrize("bits", [0x7FC00000, 0x7FFFFFFF, 0x7F800001, -1, 0x7F800000])
def test_nan_and_inf_never_become_numbers(codec, bits):
    x = torch.randn(2, 40)
    clean = codec(x)
    x.view(torch.int32)[0, 3] = bits
    assert not codec(x)[0, 3].isfinite()
    assert torch.equal(codec(x)[1], clean[1])


@each_codec
def test_a_model_can_train_against_the_round_trip(codec):
    x, grad = torch.randn(4, 37, requires_grad=True), torch.randn(4, 37)
    assert torch.equal(codec(x), codec.decode(codec.encode(x))[:, :37])
    assert torch.equal(torch.autograd.grad(codec(x), x, grad)[0], grad)
    assert torch.equal(torch.autograd.grad(codec(x, wire.MX4()), x, grad)[0], wire.MX4()(grad))

    spec = Spec(output=codec)
    assert (
        Spec.from_dict(json.loads(json.dumps(spec.to_dict())))
        == pickle.loads(pickle.dumps(spec))
        == spec
    )
    original, ids = torch.nn.EmbeddingBag(9, 37), torch.randint(9, (4, 3))
    layer = qat.prepare(copy.deepcopy(original), spec)
    assert torch.equal(layer(ids), codec(original(ids)))
    assert qat.verify(layer, ids).ok


def test_the_round_trip_compiles():
    layer, x = (
        qat.layers.QuantLinear(8, 20, spec=Spec(output=wire.PaddedFP8Rowwise(row_dim=8))),
        torch.randn(3, 8),
    )
    assert torch.equal(torch.compile(layer, fullgraph=True, backend="aot_eager")(x), layer(x))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: wire.from_mx4(wire.to_mx4(torch.ones(64))[:-1]), "cut short"),
        (lambda: wire.from_fp8_rowwise(wire.to_fp8_rowwise(torch.ones(64))[:-4]), "cut short"),
        (
            lambda: wire.from_padded_fp8_rowwise(wire.to_padded_fp8_rowwise(torch.ones(600))[:528]),
            "cut short",
        ),
        (
            lambda: wire.from_padded_fp8_rowwise(
                torch.stack([wire.to_padded_fp8_rowwise(torch.ones(n)) for n in (5, 6)])
            ),
            "pad words",
        ),
        (lambda: wire.PaddedFP8Rowwise(row_dim=6), "multiple of 4"),
        (lambda: wire.MX4(scale_rounding="rceil"), "floor, ceil, nearest, even, stochastic"),
    ],
)
def test_a_wrong_value(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: wire.from_bf16(torch.ones(4)), "must be a tensor of torch.float16"),
        (lambda: wire.to_mx4(torch.ones(4, dtype=torch.int32)), "got torch.int32"),
        (lambda: Spec(input=wire.BF16()), "input: a cast must be"),
    ],
)
def test_a_wrong_type(call, message):
    with pytest.raises(TypeError, match=message):
        call()


@given(
    st.sampled_from(CODECS),
    st.integers(1, 70),
    st.integers(0, 30),
    st.lists(st.tuples(st.integers(0), st.integers(0, 255))),
)
def test_a_damaged_buffer_decodes_within_its_size_or_raises_value_error(codec, length, cut, edits):
    encoded = codec.encode(torch.linspace(-3, 5, 2 * length).view(2, length))
    for place, byte in edits:
        encoded.view(torch.uint8).view(-1)[place % encoded.nbytes] = byte
    encoded = encoded[:, : max(encoded.shape[1] - cut, 0)]
    with contextlib.suppress(ValueError):
        decoded = codec.decode(encoded)
        assert len(decoded) == 2
        assert decoded.shape[1] <= 2 * encoded.shape[1]


@given(
    st.sampled_from(["mxfp4", "mxfp6", "nvfp4", "fp8_row", "mxint8"]),
    st.integers(1, 70),
    st.integers(0, 2**31),
)
def test_any_bytes_unpack_as_the_reference_reads_them(name, length, seed):
    cast = qat.Cast.preset(name)
    size = qat.pack(torch.ones(3, length), cast).nbytes
    data = torch.randint(
        256, (size,), dtype=torch.uint8, generator=torch.Generator().manual_seed(seed)
    )
    packed = qat.Packed.from_bytes(data, cast, (3, length), torch.float32)
    assert_same_values(packed.unpack(), packed.unpack("reference"))


@each_codec
def test_a_round_trip_keeps_the_largest_fp16_finite(codec):
    assert codec(torch.full((1, 32), 65504.0).half()).isfinite().all()
