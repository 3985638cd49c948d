"""The kernels among threads, forks, processors, the compiler and very large tensors."""

import os
import platform
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

import qat
from qat import Cast
from qat_kernels.cpu import launch, runtime
from qat_kernels.functional import quantize
from qat_kernels.ops import casting as ops
from support import assert_same_bits, every_value, run_python

STOCHASTIC = Cast.preset("nvfp4", rounding="stochastic")


def test_importing_loads_no_slow_library():
    slow = {"triton", "llvmlite", "lightning", "transformers"}
    code = f"import sys, qat; print(sorted({slow} & set(sys.modules)))"
    assert run_python("-c", code).strip() == "[]"


def test_importing_installs_no_global_hook():
    code = """
import torch
from torch.nn.modules import module
hooks = lambda: {n: len(v) for n, v in vars(module).items() if n.startswith("_global") and v}
before = hooks()
import qat
qat.prepare(torch.nn.Linear(4, 4), "fp8")(torch.ones(4))
assert hooks() == before, hooks()
module.register_module_module_registration_hook(print)
assert hooks() != before
"""
    run_python("-c", code)


def test_a_tensor_that_is_only_marked_as_negated_is_cast_by_its_values():
    x = torch.randn(4, 32, dtype=torch.complex64).conj().imag
    assert x.is_neg()
    assert_same_bits(qat.fake_quant(x[:1, :1], "mxfp4"), qat.fake_quant(x[:1, :1].clone(), "mxfp4"))


def test_the_thread_count_does_not_change_the_result():
    x, threads = torch.randn(700, 1100), torch.get_num_threads()
    casts = [
        STOCHASTIC,
        Cast.preset("fp8_row"),
        Cast.preset("mxfp4", block="tensor", scale_rounding="mse"),
    ]
    expected = [qat.fake_quant(x, cast, 0, "reference", seed=1) for cast in casts]
    try:
        for count in (1, 2, 7):
            torch.set_num_threads(count)
            for cast, wanted in zip(casts, expected, strict=True):
                assert_same_bits(qat.fake_quant(x, cast, 0, seed=1), wanted)
    finally:
        torch.set_num_threads(threads)


def test_python_threads_can_cast_at_once():
    inputs = [torch.randn(300, 512) * i for i in range(1, 33)]
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda x: qat.fake_quant(x, STOCHASTIC, seed=1), inputs))
    assert all(
        torch.equal(y, qat.fake_quant(x, STOCHASTIC, seed=1))
        for x, y in zip(inputs, results, strict=True)
    )


def test_forked_children_can_cast_after_the_parent_has_used_threads():
    code = """
import os, signal, torch, qat
x = torch.randn(1024, 1024)
expected = qat.fake_quant(x, "mxfp4")
loader = torch.utils.data.DataLoader(
    [0, 1], num_workers=2, collate_fn=lambda _: qat.fake_quant(x, "mxfp4"),
    multiprocessing_context="fork", timeout=200
)
assert [torch.equal(y, expected) for y in loader] == [True, True]
if (child := os.fork()) == 0:
    signal.alarm(200)
    os._exit(int((qat.fake_quant(x, "mxfp4").numpy() != expected.numpy()).any()))
assert os.waitpid(child, 0)[1] == 0
"""
    run_python("-c", code, OMP_NUM_THREADS=2)


def test_a_new_size_or_amax_compiles_no_new_kernel(monkeypatch):
    casts = [Cast.preset("fp8_row"), STOCHASTIC, Cast.preset("mxfp4", hadamard=32)]

    def cast_all(rows, length):
        for cast in (*casts, Cast.preset("fp8", amax=rows)):
            quantize(torch.randn(rows, 32 * length), cast)
            quantize(torch.randn(32 * length, rows), cast, 0)

    cast_all(70, 3)
    monkeypatch.setattr(runtime, "Kernel", None)
    cast_all(1001, 7)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="names x86 processors")
@pytest.mark.parametrize("processor", [("x86-64", ""), ("haswell", "+f16c")], ids=lambda p: p[0])
def test_older_processors_give_the_same_bits(processor, monkeypatch):
    if processor[1] and "+avx2" not in runtime.processor()[1]:
        pytest.skip("needs AVX2")
    monkeypatch.setattr(runtime, "processor", lambda: processor)
    for name, cached in vars(launch).items():
        if hasattr(cached, "cache_clear") and cached.__module__ == launch.__name__:
            monkeypatch.setattr(launch, name, cached.__wrapped__)
    for dtype in (torch.float16, torch.bfloat16):
        x = every_value(dtype)[1:].view(255, 257)
        for cast in (Cast("e5m2", overflow="nonfinite"), Cast.preset("fp8_row", block=3)):
            assert_same_bits(qat.fake_quant(x, cast), qat.fake_quant(x, cast, -1, "reference"))
    x, cast = torch.randn(64, 50).half(), STOCHASTIC.replace(hadamard=32)
    assert_same_bits(quantize(x, cast, 0, seed=1), quantize(x, cast, 0, "reference", seed=1))
    assert_same_bits(qat.pack(x, "mxfp6").unpack(), qat.fake_quant(x, "mxfp6", -1, "reference"))


@pytest.mark.parametrize("name", ["mxfp4", "nvfp4", "fp8_row"])
def test_a_call_allocates_only_its_output(name):
    x = torch.randn(8, 64, 256)
    for view, dim in (
        (x, 2),
        (x, 0),
        (x.transpose(0, 2), 2),
        (x.transpose(0, 1), 2),
        (x[..., ::2], 1),
    ):
        for cast in (Cast.preset(name), Cast.preset(name, block=(16, 16), rounding="stochastic")):
            with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
                y = qat.fake_quant(view, cast, dim)
            allocated = sum(max(event.self_cpu_memory_usage, 0) for event in profiler.events())
            assert y.nbytes <= allocated < y.nbytes + 1000


@pytest.mark.parametrize("dim", [0, 1])
def test_the_operators_describe_themselves_truly(dim):
    x, seed = torch.randn(6, 32, 4).transpose(0, 2), torch.tensor(1)
    arguments = (
        Cast.preset("nvfp4", block=(4, 4), rounding="stochastic").key,
        dim,
        seed,
        None,
        None,
        None,
        "cpu",
    )
    torch.library.opcheck(ops.fake_quant, (x, *arguments))
    torch.library.opcheck(ops.clip_gradient, (torch.randn(x.shape), x, *arguments))
    torch.library.opcheck(ops.rotate, (x, 4, dim, False, "cpu"))
    torch.library.opcheck(ops.amax, (x, None, -1, "cpu"))


def test_inductor_compiles_through_the_kernels_with_dynamic_shapes():
    def function(x):
        return qat.fake_quant(x.T * 2, "mxfp4").T + qat.fake_quant(
            x, Cast("e2m1", gradient="clipped")
        )

    compiled = torch.compile(function, fullgraph=True, dynamic=True)
    for rows in (40, 50):
        x = (torch.randn(rows, 70) * 4).requires_grad_()
        with torch._dynamo.config.patch(error_on_recompile=True):
            y = compiled(x)
        assert torch.equal(y, function(x))
        assert torch.equal(*(torch.autograd.grad(out.sum(), x)[0] for out in (y, function(x))))


def test_triton_refuses_cpu_tensors_outside_the_interpreter():
    code = """
import pytest, torch, qat
with pytest.raises(ValueError, match="TRITON_INTERPRET"):
    qat.fake_quant(torch.ones(4), "mxfp4", backend="triton")
"""
    run_python("-c", code, TRITON_INTERPRET=None)


@pytest.mark.skipif(
    os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") < 12e9, reason="needs 12 GB"
)
@pytest.mark.parametrize("dim", [0, 1])
def test_offsets_reach_past_two_to_the_31(fused, dim, monkeypatch):
    if fused == "triton":
        if torch.cuda.is_available():
            pytest.skip("the GPU tests cover this")
        _interpret_only_the_last_program(monkeypatch)
    # Pages that are never written take no memory.
    x = torch.empty(2**16 + 32, 2**15, dtype=torch.bfloat16)
    corner = x[-32:, -64:].normal_()
    y = qat.fake_quant(x, "mxfp4", dim, fused)
    assert_same_bits(y[-1:, -64:], qat.fake_quant(corner, "mxfp4", dim, "reference")[-1:])


def _interpret_only_the_last_program(monkeypatch):
    from triton.runtime.interpreter import interpreter_builder

    from qat_kernels.triton.launch import Launcher

    def launch_last(launcher, *tensors, launch_all=Launcher.__call__):
        programs = launcher.programs
        monkeypatch.setattr(
            interpreter_builder,
            "set_grid_idx",
            lambda *_: setattr(interpreter_builder, "grid_idx", (programs - 1, 0, 0)),
        )
        launch_all(Launcher(launcher.kernel, 1, launcher.warps, *launcher.numbers), *tensors)

    monkeypatch.setattr(Launcher, "__call__", launch_last)
