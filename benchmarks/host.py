"""Host time: what Python adds to a layer so small that its arithmetic costs almost nothing.

On a GPU this sets the pace of small layers. Without one, `python benchmarks/host.py` measures
the Triton back end too: Triton binds, compiles and caches each launch as it does for an H100,
and only the driver's last step, which would start the kernel, does nothing.
"""

import json
import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

import torch
from timing import interleaved
from torch import nn

import qat

WIDTH = 32
# `torch.compile` has a fixed cost for each call, which a model's layers share.
DEPTHS = (1, 16)
SPECS = ("mxfp4", "fp8", "nvfp4", "nvfp4_pretrain")
TARGETS = {
    "cpu": {"mxfp4": 3, "fp8": 4, "nvfp4": 4},
    "triton": {"mxfp4": 4, "fp8": 6, "nvfp4": 6},
}


def host_rows(size: int, device: torch.device, rounds: int) -> Iterator[dict[str, Any]]:
    """A 32×32 `QuantLinear`, forward and backward, over `nn.Linear`."""
    yield from _layer_rows("triton" if device.type == "cuda" else "cpu", device, rounds)
    if device.type == "cpu":
        variables = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "TRITON_INTERPRET": "0"}
        command = [sys.executable, __file__, str(rounds)]
        yield from json.loads(subprocess.check_output(command, env=variables))


def compiled_rows(size: int, device: torch.device, rounds: int) -> Iterator[dict[str, Any]]:
    """A stack of 32×32 layers under `torch.compile`, over the same stack in eager mode."""
    for depth in DEPTHS:
        for spec in (None, *SPECS[:3]):
            torch.compiler.reset()
            model = nn.Sequential(*(_layer(spec, device) for _ in range(depth)))
            models = {"eager": model, "compiled": torch.compile(model, fullgraph=True)}
            steps = {name: _step(each, device) for name, each in models.items()}
            times = interleaved(steps, device, rounds, max(200 // depth, 20))
            yield {
                "case": f"{depth} × {spec or 'nn.Linear'}",
                "eager µs": times["eager"] * 1e6,
                "value": times["compiled"] / times["eager"],
                "target": spec and 1,
            }


def _layer_rows(backend: str, device: torch.device, rounds: int) -> Iterator[dict[str, Any]]:
    steps = {str(spec): _step(_layer(spec, device), device) for spec in (None, *SPECS)}
    times = interleaved(steps, device, rounds, 200)
    for spec in SPECS:
        yield {
            "case": f"{spec}, {backend} back end",
            "nn.Linear µs": times["None"] * 1e6,
            "value": times[spec] / times["None"],
            "target": TARGETS[backend].get(spec),
        }


def _layer(spec: str | None, device: torch.device) -> nn.Module:
    layer = nn.Linear(WIDTH, WIDTH, device=device)
    return layer if spec is None else qat.prepare(layer, spec)


def _step(model: nn.Module, device: torch.device) -> Callable[[], object]:
    x, grad = torch.randn(2, WIDTH, WIDTH, device=device)
    leaves = [x.requires_grad_(), *model.parameters()]
    return lambda: torch.autograd.grad(model(x), leaves, grad)


def _send_cpu_tensors_to_an_idle_gpu_driver() -> None:
    import triton
    from triton.backends.compiler import GPUTarget

    from qat_kernels import functional
    from qat_kernels.triton import launch

    driver = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", 90, 32),
        get_current_device=lambda: 0,
        get_current_stream=lambda device=None: 0,
        launcher_cls=lambda source, metadata: lambda *arguments: None,
        utils=SimpleNamespace(
            get_device_properties=lambda device: {"max_shared_mem": 2**18},
            load_binary=lambda *_: (0, 0, 0, 0, 1024),
            unload_module=lambda module: None,
        ),
    )
    triton.runtime.driver.set_active(driver)
    launch.INTERPRETED = True  # the launcher then takes CPU tensors
    functional.CPU_BACKEND = "triton"


if __name__ == "__main__":
    _send_cpu_tensors_to_an_idle_gpu_driver()
    print(json.dumps(list(_layer_rows("triton", torch.device("cpu"), int(sys.argv[1])))))
