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
from qat_kernels.ops import packing, wire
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


def rotated(name, size, dim, **overrides):
    chosen = Cast.preset(name, hadamard=size, **overrides)
    return lambda x: quantize(x, chosen, dim, "triton")


def wide(name, width):
    return lambda x: cast(name)(x.new_empty(4096, width))


def codec(*fields, dtype=torch.bfloat16, shape=(4096, 4096)):
    def run(_):
        x, seed = torch.empty(shape, dtype=dtype), torch.tensor(1)
        data = wire.encode(x, *fields, seed, "triton")
        wire.decode(data, *fields, shape[-1], dtype, True, "triton")
        wire.round_trip(x, *fields, seed, "triton")

    return run


def short_stack(x):
    """A bucket of gradients that does not divide among eight ranks."""
    x, shape, chosen = x.view(-1)[:-3], (8, 1, x.numel() // 8), Cast.preset("mxfp8")
    data = packing.pack_slices(x, shape, chosen, None, None, None, "triton")
    packing.unpack_slices(data, x, shape, chosen, "triton")


def huge():
    """Past 2^31 elements. Pages that are never touched take no memory."""
    return torch.empty(2**16 + 32, 2**15, dtype=torch.bfloat16)


def clipped(x):
    x = x.detach().requires_grad_()
    cast("mxfp4", gradient="clipped")(x).backward(x)


MX4, PADDED = ("mx4", 32, "even"), ("padded_fp8_rowwise", 256, "forward")
INT4 = Cast("int4", 32, "e5m7")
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
    "int4": cast(INT4),
    "pack int4 bf16 scale": packed(INT4.replace(scale="bf16")),
    "pack mxfp4": packed("mxfp4"),
    "pack mxfp6": packed("mxfp6"),
    "pack nvfp4": packed("nvfp4"),
    "pack fp8 e5m2": packed(Cast("e5m2", "tensor")),
    "clipped": clipped,
    "gather": lambda x: quantize(x, Cast.preset("mxfp4"), -1, "triton", rows=torch.arange(len(x))),
    "hadamard": lambda x: rotate(x, 16, -1, "triton"),
    "rotated nvfp4 stochastic dim 0": rotated("nvfp4", 16, 0, rounding="stochastic"),
    "rotated mxfp8 128": rotated("mxfp8", 128, 1),
    "mxfp4 50257": wide("mxfp4", 50257),
    "fp8_row 576": wide("fp8_row", 576),
    "pack short stack": short_stack,
    "wire mx4": codec(*MX4),
    "wire padded": codec(*PADDED),
    "wire bf16 fp32": codec("bf16", 0, "", dtype=torch.float32),
    "wire mx4 odd": codec("mx4", 32, "stochastic", dtype=torch.float16, shape=(2**24 + 3,)),
    "wire rowwise long": codec("fp8_rowwise", 0, "backward", shape=(64, 53248)),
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
    "int4 dim 0": cast(INT4, 0),
    "pack int4": packed(INT4),
    "mse nvfp4": cast("nvfp4", scale_rounding="mse"),
    "huge mxfp4": lambda _: cast("mxfp4")(huge()),
    "huge fp8": lambda _: cast("fp8")(huge()),
    "huge pack": lambda _: packed("mxfp4")(huge()),
    "huge hadamard": lambda _: rotate(huge(), 16, -1, "triton"),
    "hadamard dim 0": lambda x: rotate(x, 16, 0, "triton"),
    "nvfp4 stochastic dim 0": cast("nvfp4", 0, rounding="stochastic"),
    "rotated nvfp4": rotated("nvfp4", 16, 1),
    "rotated nvfp4 dim 0": rotated("nvfp4", 16, 0),
    "rotated mxfp4": rotated("mxfp4", 32, 1),
    "rotated mxfp4 dim 0": rotated("mxfp4", 32, 0),
    "mxfp4 4104": wide("mxfp4", 4104),
    "nvfp4 50257": wide("nvfp4", 50257),
    "fp8_row 8960": wide("fp8_row", 8960),
    "wire mx4 fp32": codec(*MX4, dtype=torch.float32),
    "wire padded fp32": codec(*PADDED, dtype=torch.float32),
    "huge wire": codec(*MX4, shape=(2**16 + 32, 2**15)),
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


def access_bits(opcodes, kind):
    widths = (re.search(r"\.[US]?(8|16|64|128)\b", op) for op in opcodes if op.startswith(kind))
    return [int(width[1]) if width else 32 for width in widths]


def describe(kernel, per_thread):
    sass = tool("nvdisasm", "-c", kernel.asm["cubin"])
    opcodes = re.findall(r"/\*[0-9a-f]{4,}\*/\s+(?:@!?U?P\d+\s+)?([A-Z0-9_.]+)", sass)
    # What follows the last exit is padding, and the rare slow path of a division.
    opcodes = opcodes[: len(opcodes) - opcodes[::-1].index("EXIT")]
    usage = tool("cuobjdump", "-res-usage", kernel.asm["cubin"])
    return {
        "total": len(opcodes) / per_thread,
        "alu": sum(opcode.split(".")[0] in ALU for opcode in opcodes) / per_thread,
        "loaded": 16 * sum(op.startswith("LDG") and ".128" in op for op in opcodes) / per_thread,
        "stores": sorted({op for op in opcodes if op.startswith("STG")}),
        "widest": [max(access_bits(opcodes, kind), default=0) for kind in ("LDG", "STG")],
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "stack": int(re.search(r"STACK:(\d+)", usage)[1]),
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
        values = source if source.is_floating_point() else tensors[0]
        facts = {"bytes": values.element_size(), "binary": len(compiled.kernel)}
        sizes = zip(kernel.arg_names[1:], arguments, strict=True)
        facts["wide"] = [
            compiled.src.signature[key]
            for key, size in sizes
            if type(size) is int and size >= 2**31
        ]
        per_thread = values.numel() / programs / warps / 32
        report[name].append(facts | (describe(compiled, per_thread) if target == "sm_90" else {}))

    launch.Launcher.__call__ = compile_only
    for name, call in (HOPPER if target == "sm_90" else EVERYWHERE).items():
        report[name] = []
        call(x)
    print(json.dumps(report))


if __name__ == "__main__":
    main(sys.argv[1])
