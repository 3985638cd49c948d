"""Running any cast kernel on each slice of a stack, with a copy of its job that is moved along."""

import numpy as np
from numba import int32, int64

from qat_kernels.cpu import runtime
from qat_kernels.cpu.intrinsics import call_kernel, pointer, stack
from qat_kernels.cpu.job import CALL_FIELDS, CAST_JOB, STACK_JOB, Struct

_WORDS = CAST_JOB.itemsize // 8
_PLACE = {name: _WORDS - len(CALL_FIELDS) + i for i, (name, _) in enumerate(CALL_FIELDS)}
_SEED, _TENSOR_AMAX = _PLACE["seed"], _PLACE["tensor_amax"]


def run_slices(
    kernel: runtime.Kernel,
    job: bytes,
    slices: int,
    tasks: int,
    grain: int,
    steps: dict[str, int],
    seeds: int = 0,
    tensor_amax: int = 0,
) -> None:
    """Run `tasks` tasks for each slice. `job` is that of the first.

    `steps` says by how much each address in the job goes up from one slice to the next. `seeds`
    and `tensor_amax` are the addresses of vectors that hold those fields, or zero.
    """
    words = np.zeros((2, _WORDS), np.int64)
    words[0] = np.frombuffer(job, np.int64)
    for name, step in steps.items():
        words[1, _PLACE[name]] = step
    first = words.ctypes.data
    fields = kernel.address, first, tasks, first + 8 * _WORDS, seeds, tensor_amax
    _KERNEL.run(np.array(fields, STACK_JOB).tobytes(), slices * tasks, grain)


def each_slice(begin: int, end: int, job: Struct) -> None:
    own, first, steps = stack(_WORDS, int64), pointer(job.job, int64), pointer(job.steps, int64)
    for index in range(begin // job.tasks, (end - 1) // job.tasks + 1):
        for i in range(_WORDS):
            own[i] = first[i] + index * steps[i]
        if job.seeds:
            own[_SEED] = pointer(job.seeds, int64)[index]
        if job.tensor_amax:
            own[_TENSOR_AMAX] = pointer(job.tensor_amax, int32)[index]
        start = index * job.tasks
        call_kernel(job.kernel, max(begin - start, 0), min(end - start, job.tasks), own)


_KERNEL = runtime.Kernel(each_slice, STACK_JOB)
