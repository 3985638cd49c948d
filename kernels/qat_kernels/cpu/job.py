"""The struct through which Python describes one launch to the kernels."""

import struct
from typing import Any, TypeAlias

import numpy as np

# Numba's types, which exist only inside kernels.
Pointer: TypeAlias = Any
Struct: TypeAlias = Any

# The most elements of a line that a kernel holds at once. Its buffers then fit in the L1 cache.
PIECE = 1024
# A little longer, so that buffers used together fall in different cache sets.
BUFFER = PIECE + 48

FP32, BF16, FP16 = range(3)
NO_SCALE, FP32_SCALE, E8M0_SCALE, E4M3_SCALE = range(4)
BY_THRESHOLD, BY_CHANCE, BY_ERROR = range(3)
NEAREST_EVEN, DIRECTED, STOCHASTIC = range(3)
CAST, CLIP, MEASURE_AMAX, MEASURE_GAIN, PACK, UNPACK = range(6)


def _fields(**fields: str) -> list[tuple[str, str]]:
    return [(name, kind) for kind, names in fields.items() for name in names.split()]


# What follows from the cast and the dtype.
PLAN_FIELDS = [
    *_fields(i4="dtype scale rule rounding threshold emax low high reciprocal floor places"),
    *_fields(i4="bits is_integer precision rebias normal anchor top_code has_inf nan_code"),
    *_fields(f4="step zero largest overflow limit past_positive past_negative"),
    *_fields(f4="target second_target lowering"),
]
# What follows from the tensor's shape. A panel is one task: a band of blocks, side by side.
SHAPE_FIELDS = [
    *_fields(i8="lines width block_lines block_width bands panel_width panels_per_band"),
    *_fields(i8="blocks_per_band across whole", f8="gain_unit"),
]
# The rest. Addresses are integers. `tensor_amax` holds bits, and is negative if there is none.
CALL_FIELDS = _fields(
    i8="stage source result grad rows seed tensor_amax measured_amax measured_gain"
    " codes slot scales packed_amax"
)

pack_call = struct.Struct(f"{len(CALL_FIELDS)}q").pack
CAST_SETUP = np.dtype(PLAN_FIELDS + SHAPE_FIELDS, align=True)
CAST_JOB = np.dtype(PLAN_FIELDS + SHAPE_FIELDS + CALL_FIELDS, align=True)
# A cast job to run for each slice of a stack: see `cpu.stacks`.
STACK_JOB = np.dtype(_fields(i8="kernel job tasks steps seeds tensor_amax"))
ROTATION_JOB = np.dtype(_fields(i8="dtype source result runs size inner inverse", f8="norm"))
