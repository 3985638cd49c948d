"""Every back end against libraries that share no code with it."""

import ml_dtypes
import numpy as np
import pytest
import torch

from qat import Cast, Format
from qat_kernels.formats import FORMATS
from qat_kernels.reference.noise import philox
from support import assert_same_bits, assert_same_values, cast_on, every_value

ML_DTYPES = {
    "e4m3fn": ml_dtypes.float8_e4m3fn,
    "e5m2": ml_dtypes.float8_e5m2,
    "e4m3fnuz": ml_dtypes.float8_e4m3fnuz,
    "e5m2fnuz": ml_dtypes.float8_e5m2fnuz,
    "e4m3b11fnuz": ml_dtypes.float8_e4m3b11fnuz,
    "e3m2": ml_dtypes.float6_e3m2fn,
    "e2m3": ml_dtypes.float6_e2m3fn,
    "e2m1": ml_dtypes.float4_e2m1fn,
    "bf16": ml_dtypes.bfloat16,
    "fp16": np.float16,
}
CUSTOM = {
    Format(3, 4, specials="ieee"): ml_dtypes.float8_e3m4,
    Format(4, 3, specials="ieee"): ml_dtypes.float8_e4m3,
}
ELEMENTS = {FORMATS[name]: dtype for name, dtype in ML_DTYPES.items()} | CUSTOM


def through(x, dtype):
    with np.errstate(all="ignore"):
        return torch.from_numpy(x.float().numpy().astype(dtype).astype(np.float32))


def with_neighbours(x):
    return torch.cat(
        [x, x.nextafter(torch.tensor(torch.inf)), x.nextafter(torch.tensor(-torch.inf))]
    )


@pytest.mark.parametrize("element", ELEMENTS, ids=str)
def test_limits_match_ml_dtypes(element):
    info = ml_dtypes.finfo(ELEMENTS[element])
    assert (element.max, 2.0**element.emin, element.bits) == (
        float(info.max),
        float(info.smallest_normal),
        info.bits,
    )


@pytest.mark.parametrize("element", ELEMENTS, ids=str)
def test_every_bf16_value_matches_ml_dtypes(backend, element):
    x = every_value(torch.bfloat16)
    saturated = through(x.float().clamp(-element.max, element.max), ELEMENTS[element])
    saturated[x.isnan()] = torch.nan  # ml_dtypes turns NaN into zero where a format lacks it
    assert_same_bits(cast_on(backend, x, Cast(element)), saturated.bfloat16())
    if element.has_nan:
        actual = cast_on(backend, x.float(), Cast(element, overflow="nonfinite"))
        assert_same_bits(actual, through(x, ELEMENTS[element]))


@pytest.mark.parametrize("name", ["e4m3fn", "bf16"])
def test_every_fp16_value_matches_ml_dtypes(backend, name):
    x = every_value(torch.float16)
    expected = through(x, ML_DTYPES[name]).half()
    assert_same_bits(cast_on(backend, x, Cast(name, overflow="nonfinite")), expected)


@pytest.mark.parametrize(("name", "largest"), [("int8", 127), ("int4", 7), ("int2", 1)])
def test_integers_match_torch_round(backend, name, largest):
    x = with_neighbours(torch.arange(-300, 301) / 2)
    assert_same_bits(cast_on(backend, x, Cast(name)), x.round().clamp(-largest, largest) + 0.0)


@pytest.mark.parametrize(
    ("rounding", "mode"),
    [
        ("nearest_even", "TiesToEven"),
        ("nearest_away", "TiesToAway"),
        ("toward_zero", "TowardZero"),
        ("up", "TowardPositive"),
        ("down", "TowardNegative"),
    ],
)
@pytest.mark.parametrize("name", ["e4m3fn", "e5m2", "e3m2", "e2m3", "e2m1", "bf16"])
def test_rounding_modes_match_gfloat_at_every_gap(backend, name, rounding, mode):
    gfloat = pytest.importorskip("gfloat")
    formats = pytest.importorskip("gfloat.formats")
    info = getattr(
        formats, "format_info_bfloat16" if name == "bf16" else f"format_info_ocp_{name[:4]}"
    )
    values = torch.tensor(gfloat.decode_ndarray(info, np.arange(2 ** (info.k - 1))))
    values = values[values.isfinite()]
    if name == "bf16":
        values = torch.cat([values[:300], values[16000:16300], values[-300:]])
    gaps = torch.cat([values, (values[1:] + values[:-1]) / 2, values[-1:] * 1.003]).float()
    x = with_neighbours(torch.cat([gaps, -gaps]))
    expected = gfloat.round_ndarray(info, x.double().numpy(), gfloat.RoundMode[mode], sat=True)
    assert_same_values(
        cast_on(backend, x, Cast(name, rounding=rounding)), torch.tensor(expected).float()
    )


@pytest.mark.parametrize(
    "name", ["mxfp8_e4m3", "mxfp8_e5m2", "mxfp6_e3m2", "mxfp6_e2m3", "mxfp4_e2m1"]
)
def test_ocp_blocks_match_gfloat(backend, name):
    gfloat = pytest.importorskip("gfloat")
    info = getattr(pytest.importorskip("gfloat.formats"), f"format_info_{name}")
    x = torch.randn(24, 32) * torch.logspace(-20, 20, 24)[:, None]
    expected = np.stack(
        [gfloat.quantize_block(info, row, gfloat.compute_scale_amax) for row in x.double().numpy()]
    )
    cast = Cast(name[6:].replace("e4m3", "e4m3fn"), 32, "e8m0")
    assert_same_values(cast_on(backend, x, cast), torch.tensor(expected).float())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("rule", ["floor", "ceil", "even", "rceil"])
def test_scale_rules_match_torchao(backend, rule, dtype):
    mx = pytest.importorskip("torchao.prototype.mx_formats.mx_tensor")
    x = (torch.randn(64, 128) * torch.logspace(-6, 6, 64)[:, None]).to(dtype)
    for name, element in {
        "e4m3fn": torch.float8_e4m3fn,
        "e5m2": torch.float8_e5m2,
        "e2m3": "fp6_e2m3",
        "e3m2": "fp6_e3m2",
        "e2m1": torch.float4_e2m1fn_x2,
    }.items():
        scales, codes = mx.to_mx(x, element, 32, mx.ScaleCalculationMode[rule.upper()])
        expected = mx.to_dtype(codes, scales, element, 32, dtype)
        assert_same_bits(cast_on(backend, x, Cast(name, 32, "e8m0", rule)), expected, name)


@pytest.mark.parametrize("name", ["e4m3fn", "e5m2fnuz"])
@pytest.mark.parametrize(("block", "axis"), [("tensor", None), ("row", -1)])
def test_fp32_scales_follow_transformer_engines_order(backend, name, block, axis):
    x = (torch.randn(40, 300) * torch.logspace(-3, 3, 40)[:, None]).numpy()
    scale = np.float32(FORMATS[name].max) / np.abs(x).max(axis, keepdims=True)
    expected = (x * scale).astype(ML_DTYPES[name]).astype(np.float32) * (np.float32(1) / scale)
    assert_same_bits(cast_on(backend, torch.tensor(x), Cast(name, block)), torch.tensor(expected))


def test_philox_gives_the_published_answer_for_zeros():
    zero = torch.tensor(0)
    assert philox(zero, zero, zero, rounds=10).tolist() == [
        0x6627E8D5,
        0xE169C58D,
        0xBC57AC4C,
        0x9B00DBD8,
    ]
