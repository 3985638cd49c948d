"""A cast that rotates in its own pass gives the bits of the rotation and then the cast."""

import itertools

import pytest
import torch

from qat import Cast
from qat_kernels.cast import CAST_PRESETS
from qat_kernels.functional import measure_amax, quantize, rotate
from qat_kernels.triton.launch import Launcher
from support import DTYPES, assert_same_bits, device_of

CASTS = [
    Cast.preset("nvfp4", hadamard=16),
    Cast.preset("nvfp4", hadamard=16, rounding="stochastic"),
    Cast.preset("nvfp4", hadamard=32, block=(16, 16), scale_rounding="mse"),
    Cast.preset("mxfp4", hadamard=32),
    Cast.preset("mxfp4", hadamard=2, scale_rounding="stochastic"),
    Cast.preset("mxfp8", hadamard=128),
    Cast.preset("mxfp6", hadamard=8, block=24, rounding="up"),
    Cast.preset("mxfp4", hadamard=4, block=6),
    Cast.preset("fp8", hadamard=16),
    Cast.preset("fp8", hadamard=64, amax=2.0),
    Cast.preset("fp8_row", hadamard=256),
    Cast("e5m2", hadamard=16),
]


def tensors(size):
    """Each with a dimension that holds whole runs."""
    yield torch.randn(5, 3 * size), 1
    yield torch.randn(3 * size, 70), 0
    yield torch.randn(2, 1280), 1
    yield torch.randn(max(size, 32), 1100), 0
    yield torch.randn(3, size, 5), 1
    yield torch.randn(2 * size, 9).T, 1
    yield torch.randn(4, 2 * size)[:, ::2], 1
    with_inf = torch.randn(2 * size, 2 * size)
    with_inf[1, 1] = torch.inf
    yield with_inf, 0


@pytest.mark.parametrize("cast", CASTS, ids=str)
def test_one_pass_equals_two(fused, cast):
    size, plain = cast.hadamard, cast.replace(hadamard=None)
    for index, (x, dim) in enumerate(tensors(size)):
        x, note = x.to(DTYPES[(index + size) % 3]), f"{tuple(x.shape)}, dim {dim}"
        turned, there = rotate(x, size, dim, "reference"), x.to(device_of(fused))
        expected = quantize(turned, plain, dim, "reference", seed=3)
        assert_same_bits(quantize(there, cast, dim, fused, seed=3), expected, note)
        assert_same_bits(measure_amax(there, fused, size, dim), turned.abs().max().float(), note)


@pytest.mark.parametrize("rounding", ["nearest_even", "stochastic"])
@pytest.mark.parametrize("name", CAST_PRESETS)
def test_triton_rotates_in_the_launches_that_a_preset_takes_anyway(name, rounding, monkeypatch):
    stages = []
    monkeypatch.setattr(Launcher, "__call__", lambda launch, *_: stages.append(launch.numbers[-2]))
    plain = Cast.preset(name, rounding=rounding)
    for shape in [(32, 32), (512, 576), (96, 4128), (4096, 64), (2, 64, 96), (32, 53248)]:
        x = torch.empty(shape, dtype=torch.bfloat16, device=device_of("triton"))
        for dim, size in itertools.product((-2, -1), (16, 32)):
            quantize(x, plain, dim, "triton")
            expected = [stages.pop(0) for _ in stages.copy()]
            quantize(x, plain.replace(hadamard=size), dim, "triton")
            assert stages == expected, (shape, dim, size)
            assert expected in (["cast"], ["amax", "cast"])
            stages.clear()


def test_the_gradient_goes_back_through_the_rotation():
    x, grad = torch.randn(4, 64, requires_grad=True), torch.randn(4, 64)
    (found,) = torch.autograd.grad(quantize(x, CASTS[0]), x, grad)
    assert_same_bits(found, rotate(grad, 16, inverse=True))


def test_a_length_that_holds_no_whole_runs_is_refused(fused):
    with pytest.raises(ValueError, match="does not divide a length of 40"):
        quantize(torch.randn(2, 40, device=device_of(fused)), CASTS[3], -1, fused)
