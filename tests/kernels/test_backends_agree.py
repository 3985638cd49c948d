"""The fused kernels against the reference, bit for bit. With a GPU, Triton's run on it."""

import random

import pytest
import torch

import qat
from qat_kernels.functional import (
    CastState,
    apply_cast,
    checked_amax,
    quantize,
    rotate,
    tensor_amax,
)
from qat_kernels.lowering.call import REPLAYABLE_PASSES, AmaxUpdate
from qat_kernels.ops.library import backend_module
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
        # The default rounding has code of its own on the CPU, so it is drawn more often.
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
        if cast.block == "tensor" and (cast.scale_rounding == "mse" or cast.scale == "e4m3fn"):
            continue  # the scale follows the whole table, so an embedding casts all of it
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


@pytest.mark.parametrize(("rule", "length"), [("running", 1), ("delayed", 1024)])
def test_a_stored_amax_is_updated_alike(fused, rule, length):
    draws, found = random.Random(0), []
    odd = [0.0, torch.inf, torch.nan, 1e-45]
    steps = [
        (draws.choice([rule, rule, rule, "read", "calibrate"]), draws.randrange(3), amax)
        for amax in [*odd, *(draws.lognormvariate(0, 1) for _ in range(40)), *odd]
    ]
    for backend in (fused, "reference"):
        device = device_of(backend)
        stored = torch.zeros(3, length, device=device)
        log, results = torch.zeros(REPLAYABLE_PASSES, 2, dtype=torch.int64, device=device), []
        for number, (step, row, amax) in enumerate(steps, 2**62):
            logged = (torch.tensor(number, device=device), log) if step == "delayed" else ()
            update = AmaxUpdate(
                torch.tensor(amax, device=device), stored, row, length, step, *logged
            )
            results.append(backend_module(backend).update_amax(update))
        found.append((torch.stack(results), stored, log))
    assert found[1][1].amax(1).all()
    for pair in zip(*found, strict=True):
        assert_same_bits(*pair)


def test_an_amax_that_is_known_already_changes_nothing(fused):
    draws = random.Random(1)
    for _ in range({"cpu": 200, "triton": 10}[fused]):
        cast = draw_cast(
            draws, **draws.choice([{"block": "tensor"}, {"block": 16, "scale": "e4m3fn"}])
        )
        x = draw_tensor(draws).to(device_of(fused))
        seed = torch.tensor(3, device=x.device)
        state = CastState(seed, checked_amax(x, cast, None), tensor_amax(x, fused))
        expected = qat.fake_quant(x, cast, 0, "reference", seed=seed)
        assert_same_bits(apply_cast(x, cast, 0, state, fused), expected, repr(cast))
