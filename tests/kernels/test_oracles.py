"""Every back end against libraries that share no code with it."""

import ml_dtypes
import numpy as np
import pytest
import torch

import qat
from qat import Cast, Format
from qat_kernels.formats import FORMATS
from qat_kernels.reference.noise import philox
from support import assert_same_bits, assert_same_values, cast_on, device_of, every_value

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


def scale_values(scale):
    """Every value of a 16-bit scale, in order, from the bit patterns of NumPy's types."""
    fp16, bf16 = (
        np.arange(1, top, dtype=np.uint16).view(dtype).astype(np.float64)
        for dtype, top in ((np.float16, 0x7C00), (ml_dtypes.bfloat16, 0x7F80))
    )
    return {"fp16": fp16, "bf16": bf16[bf16 >= 2.0**-126], "e5m7": np.intersect1d(fp16, bf16)}[
        scale
    ]


@pytest.mark.parametrize(
    ("name", "scale", "dtype"),
    [
        ("int4", "e5m7", torch.bfloat16),
        ("int8", "fp16", torch.float32),
        ("int8", "e5m7", torch.float16),
        ("e2m1", "bf16", torch.float32),
    ],
    ids=str,
)
def test_16_bit_scales_match_a_search_and_a_division_in_fp64(backend, name, scale, dtype):
    largest, scales, top = FORMATS[name].max, scale_values(scale), torch.finfo(dtype).max
    # Blocks on and beside some scales, and through all of fp32. Half steps make ties.
    some = torch.tensor(np.concatenate([scales[:140], scales[::41], scales[-3:]]) * largest)
    peaks = torch.cat([with_neighbours(some.float()), torch.logspace(-45, 38.5, 200)])
    steps = torch.randint(-int(4 * largest), int(4 * largest), (len(peaks), 32)) / (4 * largest)
    steps[:, 0], steps[:, 24:] = 1, torch.rand(len(peaks), 8)
    x = (steps.double() * peaks[:, None].clamp(max=top)).to(dtype)

    wide = x.double().numpy()
    fitting = np.searchsorted(scales * largest, np.abs(wide).max(1, keepdims=True))
    chosen = scales[np.minimum(fitting, len(scales) - 1)]
    scaled = np.clip(wide / chosen, -largest, largest)
    codes = np.rint(scaled) + 0.0 if "int" in name else scaled.astype(ML_DTYPES[name])
    expected = torch.tensor(codes.astype(np.float64) * chosen).clamp(-top, top).to(dtype)

    cast = Cast(name, 32, scale)
    assert_same_bits(cast_on(backend, x, cast), expected)
    packed = qat.pack(x.to(device_of(backend)), cast, backend=backend)
    assert packed.scales.dtype == (torch.bfloat16 if scale == "bf16" else torch.float16)
    assert_same_bits(packed.scales.double(), torch.tensor(chosen))
    assert_same_bits(packed.unpack(backend), expected)


def test_philox_gives_the_published_answer_for_zeros():
    zero = torch.tensor(0)
    assert philox(zero, zero, zero, rounds=10).tolist() == [
        0x6627E8D5,
        0xE169C58D,
        0xBC57AC4C,
        0x9B00DBD8,
    ]
