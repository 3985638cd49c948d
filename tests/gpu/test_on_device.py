"""What only a GPU can show. `benchmarks/gpu_check.py` runs these with the kernel tests."""

import copy
from contextlib import contextmanager

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import qat
from qat import Cast, Spec, wire
from qat_kernels.cast import CAST_PRESETS
from qat_kernels.functional import quantize
from support import DTYPES, assert_same_bits
from support.models import mlp

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

CODECS = [
    wire.MX4(),
    wire.MX4(scale_rounding="stochastic"),
    wire.PaddedFP8Rowwise(),
    wire.FP8Rowwise(forward=False),
    wire.BF16(),
]


@contextmanager
def never_waiting():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("dim", [0, 1])
@pytest.mark.parametrize("name", CAST_PRESETS)
def test_presets_match_the_cpu_at_a_realistic_size(name, dim):
    x = torch.randn(2048, 3072).bfloat16()
    assert_same_bits(qat.fake_quant(x.cuda(), name, dim), qat.fake_quant(x, name, dim))


@pytest.mark.parametrize("width", [576, 4104, 8960, 50257])
@pytest.mark.parametrize("name", ["nvfp4", "fp8_row"])
def test_awkward_widths_match_the_cpu(name, width):
    x = torch.randn(130, width).bfloat16()
    assert_same_bits(qat.fake_quant(x.cuda(), name), qat.fake_quant(x, name))


@pytest.mark.parametrize("dim", [0, 1])
@pytest.mark.parametrize(
    ("name", "size", "rounding"),
    [("nvfp4", 16, "nearest_even"), ("nvfp4", 16, "stochastic"), ("mxfp4", 32, "nearest_even")],
)
def test_rotated_casts_match_the_cpu_at_a_realistic_size(name, size, rounding, dim):
    x, cast = (
        torch.randn(2048, 3072).bfloat16(),
        Cast.preset(name, hadamard=size, rounding=rounding),
    )
    assert_same_bits(quantize(x.cuda(), cast, dim, seed=3), quantize(x, cast, dim, seed=3))


@pytest.mark.parametrize(
    ("shape", "dtype"), list(zip([(2048, 3072), (2048, 3072), (2**20 + 3,)], DTYPES, strict=True))
)
@pytest.mark.parametrize("codec", CODECS, ids=repr)
def test_codecs_match_the_cpu_at_a_realistic_size(codec, shape, dtype):
    x, seed = torch.randn(shape).to(dtype), torch.tensor(3)
    data, on_gpu = codec.encode(x, seed), codec.encode(x.cuda(), seed.cuda())
    assert torch.equal(on_gpu.cpu().view(torch.uint8), data.view(torch.uint8))
    expected = codec.restore(data, shape[-1], dtype)
    assert_same_bits(codec.restore(on_gpu, shape[-1], dtype), expected)
    if not codec.is_random:
        assert_same_bits(codec(x.cuda()), expected)


@pytest.mark.parametrize("codec", CODECS, ids=repr)
def test_a_round_trip_never_waits_for_the_device(codec):
    x = torch.randn(64, 1000, device="cuda")
    codec.restore(codec.encode(codec(x)), 1000, x.dtype)
    with never_waiting():
        received = codec(x), codec.restore(codec.encode(x), 1000, x.dtype, check=False)
    assert all((values - x).norm() < 0.3 * x.norm() for values in received)


@pytest.mark.parametrize(("name", "dim"), [("mxfp4", 0), ("mxfp4", 1), ("fp8", 1)])
def test_tensors_past_two_to_the_31(name, dim):
    if torch.cuda.mem_get_info()[0] < 10e9:
        pytest.skip("needs 10 GB")
    x = torch.zeros(2**16 + 32, 2**15, dtype=torch.bfloat16, device="cuda")
    corner = x[-32:, -64:].normal_()
    assert_same_bits(
        qat.fake_quant(x, name, dim)[-32:, -64:], qat.fake_quant(corner, name, dim, "reference")
    )


def test_a_training_step_never_waits_for_the_device():
    model = nn.Sequential(nn.Embedding(50, 32), mlp()).cuda()
    qat.prepare(
        model,
        "nvfp4_pretrain",
        {"1.0": Spec.preset("fp8_pretrain", amax="delayed"), "0": Spec(weight="mxfp4")},
    )
    model[0].requires_grad_(False)
    ids = torch.randint(50, (64,), device="cuda")
    model(ids).sum().backward()
    with never_waiting():
        model(ids).sum().backward()
    assert model[1][0].input_amax.count_nonzero() == 2


def test_a_cuda_graph_draws_fresh_bits_and_measures_again_on_each_replay():
    x, cast = torch.randn(256, 256, device="cuda"), Cast.preset("nvfp4", rounding="stochastic")
    qat.fake_quant(x, cast)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = qat.fake_quant(x, cast)
    graph.replay()
    first = y.clone()
    graph.replay()
    assert not torch.equal(y, first)
    x.div_(1e6)
    graph.replay()
    assert (
        (y == qat.fake_quant(x, cast.replace(rounding="down")))
        | (y == qat.fake_quant(x, cast.replace(rounding="up")))
    ).all()


@pytest.mark.parametrize("compiled", [False, True])
def test_a_layer_matches_the_cpu(compiled):
    layer, x = qat.layers.QuantLinear(96, 64, spec="mxfp8_pretrain"), torch.randn(40, 96)
    on_gpu = copy.deepcopy(layer).cuda()
    on_gpu = torch.compile(on_gpu, fullgraph=True) if compiled else on_gpu
    # The gradient's cast must start from the same bits on both devices.
    grad = torch.randn(40, 64)
    pairs = [
        (layer, x.requires_grad_(), grad),
        (on_gpu, x.detach().cuda().requires_grad_(), grad.cuda()),
    ]
    found = [[y := m(t), *torch.autograd.grad(y, [t, *m.parameters()], g)] for m, t, g in pairs]
    assert_close(*found, check_device=False, rtol=1e-4, atol=1e-4)
