"""What the Triton compiler makes of the kernels. None of this needs a GPU."""

import json

import pytest

from support import run_python

# An H100 at 3 TB/s can issue this many instructions per element, and this many to its ALUs.
BUDGET = {2: (38, 19), 4: (77, 38)}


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
        for kernel in kernels:
            total, alu = BUDGET[kernel["bytes"]]
            checks = {"spills": kernel["stack"] == 0, "is inexact": not kernel["inexact"]}
            if name.startswith("huge"):
                checks["has a 32-bit size"] = set(kernel["wide"]) == {"i64"}
            # Neither a block of 7 nor a thread's packed codes fill 16 bytes.
            if name != "odd block" and "pack" not in name:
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
