"""What the Triton compiler makes of the kernels. None of this needs a GPU."""

import json

import pytest

from support import run_python

# An H100 at 3 TB/s can issue this many instructions per element, and this many to its ALUs.
BUDGET = {2: (38, 19), 4: (77, 38)}

# Kernels with bounds of their own, which both Triton 3.6 and 3.8 meet. For each launch: the most
# registers and instructions an element, and the bits of its widest load and store. A codec's
# launches are encoding, decoding and the round trip. The counts include any path for the last tile.
AMAX = (32, 8, 128, 0)
MX4 = [(32, 21, 128, 32), (32, 13, 8, 128), (40, 21, 128, 128)]
BOUNDS = {
    "nvfp4 stochastic dim 0": [AMAX, (128, 37, 32, 32)],
    "rotated nvfp4 stochastic dim 0": [(72, 17, 128, 0), (136, 44, 32, 32)],
    "rotated mxfp8 128": [(64, 39, 128, 128)],
    "mxfp4 4104": [(40, 22, 128, 128)],
    "mxfp4 50257": [(56, 36, 16, 16)],
    "nvfp4 50257": [AMAX, (168, 44, 16, 16)],
    "fp8_row 576": [(80, 27, 128, 128)],
    "fp8_row 8960": [(72, 23, 128, 128)],
    "pack short stack": [(80, 37, 128, 128), (56, 35, 128, 128)],
    "wire mx4": MX4,
    "huge wire": MX4,
    "wire mx4 fp32": [(48, 27, 128, 32), (48, 15, 8, 128), (56, 23, 128, 128)],
    "wire mx4 odd": [(64, 42, 128, 32), (80, 20, 8, 128), (80, 42, 128, 128)],
    "wire padded": [(64, 20, 128, 64), (64, 21, 64, 128), (64, 30, 128, 128)],
    "wire padded fp32": [(72, 26, 128, 64), (72, 21, 64, 128), (72, 32, 128, 128)],
    "wire rowwise long": [(56, 7, 128, 64), (80, 19, 64, 128), (64, 10, 128, 128)],
    "wire bf16 fp32": [(32, 7, 128, 128)] * 3,
}


def compiled_for(target):
    return json.loads(run_python("-m", "support.offline", target, TRITON_INTERPRET=None))


@pytest.mark.parametrize("target", ["sm_80", "sm_100", "gfx942"])
def test_every_kernel_compiles(target):
    report = compiled_for(target)
    assert len(report) > 10
    for name, kernels in report.items():
        assert kernels, name
        assert all(kernel["binary"] > 0 for kernel in kernels), name


def test_hopper_code_is_exact_wide_and_within_budget():
    faults = []
    for name, kernels in compiled_for("sm_90").items():
        assert kernels, name
        for kernel, bounds in zip(kernels, BOUNDS.get(name, [None] * len(kernels)), strict=True):
            total, alu = BUDGET[kernel["bytes"]]
            # Triton 3.6's assembler spills one pointer here, to stay at 64 registers.
            stack = 8 if name == "fp8_row 8960" else 0
            checks = {"spills": kernel["stack"] <= stack, "is inexact": not kernel["inexact"]}
            if name.startswith("huge"):
                checks["has a 32-bit size"] = set(kernel["wide"]) == {"i64"}
            if bounds is not None:
                registers, total, load_bits, store_bits = bounds
                checks["has too many registers"] = kernel["registers"] <= registers
                checks["is over budget"] = kernel["total"] <= total
                checks["has narrow loads"] = kernel["widest"][0] >= load_bits
                checks["has narrow stores"] = kernel["widest"][1] >= store_bits
            # Neither a block of 7 nor a thread's packed codes fill 16 bytes.
            elif name != "odd block" and "pack" not in name:
                checks["has narrow loads"] = kernel["loaded"] >= kernel["bytes"]
                checks["has narrow stores"] = all(".128" in store for store in kernel["stores"])
                # "mse" rounds each element three times, so it has three casts' budget.
                casts = 3 if name.startswith("mse") else 1
                checks["is over budget"] = (
                    kernel["total"] <= casts * total and kernel["alu"] <= casts * alu
                )
            faults += [
                f"{name} {fault}: {kernel}" for fault, passed in checks.items() if not passed
            ]
    assert not faults, "\n".join(faults)
