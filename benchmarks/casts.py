"""Each cast against a copy of its input, and against torchao where that is installed."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch
from timing import interleaved
from torch import Tensor

import qat
from qat import Cast
from qat_kernels.functional import quantize, rotate

Row = dict[str, Any]


class Case(NamedTuple):
    """A cast, and the most time that it should take over a copy on a CPU and on an H100."""

    name: str
    cast: Cast
    cpu_target: float | None
    gpu_target: float | None
    dim: int = -1
    dtype: torch.dtype | None = None


ONE_PASS, STOCHASTIC, TWO_PASS = 1 / 0.9, 1 / 0.8, 1 / 0.6
preset = Cast.preset
CASES = [
    Case("mxfp4", preset("mxfp4"), 1.5, ONE_PASS),
    Case("mxfp8", preset("mxfp8"), 1.5, ONE_PASS),
    Case("mxfp4, dim 0", preset("mxfp4"), 2, ONE_PASS, dim=0),
    Case("mxfp4, bf16", preset("mxfp4"), 2.5, ONE_PASS, dtype=torch.bfloat16),
    Case("mxfp4, fp16", preset("mxfp4"), None, ONE_PASS, dtype=torch.float16),
    Case("fp8_row", preset("fp8_row"), 2, ONE_PASS),
    Case("fp8", preset("fp8"), 2.5, TWO_PASS),
    Case("fp8, 128x128", preset("fp8", block=(128, 128)), None, ONE_PASS),
    Case("nvfp4", preset("nvfp4"), 2.5, TWO_PASS),
    Case("nvfp4, 16x16", preset("nvfp4", block=(16, 16)), None, TWO_PASS),
    Case("mxfp4, toward_zero", preset("mxfp4", rounding="toward_zero"), None, ONE_PASS),
    Case("mxfp4, stochastic", preset("mxfp4", rounding="stochastic"), 4, STOCHASTIC),
    Case("mxfp4, mse", preset("mxfp4", scale_rounding="mse"), None, None),
]


def cast_rows(size: int, device: torch.device, rounds: int) -> Iterator[Row]:
    on_gpu = device.type == "cuda"
    source = _source(size, device)
    for case in CASES:
        x = source.to(case.dtype or source.dtype)
        ours = partial(qat.fake_quant, x, case.cast, case.dim)
        yield _over_a_copy(
            case.name, x, ours, rounds, case.gpu_target if on_gpu else case.cpu_target
        )

    def rotated_cast() -> Tensor:
        return quantize(rotate(source, 16, 0), preset("nvfp4"), 0)

    yield _over_a_copy("nvfp4, hadamard, dim 0", source, rotated_cast, rounds, None)
    for name in ("mxfp4", "mxfp6", "mxfp8"):
        steps = {"pack": partial(qat.pack, source, name), "unpack": qat.pack(source, name).unpack}
        for step, function in steps.items():
            yield _over_a_copy(f"{step} {name}", source, function, rounds, None if on_gpu else 3)


def overhead_rows(size: int, device: torch.device, rounds: int) -> Iterator[Row]:
    small = torch.randn(32, 32, device=device)
    calls = {name: partial(qat.fake_quant, small, name) for name in ("mxfp4", "nvfp4")}
    for name, seconds in interleaved(calls, device, rounds, 500).items():
        yield {"case": f"32x32 {name}, microseconds", "value": seconds * 1e6, "target": 50}

    tensors = {
        "one": torch.randn(size, size, device=device),
        "ten": torch.randn(10 * size, size, device=device),
    }
    times = interleaved(
        {name: partial(qat.fake_quant, x, "mxfp4") for name, x in tensors.items()}, device, 5
    )
    yield {"case": "time for ten times the elements", "value": times["ten"] / times["one"]}

    lookups = {}
    for name, rows in (("small", 10**4), ("large", max(10**4, 10**7 * size // 4096))):
        table = qat.layers.QuantEmbedding(min(rows, 10**7), 64, device=device, spec="mxfp4")
        lookups[name] = partial(table, torch.randint(table.num_embeddings, (4096,), device=device))
    times = interleaved(lookups, device, rounds, 20)
    yield {
        "case": f"4,096 rows of {table.num_embeddings:,} over of 10,000",
        "value": times["large"] / times["small"],
    }
    if device.type == "cpu":
        yield {
            "case": "first call with a cold cache, seconds",
            "value": _cold_start(),
            "target": 10,
        }


def peer_rows(size: int, device: torch.device, rounds: int) -> Iterator[Row]:
    """These come last: torchao's temporaries change what memory the allocator has at hand."""
    x = _source(size, device)
    for name, peer in _torchao().items():
        compiled = torch.compile(peer, fullgraph=True, dynamic=False)
        functions = {"copy": x.clone, "ours": partial(qat.fake_quant, x, name)}
        functions |= {"eager": partial(peer, x), "compiled": partial(compiled, x)}
        times = interleaved(functions, device, rounds, 10 if x.is_cuda else 1)
        over_ours = {
            f"torchao {way} over ours": times[way] / times["ours"] for way in ("eager", "compiled")
        }
        yield {
            "case": name,
            "copy ms": times["copy"] * 1e3,
            "ours ms": times["ours"] * 1e3,
            **over_ours,
        }


def _source(size: int, device: torch.device) -> Tensor:
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    return torch.randn(size, size, device=device, dtype=dtype)


def _over_a_copy(
    name: str, x: Tensor, ours: Callable[[], object], rounds: int, target: float | None
) -> Row:
    times = interleaved({"copy": x.clone, "ours": ours}, x.device, rounds, 10 if x.is_cuda else 1)
    ratio = times["ours"] / times["copy"]
    return {"case": name, "copy ms": times["copy"] * 1e3, "value": ratio, "target": target}


def _torchao() -> dict[str, Callable[[Tensor], Tensor]]:
    """torchao's round trip of the same format and scale rule."""
    if find_spec("torchao") is None:
        return {}
    from torchao.prototype.mx_formats.mx_tensor import ScaleCalculationMode, to_dtype, to_mx
    from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor, per_tensor_amax_to_scale
    from torchao.quantization import Float8Tensor, PerRow, PerTensor

    def mxfp4(x: Tensor) -> Tensor:
        scales, codes = to_mx(x, torch.float4_e2m1fn_x2, 32, ScaleCalculationMode.EVEN)
        return to_dtype(codes, scales, torch.float4_e2m1fn_x2, 32, x.dtype)

    def mxfp8(x: Tensor) -> Tensor:
        scales, codes = to_mx(x, torch.float8_e4m3fn, 32, ScaleCalculationMode.RCEIL)
        return to_dtype(codes, scales, torch.float8_e4m3fn, 32, x.dtype)

    def nvfp4(x: Tensor) -> Tensor:
        scale = per_tensor_amax_to_scale(x.abs().max())
        return NVFP4Tensor.to_nvfp4(x, per_tensor_scale=scale).dequantize(x.dtype)

    def fp8(x: Tensor, granularity: Any) -> Tensor:
        return Float8Tensor.from_hp(x, granularity=granularity).dequantize(x.dtype)

    scaled = {
        "fp8": partial(fp8, granularity=PerTensor()),
        "fp8_row": partial(fp8, granularity=PerRow()),
    }
    return {"mxfp4": mxfp4, "mxfp8": mxfp8, "nvfp4": nvfp4, **scaled}


def _cold_start() -> float:
    code = (
        "import time, torch, qat; x = torch.ones(32, 32); started = time.perf_counter(); "
        "qat.fake_quant(x, 'mxfp4'); print(time.perf_counter() - started)"
    )
    with tempfile.TemporaryDirectory() as empty:
        variables = os.environ | {"NUMBA_CACHE_DIR": empty, "PYTHONPATH": os.pathsep.join(sys.path)}
        return float(subprocess.check_output([sys.executable, "-c", code], env=variables))
