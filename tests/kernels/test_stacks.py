"""A stack of matrices in one launch, against a loop over its slices in the reference."""

import random

import pytest
import torch

import qat
from qat_kernels.functional import (
    CastState,
    apply_cast,
    checked_amax,
    clip_gradient,
    draw_seed,
    measure_amax,
    measure_slices,
)
from qat_kernels.ops import casting, packing
from support import DTYPES, assert_same_bits, device_of, operator_counts
from support.cases import draw_cast

CASES = {"reference": 30, "cpu": 120, "triton": 20}
SHAPES = [(1, 1), (1, 13), (1, 96), (1, 1101), (5, 1), (3, 37), (20, 48), (40, 70), (2, 9000)]


def draw_stack(draws):
    """Slices of very different sizes, so that a scale that crossed them would show."""
    x = torch.randn(draws.choice([1, 2, 5]), *draws.choice(SHAPES))
    x *= torch.tensor([draws.choice([1, 1, 300, 1e-3, 1e-30, 0]) for _ in x]).view(-1, 1, 1)
    if draws.random() < 0.2:
        x[0, -1, -1] = draws.choice([torch.nan, torch.inf])
    x = x.to(draws.choice(DTYPES))
    return draws.choice(
        [x, x, x.mT, x.mT, x[..., ::2], x.transpose(0, 1).contiguous().transpose(0, 1)]
    )


def draw_state(draws, x, cast, dim=-1):
    amax, own = checked_amax(x, cast, None), None
    if cast.has_tensor_scale and draws.random() < 0.5:
        amax = torch.rand(len(x)) * 4
    if cast.has_tensor_scale and draws.random() < 0.5:
        own = measure_slices(x, "reference", cast.hadamard, dim)
    return CastState(draw_seed(cast, x.device, (len(x),)), amax, own)


def of_slice(state, i):
    return CastState(*(part[i] if part is not None and part.dim() else part for part in state))


def moved(state, backend):
    return CastState(*(None if part is None else part.to(device_of(backend)) for part in state))


def check_cast(x, cast, dim, state, backend):
    x, grad = x.detach().requires_grad_(), torch.randn(x.shape).to(x.dtype)
    alone = [
        apply_cast(x[i], cast, dim - 1, of_slice(state, i), "reference") for i in range(len(x))
    ]
    expected, there = torch.stack(alone), x.to(device_of(backend))
    actual = apply_cast(there, cast, dim, moved(state, backend), backend, stacked=True)
    note = f"{cast!r} of {x.dtype} {x.shape} {x.stride()} along {dim}"
    assert_same_bits(actual, expected, note)
    grads = [torch.autograd.grad(y, x, grad.to(y.device))[0] for y in (actual, expected)]
    assert_same_bits(grads[0] + 0.0, grads[1] + 0.0, note)
    return expected


@pytest.mark.parametrize("seed", range(2))
def test_each_slice_is_cast_as_it_would_be_alone(backend, seed):
    draws = random.Random(seed)
    for _ in range(CASES[backend]):
        fixed = [{}, {"rounding": "stochastic"}, {"rounding": "nearest_even"}, {"block": "tensor"}]
        cast, x = draw_cast(draws, **draws.choice(fixed)), draw_stack(draws)
        check_cast(x, cast, draws.choice([1, 2]), draw_state(draws, x, cast), backend)


@pytest.mark.parametrize("name", ["nvfp4", "fp8", "mxfp4"])
def test_many_tokens_each_with_its_experts_amax(fused, name):
    cast, x = qat.Cast.preset(name, gradient="clipped"), torch.randn(150, 1, 576).bfloat16()
    amax = torch.tensor([0.5, 2, 9])[torch.randint(3, (150,))] if cast.has_tensor_scale else None
    check_cast(x, cast, 2, CastState(amax=amax), fused)


@pytest.mark.parametrize("dim", [1, 2])
@pytest.mark.parametrize("name", ["nvfp4", "mxfp4"])
def test_a_rotated_stack(backend, name, dim):
    cast, x = qat.Cast.preset(name, hadamard=16), torch.randn(3, 32, 48).cumsum(0)
    expected = check_cast(x, cast, dim, CastState(), backend)
    there = x.to(device_of(backend))
    assert_same_bits(apply_cast(there, cast, dim, CastState(), backend, stacked=True), expected)
    alone = torch.stack([measure_amax(matrix, "reference", 16, dim - 1) for matrix in x])
    assert_same_bits(measure_slices(there, backend, 16, dim), alone)


def test_the_amax_of_each_slice(backend):
    draws = random.Random(0)
    for x in [*(draw_stack(draws) for _ in range(20)), torch.randn(3, 2, 20000)]:
        actual = measure_slices(x.to(device_of(backend)), backend)
        assert_same_bits(actual, x.float().abs().amax((1, 2)))


def check_packing(x, cast, state, backend, offset=0):
    note, alone = f"{cast!r} of {x.dtype} {x.shape}", []
    for i in range(len(x)):
        seed, amax, _ = of_slice(state, i)
        alone.append(qat.pack(x[i], cast, -1, "reference", seed=seed, amax=amax))
    data = packing.pack_stack(x.to(device_of(backend)), cast.key, *moved(state, backend), backend)
    for row, packed in zip(data.cpu(), alone, strict=True):
        # An amax of NaN may have any payload.
        end = -4 if packed.amax is not None and packed.amax.isnan() else None
        assert torch.equal(row[:end], packed.to_bytes()[:end]), note
    data = torch.nn.functional.pad(data, (offset, 0))[:, offset:]
    actual = packing.unpack_stack(data, cast.key, *x.shape[1:], x.dtype, backend)
    assert_same_bits(actual, torch.stack([packed.unpack("reference") for packed in alone]), note)


def test_each_row_of_a_packed_stack_is_that_slices_bytes(backend):
    draws = random.Random(0)
    for _ in range(CASES[backend]):
        cast, x = draw_cast(draws), draw_stack(draws)
        x = x.nan_to_num() if cast.block is None else x
        check_packing(x, cast, draw_state(draws, x, cast), backend, draws.randrange(4))


@pytest.mark.parametrize("shape", [(3, 1, 96), (3, 1, 1101), (3, 5, 67), (2, 4, 64)])
@pytest.mark.parametrize("name", ["mxfp8", "mxfp6", "mxfp4", "nvfp4", "fp8", "fp8_row"])
def test_presets_pack_with_no_second_step(fused, name, shape, monkeypatch):
    cast, x = qat.Cast.preset(name), torch.randn(shape).cumsum(0)
    check_packing(x, cast, CastState(), fused)
    monkeypatch.delattr(packing, "reference")
    data = packing.pack_stack(x.to(device_of(fused)), cast.key, None, None, None, fused)
    packing.unpack_stack(data, cast.key, *shape[1:], x.dtype, fused)


@pytest.mark.parametrize("name", ["mxfp4", "nvfp4"])
def test_every_code_of_a_scale_is_read_as_the_reference_reads_it(fused, name):
    packed = qat.pack(torch.randn(256, qat.Cast.preset(name).block), name)
    packed.scales.copy_(torch.arange(256)[:, None])
    assert_same_bits(packed.to(device_of(fused)).unpack(fused), packed.unpack("reference"))


def test_a_stack_compiles_to_one_operator():
    cast = qat.Cast.preset("nvfp4", rounding="stochastic", gradient="clipped")
    x, seeds = torch.randn(4, 32, 16).mT.requires_grad_(), torch.arange(4)

    def run(x):
        state = CastState(seeds, measure_slices(x, "cpu") / 2)
        return apply_cast(x, cast, 2, state, "cpu", stacked=True)

    compiled = torch.compile(run, backend="aot_eager", fullgraph=True)
    assert_same_bits(compiled(x), run(x))
    state, ones = CastState(seeds, measure_slices(x, "cpu") / 2), torch.ones(x.shape)
    expected = clip_gradient(ones, x, cast, 2, state, stacked=True)
    assert_same_bits(torch.autograd.grad(compiled(x), x, ones)[0], expected)
    assert operator_counts(lambda: compiled(x)) == {"slice_amax": 1, "fake_quant": 1}

    x = x.detach()
    data = packing.pack_stack(x, cast.key, *state, "cpu")
    torch.library.opcheck(casting.fake_quant, (x, cast.key, 2, *state, None, "cpu", True))
    torch.library.opcheck(casting.slice_amax, (x, None, 2, "cpu"))
    torch.library.opcheck(packing.pack_stack, (x, cast.key, *state, "cpu"))
    torch.library.opcheck(packing.unpack_stack, (data, cast.key, 16, 32, x.dtype, "cpu"))


def test_a_wrong_stack_or_state_is_refused():
    cast, x = qat.Cast.preset("fp8"), torch.randn(3, 4, 8)
    with pytest.raises(ValueError, match="one for each of 3 slices"):
        apply_cast(x, cast, 2, CastState(amax=torch.ones(2)), "cpu", stacked=True)
    with pytest.raises(ValueError, match="one of the last two"):
        apply_cast(x, cast, 0, CastState(), "cpu", stacked=True)
    with pytest.raises(ValueError, match="takes rows of 36 bytes"):
        packing.unpack_stack(torch.zeros(3, 35).byte(), cast.key, 4, 8, x.dtype, "cpu")
