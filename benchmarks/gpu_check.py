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
    "tests/kernels/test_stacks.py::test_each_slice_is_cast_as_it_would_be_alone[triton-0]",
    "tests/kernels/test_stacks.py::test_each_row_of_a_packed_stack_is_that_slices_bytes[triton]",
    "tests/kernels/test_sums.py::test_a_stack_that_ends_early_is_read_as_zeros_and_not_overrun[triton-nvfp4-67999]",
    "tests/kernels/test_sums.py::test_rows_are_added_in_order_in_fp32_and_rounded_once[triton-3-3-dtype1]",
    "tests/kernels/test_fused_rotation.py::test_one_pass_equals_two"
    "[triton-e2m1(block=16, scale=e4m3fn, rounding=stochastic, hadamard=16)]",
    "tests/kernels/test_wire_kernels.py::test_every_16_bit_value_with_nan_inf_and_subnormals",
    "tests/kernels/test_wire_kernels.py::test_any_bytes_decode_alike",
    *(
        f"tests/kernels/test_wire_kernels.py::test_shapes_dtypes_and_alignments[triton-{name}]"
        for name in (
            "bf16-0-",
            "mx4-32-stochastic",
            "mx4-20000-even",
            "padded_fp8_rowwise-256-forward",
        )
    ),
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
