"""Compile Triton kernels with no GPU, exactly as a launch would, and print what came out as JSON.

This runs in a process of its own, since Triton cannot both interpret and compile in one.
"""

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import triton
from triton.backends.compiler import GPUTarget

import qat
from qat import Cast
from qat_kernels.functional import quantize, rotate
from qat_kernels.triton import launch

TARGETS = {
    "sm_80": GPUTarget("cuda", 80, 32),
    "sm_90": GPUTarget("cuda", 90, 32),
    "sm_100": GPUTarget("cuda", 100, 32),
    "gfx942": GPUTarget("hip", "gfx942", 64),
}
# The instructions that issue to the integer, logic and min-max units.
ALU = {
    *("LOP3", "PLOP3", "IADD3", "VIADD", "LEA", "SHF", "PRMT", "SEL", "FSEL", "ISETP", "FSETP"),
    *("F2FP", "FMNMX", "IMNMX", "VIMNMX", "VIMNMX3", "VIADDMNMX"),
}


def cast(name, dim=-1, dtype=torch.bfloat16, **overrides):
    chosen = Cast.preset(name, **overrides) if isinstance(name, str) else name
    return lambda x: qat.fake_quant(x.to(dtype), chosen, dim, "triton")


def packed(cast):
    return lambda x: qat.pack(x, cast, backend="triton").unpack("triton")


def huge():
    """Past 2^31 elements. Pages that are never touched take no memory."""
    return torch.empty(2**16 + 32, 2**15, dtype=torch.bfloat16)


def clipped(x):
    x = x.detach().requires_grad_()
    cast("mxfp4", gradient="clipped")(x).backward(x)


# Together these reach every branch of the kernels.
EVERYWHERE = {
    "mxfp4": cast("mxfp4"),
    "mxfp4 dim 0": cast("mxfp4", 0),
    "mxfp4 stochastic": cast("mxfp4", rounding="stochastic"),
    "mxint8 stochastic scale": cast("mxint8", scale_rounding="stochastic"),
    "fp8 fixed amax, nonfinite": cast("fp8", amax=3.0, overflow="nonfinite"),
    "fp8_row dim 0": cast("fp8_row", 0),
    "nvfp4 16x16 up": cast("nvfp4", block=(16, 16), rounding="up"),
    "mse tensor": cast("mxfp4", block="tensor", scale_rounding="mse"),
    "odd block": cast("mxfp8", block=7, rounding="stochastic"),
    "plain fnuz fp16": cast(Cast("e4m3fnuz", overflow="nonfinite"), dtype=torch.float16),
    "pack mxfp4": packed("mxfp4"),
    "pack mxfp6": packed("mxfp6"),
    "pack nvfp4": packed("nvfp4"),
    "pack fp8 e5m2": packed(Cast("e5m2", "tensor")),
    "clipped": clipped,
    "gather": lambda x: quantize(x, Cast.preset("mxfp4"), -1, "triton", rows=torch.arange(len(x))),
    "hadamard": lambda x: rotate(x, 16, -1, "triton"),
}
HOPPER = EVERYWHERE | {
    "mxfp8 fp32": cast("mxfp8", dtype=torch.float32),
    "mxfp4 stochastic fp32": cast("mxfp4", dtype=torch.float32, rounding="stochastic"),
    "mxfp4 stochastic dim 0": cast("mxfp4", 0, rounding="stochastic"),
    "mxfp4 transposed": lambda x: cast("mxfp4")(x.T),
    "mxfp4 nearest_away": cast("mxfp4", rounding="nearest_away"),
    "fp8": cast("fp8"),
    "fp8_row": cast("fp8_row"),
    "fp8 128x128": cast("fp8", block=(128, 128)),
    "nvfp4": cast("nvfp4"),
    "nvfp4 dim 0": cast("nvfp4", 0),
    "nvfp4 stochastic": cast("nvfp4", rounding="stochastic"),
    "mse nvfp4": cast("nvfp4", scale_rounding="mse"),
    "huge mxfp4": lambda _: cast("mxfp4")(huge()),
    "huge fp8": lambda _: cast("fp8")(huge()),
    "huge pack": lambda _: packed("mxfp4")(huge()),
    "huge hadamard": lambda _: rotate(huge(), 16, -1, "triton"),
    "hadamard dim 0": lambda x: rotate(x, 16, 0, "triton"),
}


class NoDriver:
    def __init__(self, target):
        self.get_current_target = lambda: target
        self.get_current_device = lambda: 0
        self.get_current_stream = lambda device=None: 0


def tool(name, option, cubin):
    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_bytes(cubin)
        program = Path(triton.__file__).parent / "backends/nvidia/bin" / name
        return subprocess.run(
            [program, option, file.name], capture_output=True, text=True, check=True
        ).stdout


def describe(kernel, per_thread):
    sass = tool("nvdisasm", "-c", kernel.asm["cubin"])
    opcodes = re.findall(r"/\*[0-9a-f]{4,}\*/\s+(?:@!?U?P\d+\s+)?([A-Z0-9_.]+)", sass)
    # What follows the last exit is padding, and the rare slow path of a division.
    opcodes = opcodes[: len(opcodes) - opcodes[::-1].index("EXIT")]
    return {
        "total": len(opcodes) / per_thread,
        "alu": sum(opcode.split(".")[0] in ALU for opcode in opcodes) / per_thread,
        "loaded": 16 * sum(op.startswith("LDG") and ".128" in op for op in opcodes) / per_thread,
        "stores": sorted({op for op in opcodes if op.startswith("STG")}),
        "stack": int(
            re.search(r"STACK:(\d+)", tool("cuobjdump", "-res-usage", kernel.asm["cubin"]))[1]
        ),
        "inexact": sorted(
            set(re.findall(r"\S*(?:\.ftz|\.approx|div\.full|fma\.)\S*", kernel.asm["ptx"]))
        ),
    }


def main(target):
    triton.runtime.driver.set_active(NoDriver(TARGETS[target]))
    x, report = torch.zeros(4096, 4096, dtype=torch.bfloat16), {}

    def compile_only(launcher, source, *tensors):
        kernel, programs, warps = launcher.kernel, launcher.programs, launcher.warps
        arguments = *tensors, *launcher.numbers
        compiled = kernel.warmup(source, *arguments, grid=(1,), num_warps=warps, **launch.OPTIONS)
        facts = {"bytes": source.element_size(), "binary": len(compiled.kernel)}
        sizes = zip(kernel.arg_names[1:], arguments, strict=True)
        facts["wide"] = [
            compiled.src.signature[key]
            for key, size in sizes
            if type(size) is int and size >= 2**31
        ]
        per_thread = source.numel() / programs / warps / 32
        report[name].append(facts | (describe(compiled, per_thread) if target == "sm_90" else {}))

    launch.Launcher.__call__ = compile_only
    for name, call in (HOPPER if target == "sm_90" else EVERYWHERE).items():
        report[name] = []
        call(x)
    print(json.dumps(report))


if __name__ == "__main__":
    main(sys.argv[1])
