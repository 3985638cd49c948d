"""What the manual promises of every cast."""

import math
import random

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import qat
from qat import Cast, fake_quant
from qat_kernels.formats import FORMATS
from qat_kernels.functional import rotate
from support import assert_same_bits, assert_same_values, cast_on, device_of
from support.cases import draw_cast, draw_tensor

randoms = st.integers(0, 2**32).map(random.Random)


@given(randoms)
def test_shape_and_dtype_are_kept_and_the_input_is_untouched(draws):
    x = draw_tensor(draws)
    before = x.clone()
    y = fake_quant(x, draw_cast(draws), draws.randrange(x.dim()))
    assert (y.shape, y.dtype) == (x.shape, x.dtype)
    assert y.data_ptr() != x.data_ptr()
    assert_same_bits(x, before)


@given(randoms)
def test_saturation_keeps_finite_input_finite_and_zeros_zero(draws):
    x = draw_tensor(draws, finite=True)
    y = fake_quant(x, draw_cast(draws, overflow="saturate"))
    assert y.isfinite().all()
    assert (y[x == 0] == 0).all()
    assert (y.double() * x.double() >= 0).all()


@given(randoms, st.integers(2, 50))
def test_a_short_block_is_as_if_padded_and_never_crosses_rows(draws, block):
    x, cast = draw_tensor(draws), draw_cast(draws, block=block)
    padded = torch.nn.functional.pad(x, (0, -x.shape[-1] % block))
    assert_same_bits(
        fake_quant(x, cast, seed=1), fake_quant(padded, cast, seed=1)[..., : x.shape[-1]]
    )


@given(randoms)
def test_strides_and_the_position_of_dim_do_not_matter(draws):
    x, cast = draw_tensor(draws), draw_cast(draws)
    dim = draws.randrange(x.dim())
    last = x.movedim(dim, -1).contiguous()
    assert_same_bits(
        fake_quant(x, cast, dim, seed=3).movedim(dim, -1), fake_quant(last, cast, seed=3)
    )


@given(
    randoms,
    st.sampled_from([math.nan, math.inf, -math.inf]),
    st.sampled_from(["fp32", "e8m0", "e5m7"]),
)
def test_a_non_finite_value_takes_its_block_and_no_other(draws, value, scale):
    x, cast = torch.randn(6, 50), draw_cast(draws, block=16, scale=scale)
    expected = fake_quant(x, cast, seed=0)
    row, column = draws.randrange(6), draws.randrange(50)
    x[row, column] = value
    expected[row, column // 16 * 16 :][:16] = math.nan
    assert_same_bits(fake_quant(x, cast, seed=0), expected)


@pytest.mark.parametrize(
    "cast", [Cast.preset("fp8"), Cast.preset("fp8", amax=2.0), Cast.preset("nvfp4")], ids=str
)
def test_a_non_finite_value_takes_all_that_share_a_tensor_scale(backend, cast):
    x = torch.randn(3, 64)
    x[1, 5] = math.inf
    assert cast_on(backend, x, cast).isnan().all()


@pytest.mark.parametrize(
    ("cast", "beyond"),
    [
        (Cast("e2m1"), 6),
        (Cast("e5m2", overflow="nonfinite"), math.inf),
        (Cast("e4m3fn", overflow="nonfinite"), math.nan),
    ],
    ids=str,
)
def test_without_a_scale_inf_follows_overflow(backend, cast, beyond):
    x = torch.tensor([math.inf, -math.inf, 1e9, math.nan, 1])
    assert_same_bits(
        cast_on(backend, x, cast), torch.tensor([beyond, -beyond, beyond, math.nan, 1])
    )


@pytest.mark.parametrize(
    ("rule", "first_to_go_up"),
    [
        ("ceil", 1 + 2**-23),
        ("nearest", 1.4142136573791504),
        ("even", 1.75),
        ("rceil", 1.5 + 2**-23),
        (1.25, 1.25),
    ],
)
def test_each_scale_rule_switches_at_its_threshold(backend, rule, first_to_go_up):
    # With amax in [1, 2), e2m1 holds 0.125 only under the lower scale.
    x = torch.tensor([[first_to_go_up - 2**-23, 0.125], [first_to_go_up, 0.125]]).double()
    for power in (2.0**-100, 1.0, 2.0**100):
        y = cast_on(backend, (x * power).float(), Cast("e2m1", 2, "e8m0", rule))
        assert y[:, 1].tolist() == [0.125 * power, 0]


@pytest.mark.parametrize("name", ["mxfp8", "mxfp4", "mxint8", "fp8", "nvfp4"])
@pytest.mark.parametrize("size", [1e-38, 1e-25, 3e38])
def test_extreme_magnitudes_keep_their_precision(backend, name, size):
    x = torch.linspace(-1, 1, 64) * size
    assert ((cast_on(backend, x, name).double() - x.double()).abs() <= 0.2 * size).all()


@pytest.mark.parametrize("shape", [(), (0,), (3, 0), (0, 5), (1, 1, 1)])
def test_empty_and_scalar_tensors(backend, shape):
    x = torch.full(shape, 1.5)
    for cast in ("mxfp4", "fp8", Cast.preset("nvfp4", rounding="stochastic")):
        torch.testing.assert_close(cast_on(backend, x, cast), x)


def test_fp64_is_rounded_once():
    just_past_a_tie = torch.tensor([2.5 + 1e-12, 6.0], dtype=torch.float64)
    assert fake_quant(just_past_a_tie, "mxfp4").tolist() == [3, 6]
    x = torch.randn(8, 64)
    for name in ("mxfp8", "fp8", "nvfp4"):
        assert_same_bits(fake_quant(x.double(), name), fake_quant(x, name).double())
        assert fake_quant(x.double() * 1e200, name).isfinite().all()


@pytest.mark.parametrize("name", ["e2m1", "e4m3fn", "int4", "bf16"])
def test_stochastic_rounding_is_unbiased_and_picks_a_neighbour(name):
    values = torch.tensor([0.003, 0.1, 1.0, 1.1, -2.7, 4.5, 5.9])
    low, high = (fake_quant(values, Cast(name, rounding=way)) for way in ("down", "up"))
    y = fake_quant(values.expand(200_000, -1), Cast(name, rounding="stochastic"))
    assert ((y == low) | (y == high)).all()
    deviation = ((values - low) * (high - values) / len(y)).sqrt()
    assert ((y.double().mean(0) - values).abs() <= 4 * deviation).all()


def test_stochastic_draws_are_independent_along_and_across_rows():
    y = fake_quant(torch.full((512, 512), 0.5), Cast("int8", rounding="stochastic")) * 2 - 1
    for dim in (0, 1):
        for lag in (1, 2, 4, 8, 64):
            assert (y * y.roll(lag, dim)).mean().abs() < 4 / 512


def test_a_stochastic_scale_goes_up_as_often_as_the_significand_says():
    x = torch.tensor([1.3, 0.125]).expand(100_000, 2)
    went_up = fake_quant(x, Cast("e2m1", 2, "e8m0", "stochastic"))[:, 1] == 0
    assert went_up.float().mean().item() == pytest.approx(0.3, abs=0.006)


def test_torchs_generator_seeds_it():
    x, cast = torch.randn(8, 64), Cast.preset("mxfp4", rounding="stochastic")
    torch.manual_seed(1)
    first, second = fake_quant(x, cast), fake_quant(x, cast)
    torch.manual_seed(1)
    assert torch.equal(fake_quant(x, cast, backend="reference"), first)
    assert not torch.equal(first, second)
    state = torch.get_rng_state()
    fake_quant(x, "mxfp4")
    assert torch.equal(torch.get_rng_state(), state)


def block_errors(x, y, block):
    return (x.double() - y.double()).square().view(-1, block).sum(1)


@pytest.mark.parametrize("name", ["e2m1", "e4m3fn", "int4", "e3m2"])
def test_mse_takes_the_power_of_two_with_the_lower_error(backend, name):
    x = torch.randn(64, 256)
    x[::2, ::32] *= 300  # an outlier over values that flush to zero under either scale
    lower, upper, best = (
        block_errors(x, cast_on(backend, x, Cast(name, 32, "e8m0", rule)), 32)
        for rule in ("floor", "ceil", "mse")
    )
    assert torch.equal(best, torch.minimum(lower, upper))
    assert (lower < upper).any() or name == "e4m3fn"
    assert (upper < lower).any()


def test_mse_takes_the_better_of_six_and_four_in_nvfp4(backend):
    x = torch.randn(64, 256)
    blocks, tensor_scale = x.view(-1, 16), 2688 / x.abs().max().double()
    errors = []
    for top in (6, 4):
        scale = (blocks.abs().amax(1, keepdim=True) * tensor_scale / top).clamp(max=448)
        scale = scale.to(torch.float8_e4m3fn).double() / tensor_scale
        errors.append(
            block_errors(x, (fake_quant(blocks / scale, Cast("e2m1")) * scale).view_as(x), 16)
        )
    best = block_errors(x, cast_on(backend, x, Cast.preset("nvfp4", scale_rounding="mse")), 16)
    torch.testing.assert_close(best, torch.minimum(*errors), rtol=1e-4, atol=0)


def test_tiles_span_the_other_dimensions_flattened():
    x = torch.randn(3, 10, 5)
    rows = x.movedim(1, -1).reshape(15, 10)
    tiles = [
        torch.cat([fake_quant(tile, "fp8") for tile in band.split(6, 1)], 1)
        for band in rows.split(4)
    ]
    actual = fake_quant(x, Cast("e4m3fn", (4, 6)), 1)
    assert_same_bits(actual.movedim(1, -1).reshape(15, 10), torch.cat(tiles))


def test_a_fixed_amax_and_one_in_a_tensor_set_the_scale(backend):
    x = torch.tensor([0.3, 1.0, 2.0, -5.0])
    fixed = cast_on(backend, x, Cast("int4", "tensor", amax=1.75))
    assert fixed.tolist() == [0.25, 1.0, 1.75, -1.75]
    assert torch.equal(cast_on(backend, x, Cast("int4", "tensor"), amax=torch.tensor(1.75)), fixed)


@pytest.mark.parametrize(
    ("cast", "kept"),
    [
        (Cast("e2m1", gradient="clipped"), [1, 1, 0, 0]),
        (Cast("e2m1", 4, "e8m0", gradient="clipped"), [1, 1, 0, 0]),
        (Cast("e2m1", 4, "e8m0", "rceil", gradient="clipped"), [1, 1, 1, 1]),
        (Cast("e2m1", "tensor", gradient="clipped", amax=1.0), [1, 0, 0, 0]),
        (Cast("e2m1"), [1, 1, 1, 1]),
    ],
    ids=str,
)
def test_gradients(backend, cast, kept):
    x = torch.tensor([1, 6, 6.001, -7], requires_grad=True)
    cast_on(backend, x, cast).sum().backward()
    assert x.grad.tolist() == kept


@pytest.mark.parametrize("name", ["e4m3fn", "e5m2fnuz"])
def test_a_scale_from_the_current_amax_never_clips_or_overflows(name):
    x = (torch.rand(5000, 4) * 10).requires_grad_()
    y = fake_quant(x, Cast(name, "row", rounding="up", overflow="nonfinite", gradient="clipped"))
    y.sum().backward()
    assert y.isfinite().all()
    assert (x.grad == 1).all()


def test_the_clipped_gradient_stores_no_mask_and_can_be_differentiated():
    x, saved = torch.tensor([1.0, 7.0], requires_grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        y = fake_quant(x, Cast("e2m1", gradient="clipped"))
    assert [t.data_ptr() for t in saved] == [x.data_ptr()]
    (grad,) = torch.autograd.grad(y.square().sum(), x, create_graph=True)
    assert torch.autograd.grad(grad.sum(), x)[0].tolist() == [2, 0]


@pytest.mark.parametrize("size", [2, 16, 64])
def test_the_rotation_is_orthogonal_and_spreads_each_element_evenly(size):
    matrix = rotate(torch.eye(size), size)
    torch.testing.assert_close(matrix @ matrix.T, torch.eye(size))
    torch.testing.assert_close(matrix.abs(), torch.full((size, size), size**-0.5))
    x = torch.randn(3, 2 * size, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(lambda x: rotate(x, size), x)


@pytest.mark.parametrize("element", FORMATS.values(), ids=str)
def test_casting_twice_changes_nothing(element):
    once = fake_quant(torch.randn(16, 64) * 3, Cast(element, 32, "e8m0"))
    assert_same_values(qat.fake_quant(once, Cast(element, 32, "e8m0")), once)


def test_a_16_bit_scale_clips_only_past_its_own_largest_value(backend):
    x = torch.rand(4, 32) * torch.tensor([[1e-7], [0.3], [4e5], [1e6]])
    x = x.to(device_of(backend)).requires_grad_()
    cast = Cast("int4", 32, "e5m7", gradient="clipped")
    (grad,) = torch.autograd.grad(qat.fake_quant(x, cast, backend=backend).sum(), x)
    assert torch.equal(grad == 0, x > 7 * 65280)
    assert not grad[3].all()
