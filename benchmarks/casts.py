"""Each cast against a copy of its input, and against torchao where that is installed."""

import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch
from timing import interleaved
from torch import Tensor

import qat
from qat import Cast
from qat_kernels.functional import quantize

Row = dict[str, Any]


class Case(NamedTuple):
    """A cast, and the most time that it should take over a copy: on an H100, and on a CPU."""

    name: str
    cast: Cast
    gpu_target: float | None
    cpu_targets: tuple[float | None, float | None] = None, None  # in bf16 and in fp32
    dim: int = -1


ONE_PASS, STOCHASTIC, TWO_PASS = 1 / 0.9, 1 / 0.8, 1 / 0.6
preset = Cast.preset
CASES = [
    Case("mxfp4", preset("mxfp4"), ONE_PASS, (2, 1.5)),
    Case("mxfp8", preset("mxfp8"), ONE_PASS, (None, 1.5)),
    Case("mxfp4, dim 0", preset("mxfp4"), ONE_PASS, (None, 2), dim=0),
    Case("fp8_row", preset("fp8_row"), ONE_PASS, (None, 2)),
    Case("fp8", preset("fp8"), TWO_PASS, (None, 2.5)),
    Case("fp8, 128x128", preset("fp8", block=(128, 128)), ONE_PASS),
    Case("nvfp4", preset("nvfp4"), TWO_PASS, (3, 2.5)),
    Case("nvfp4, 16x16", preset("nvfp4", block=(16, 16)), TWO_PASS),
    Case("nvfp4, stochastic, dim 0", preset("nvfp4", rounding="stochastic"), TWO_PASS, dim=0),
    Case("int4, e5m7 scales", Cast("int4", 32, "e5m7"), ONE_PASS, (2, 1.5)),
    Case("mxfp4, toward_zero", preset("mxfp4", rounding="toward_zero"), ONE_PASS),
    Case("mxfp4, stochastic", preset("mxfp4", rounding="stochastic"), STOCHASTIC, (None, 4)),
    Case("mxfp4, mse", preset("mxfp4", scale_rounding="mse"), None),
]
ROTATED = [
    (preset("nvfp4", hadamard=16), 0),
    (preset("nvfp4", hadamard=16, rounding="stochastic"), 0),
    (preset("mxfp4", hadamard=32), 0),
    (preset("nvfp4", hadamard=16), 1),
    (preset("mxfp4", hadamard=32), 1),
]


def sources(size: int, device: torch.device) -> dict[str, Tensor]:
    x = torch.randn(size, size, device=device)
    return {"bf16": x.bfloat16(), "fp32": x}


def cast_rows(size: int, device: torch.device, rounds: int) -> Iterator[Row]:
    on_gpu = device.type == "cuda"
    for index, (dtype, x) in enumerate(sources(size, device).items()):
        over_a_copy = partial(_over_a_copy, dtype, rounds)
        for case in CASES:
            target = case.gpu_target if on_gpu else case.cpu_targets[index]
            yield over_a_copy(case.name, x, partial(qat.fake_quant, x, case.cast, case.dim), target)
        for name in ("mxfp4", "mxfp6", "mxfp8"):
            target = None if on_gpu else 3
            yield over_a_copy(f"pack {name}", x, partial(qat.pack, x, name), target)
            yield over_a_copy(f"unpack {name}", x, qat.pack(x, name).unpack, target)
    target = ONE_PASS if on_gpu else None
    half, uneven = x.half(), torch.randn(size, size + 8, device=device).bfloat16()
    for dtype, name, y in (("fp16", "mxfp4", half), ("bf16", f"mxfp4, {size + 8} wide", uneven)):
        yield _over_a_copy(dtype, rounds, name, y, partial(qat.fake_quant, y, "mxfp4"), target)


def rotation_rows(size: int, device: torch.device, rounds: int) -> Iterator[Row]:
    for dtype, x in sources(size, device).items():
        for cast, dim in ROTATED:
            casts = {"plain": cast.replace(hadamard=None), "rotated": cast}
            calls = {name: partial(quantize, x, each, dim) for name, each in casts.items()}
            times = interleaved(calls, device, rounds, 10 if x.is_cuda else 1)
            yield {
                "case": f"{cast}, dim {dim}",
                "dtype": dtype,
                "plain ms": times["plain"] * 1e3,
                "value": times["rotated"] / times["plain"],
                "target": 1.4,
            }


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
            "case": "the first call in a process, seconds",
            "value": _first_call(),
            "target": 10,
        }


def peer_rows(size: int, device: torch.device, rounds: int) -> Iterator[Row]:
    """In bf16. These come last: torchao's temporaries change what the allocator has at hand."""
    x = sources(size, device)["bf16"]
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


def _over_a_copy(
    dtype: str, rounds: int, name: str, x: Tensor, ours: Callable[[], object], target: float | None
) -> Row:
    times = interleaved({"copy": x.clone, "ours": ours}, x.device, rounds, 10 if x.is_cuda else 1)
    copy, ratio = times["copy"] * 1e3, times["ours"] / times["copy"]
    return {"case": name, "dtype": dtype, "copy ms": copy, "value": ratio, "target": target}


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


def _first_call() -> float:
    code = (
        "import time, torch, qat; x = torch.ones(32, 32); started = time.perf_counter(); "
        "qat.fake_quant(x, 'mxfp4'); print(time.perf_counter() - started)"
    )
    variables = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    return float(subprocess.check_output([sys.executable, "-c", code], env=variables))
