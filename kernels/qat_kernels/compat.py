"""Every private name of another library that the kernels use.

`qat._utils.compat` does the same for the library, which this package may not import.
`tests/test_compat.py` fails when one of these names changes upstream.
"""

import ctypes
from functools import reduce
from operator import or_
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

_KEYS = torch._C.DispatchKey
_ORDINARY_KEYS = (
    *(_KEYS.CPU, _KEYS.AutogradCPU, _KEYS.AutocastCPU, _KEYS.ADInplaceOrView),
    *(_KEYS.CUDA, _KEYS.AutogradCUDA, _KEYS.AutocastCUDA),
)
_SPECIAL_BITS = ~reduce(or_, (torch._C.DispatchKeySet(key).raw_repr() for key in _ORDINARY_KEYS))


def is_plain_memory(x: Tensor) -> bool:
    """Whether x's values are those at its address: it is not meta, batched, negated or the like."""
    return not torch._C._dispatch_keys(x).raw_repr() & _SPECIAL_BITS


def dispatcher_is_watched() -> bool:
    """Whether a dispatch mode, the profiler, a tracer or `torch.func` wants each operator."""
    return (
        torch._C._len_torch_dispatch_stack() > 0
        or torch.autograd.profiler._is_profiler_enabled
        or torch._C._is_tracing()
        or torch._C._are_functorch_transforms_active()
    )


def in_forward_mode() -> bool:
    """Whether a tensor may carry a tangent, as within `torch.func.jvp` or a `dual_level`."""
    return forward_ad._current_level >= 0


def assert_on_device(condition: Tensor, message: str) -> None:
    """Fail if `condition` is false, without making the host wait for the device."""
    torch._assert_async(condition, message)


def torch_parallel_for() -> Any:
    """The C function that runs a loop on torch's thread pool. It is stable since torch 2.10."""
    function = ctypes.CDLL(torch._C.__file__).torch_parallel_for
    function.argtypes = [ctypes.c_int64] * 3 + [ctypes.c_void_p] * 2
    return function
