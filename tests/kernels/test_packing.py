"""`qat.pack` and `Packed`."""

import dataclasses
import random

import ml_dtypes
import numpy as np
import pytest
import torch

import qat
from qat import Cast, Packed
from support import assert_same_bits, device_of, vectors
from support.cases import draw_cast, draw_tensor


@pytest.mark.parametrize("seed", range(2))
def test_unpacking_equals_fake_quant_and_the_back_ends_write_the_same_bytes(backend, seed):
    draws, device = random.Random(seed), device_of(backend)
    for case in range(24 if backend == "triton" else 300):
        cast = draw_cast(draws)
        x = draw_tensor(
            draws, finite=cast.block is None and not cast.format.has_nan, large=case % 25 == 0
        )
        dim = draws.randrange(x.dim())
        if case % 2:  # rows that fill whole bytes take the one-step path
            x = x.repeat_interleave(8, dim).narrow(dim, 0, -(-x.shape[dim] // 8) * 8)
        note = f"{cast!r} of {x.dtype} {x.shape} along {dim}"
        packed = qat.pack(x.to(device), cast, dim, backend, seed=case)
        assert_same_bits(
            packed.unpack(backend), qat.fake_quant(x, cast, dim, "reference", seed=case), note
        )
        if backend != "reference" and not packed.unpack(backend).isnan().any():
            assert torch.equal(
                packed.to_bytes().cpu(), qat.pack(x, cast, dim, "reference", seed=case).to_bytes()
            ), note


@pytest.mark.parametrize(
    ("name", "nbytes"),
    [
        ("mxfp4", 2048 + 128),
        ("mxfp6", 3072 + 128),
        ("mxfp8", 4096 + 128),
        ("nvfp4", 2048 + 256 + 4),
        ("fp8", 4096 + 4),
        ("fp8_row", 4096 + 128),
    ],
)
def test_true_size(name, nbytes):
    packed = qat.pack(torch.randn(32, 128), name)
    assert packed.nbytes == len(packed.to_bytes()) == nbytes
    assert packed.codes.untyped_storage().nbytes() == packed.codes.nbytes
    assert qat.pack(torch.randn(4, 10), Cast(qat.Format.integer(3))).nbytes == 4 * 4


@pytest.mark.parametrize("name", ["e4m3fn", "e5m2", "e4m3fnuz", "e5m2fnuz", "e4m3b11fnuz"])
def test_every_code_means_what_it_does_in_ml_dtypes(backend, name):
    codes, cast = torch.arange(256, dtype=torch.uint8), Cast(name, overflow="nonfinite")
    values = torch.tensor(
        codes.numpy().view(getattr(ml_dtypes, f"float8_{name}")).astype(np.float32)
    )
    on_device = Packed.from_bytes(codes.to(device_of(backend)), cast, (256,), torch.float32)
    assert_same_bits(on_device.unpack(backend), values)
    written = qat.pack(values.to(device_of(backend)), cast, backend=backend).codes[0].cpu()
    assert torch.equal(written[~values.isnan()], codes[~values.isnan()])


def test_codes_lie_lowest_bit_first():
    x = torch.tensor([0.5, -6, 1, 2, 0, 0, 0, 0])
    assert qat.pack(x, Cast("e2m1")).codes.tolist() == [[0xF1, 0x42, 0, 0]]
    assert qat.pack(x, Cast("int4")).codes.tolist() == [[0xA0, 0x21, 0, 0]]
    assert (
        int.from_bytes(bytes(qat.pack(x, Cast("e2m3")).codes[0].tolist()), "little")
        == 4 | 60 << 6 | 8 << 12 | 16 << 18
    )


def test_nvfp4_bytes_are_transformer_engines(backend):
    recorded = vectors("te_nvfp4")
    for case in ("gauss_bf16", "gauss_fp32", "heavy_bf16", "zero_blocks"):
        for side, dim in (("row", 1), ("col", 0)):
            packed = qat.pack(
                recorded[f"{case}/x"].to(device_of(backend)), "nvfp4", dim, backend
            ).to("cpu")
            assert torch.equal(packed.codes, recorded[f"{case}/1x16/{side}/packed"])
            assert torch.equal(packed.scales, recorded[f"{case}/1x16/{side}/scale"])


@pytest.mark.parametrize("shape", [(), (0,), (3, 0), (0, 5), (3, 5)])
@pytest.mark.parametrize("dtype", [torch.float16, torch.float64], ids=str)
@pytest.mark.parametrize(
    "cast", [Cast.preset("nvfp4"), Cast.preset("mxfp6"), Cast.preset("fp8"), Cast("fp16")], ids=str
)
def test_odd_shapes_round_trip_through_unaligned_bytes(shape, dtype, cast):
    x = torch.randn(shape).to(dtype)
    data = torch.cat([torch.zeros(1, dtype=torch.uint8), qat.pack(x, cast).to_bytes()])[1:]
    assert_same_bits(Packed.from_bytes(data, cast, shape, dtype).unpack(), qat.fake_quant(x, cast))


def test_nan_with_nowhere_to_go_is_refused():
    with pytest.raises(ValueError, match="no code for it"):
        qat.pack(torch.tensor([torch.nan]), Cast("e2m1"))


def test_inconsistent_parts_are_refused():
    packed = qat.pack(torch.randn(4, 64), "nvfp4")
    for change in (
        {"codes": packed.codes[:, 1:]},
        {"scales": packed.scales.float()},
        {"amax": None},
        {"shape": (4, 80)},
    ):
        with pytest.raises(ValueError, match="must be"):
            dataclasses.replace(packed, **change)
    with pytest.raises(ValueError, match="takes 148 bytes"):
        Packed.from_bytes(packed.to_bytes()[:-1], packed.cast, packed.shape, packed.dtype)
