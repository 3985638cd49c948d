"""The GPU tests, then the benchmarks. From a checkout, it needs no install and no network."""

import subprocess
import sys

import run
import torch

# Each random case compiles kernels of its own, so one seed of each sweep keeps this short.
TESTS = [
    "tests/gpu",
    "tests/kernels/test_backends_agree.py::test_random_casts_shapes_strides_and_dtypes[triton-0-small]",
    "tests/kernels/test_backends_agree.py::test_random_casts_shapes_strides_and_dtypes[triton-0-large]",
    "tests/kernels/test_backends_agree.py::test_rotation[triton-False-16]",
    "tests/kernels/test_backends_agree.py::test_gathered_rows_are_rows_of_the_cast_table[triton]",
    "tests/kernels/test_packing.py::test_unpacking_equals_fake_quant_and_the_back_ends_write_the_same_bytes[triton-0]",
    "tests/kernels/test_backends_agree.py::test_a_stored_amax_is_updated_alike",
    "tests/kernels/test_backends_agree.py::test_an_amax_that_is_known_already_changes_nothing",
    *(
        f"tests/kernels/test_oracles.py::test_every_bf16_value_matches_ml_dtypes[triton-{name}]"
        for name in ("e4m3fn", "e5m2fnuz", "e2m1")
    ),
]

if __name__ == "__main__":
    if not torch.cuda.is_available():
        sys.exit("gpu-check needs a CUDA or ROCm device, and torch sees none")
    status = subprocess.call([sys.executable, "-m", "pytest", "-q", *TESTS], cwd=run.ROOT)
    run.main(sys.argv[1:])
    sys.exit(status)
