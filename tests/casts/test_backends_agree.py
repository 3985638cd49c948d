"""The fused kernels against the reference, bit for bit. With a GPU, Triton's run on it."""

import random

import pytest
import torch

import qat
from qat_kernels.functional import quantize, rotate, tensor_amax
from support import assert_same_bits, device_of
from support.cases import draw_cast, draw_tensor


def cast_and_gradient(x, cast, dim, backend, seed):
    x = x.to(device_of(backend)).detach().requires_grad_()
    y = qat.fake_quant(x, cast, dim, backend, seed=seed)
    grad = torch.linspace(1, 2, x.numel(), device=x.device).view(x.shape).to(x.dtype)
    return y, torch.autograd.grad(y, x, grad)[0]


@pytest.mark.parametrize("large", [False, True], ids=["small", "large"])
@pytest.mark.parametrize("seed", range(3))
def test_random_casts_shapes_strides_and_dtypes(fused, seed, large):
    draws = random.Random(seed)
    # Each Triton case is either interpreted or compiled anew.
    for _ in range({"cpu": (500, 40), "triton": (25, 4)}[fused][large]):
        # The default rounding has a loop of its own on the CPU, so it is drawn more often.
        usual = {"rounding": "nearest_even", "overflow": "saturate"} if draws.random() < 0.3 else {}
        cast, x = draw_cast(draws, **usual), draw_tensor(draws, large=large)
        dim, noise = draws.randrange(x.dim()), draws.getrandbits(63)
        expected = cast_and_gradient(x, cast, dim, "reference", noise)
        for pair in zip(cast_and_gradient(x, cast, dim, fused, noise), expected, strict=True):
            assert_same_bits(*pair, f"{cast!r} of {x.dtype} {x.shape} {x.stride()} along {dim}")


@pytest.mark.parametrize("size", [2, 16, 256])
@pytest.mark.parametrize("inverse", [False, True])
def test_rotation(fused, size, inverse):
    for x, dim in (
        (torch.randn(37, 2 * size), 1),
        (torch.randn(size, 300).bfloat16(), 0),
        (torch.randn(3, size, 5).half().transpose(0, 2), 1),
        (torch.randn(4, 2 * size)[:, ::2], 1),
    ):
        expected = rotate(x, size, dim, "reference", inverse=inverse)
        assert_same_bits(
            rotate(x.to(device_of(fused)), size, dim, fused, inverse=inverse), expected
        )


def test_gathered_rows_are_rows_of_the_cast_table(backend):
    draws, device = random.Random(0), device_of(backend)
    for _ in range(12 if backend == "triton" else 200):
        cast = draw_cast(draws, block=draws.choice([None, "tensor", "row", 7, 32]))
        if (cast.block, cast.scale_rounding) == ("tensor", "mse"):
            continue
        table = torch.randn(50, draws.choice([5, 64, 1100])).to(
            draws.choice([torch.float32, torch.bfloat16])
        )
        rows = torch.randint(50, (21,))
        amax = tensor_amax(table) if cast.has_tensor_scale and cast.amax == "current" else None
        actual = quantize(
            table.to(device), cast, -1, backend, amax=amax, seed=5, rows=rows.to(device)
        )
        assert_same_bits(
            actual, qat.fake_quant(table, cast, backend="reference", seed=5)[rows], repr(cast)
        )


def test_tensor_amax(backend):
    draws = random.Random(0)
    for _ in range(20):
        x = draw_tensor(draws)
        assert_same_bits(tensor_amax(x.to(device_of(backend)), backend), x.float().abs().max())
