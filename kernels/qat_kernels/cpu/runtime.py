"""Compiling kernels once per machine, and running them on torch's thread pool.

Numba's own threading layers are either unsafe in threads or unsafe after a fork, and a second
pool would compete with torch's workers, which spin for a while after each operator.
"""

import hashlib
import os
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any

import numba
import numpy as np
import torch

from qat_kernels import compat

_OPTIONS = {"error_model": "numpy", **compat.NUMBA_NO_RUNTIME}

# Decorators for code that only kernels call.
routine = numba.njit(**compat.NUMBA_NO_WRAPPERS, **_OPTIONS)
inlined = numba.njit(forceinline=True, **compat.NUMBA_NO_WRAPPERS, **_OPTIONS)

_parallel_for = compat.torch_parallel_for()
_forked = False


def _note_fork() -> None:
    global _forked
    _forked = True


os.register_at_fork(after_in_child=_note_fork)


def threads() -> int:
    """Torch's thread count, or one in a forked child, where OpenMP's pool would hang."""
    return 1 if _forked else torch.get_num_threads()


class Kernel:
    """A function of (begin, end, job), compiled on first use. A job is a struct's bytes."""

    def __init__(self, function: Callable[..., None], job: np.dtype) -> None:
        self._function, self._job = function, job

    def run(self, job: bytes, tasks: int, grain: int) -> None:
        """Call the function on ranges that cover `tasks`, each of `grain` or more."""
        if _parallel_for(0, tasks, tasks if _forked else grain, self.address, job):
            raise RuntimeError("torch could not run the kernel on its thread pool")

    @cached_property
    def address(self) -> int:
        """Where the compiled function is."""
        return self._compiled.address

    @cached_property
    def _compiled(self) -> Any:
        function = self._function
        signature = numba.void(numba.int64, numba.int64, numba.from_dtype(self._job))
        # Numba would notice a change to the kernel's own file only, so all sources go in its name.
        function.__qualname__ = f"{function.__name__}_{_source_digest()}"
        try:
            return numba.cfunc(signature, cache=True, **_OPTIONS)(function)
        except (RuntimeError, OSError):
            # Neither the package's folder nor the user's cache folder can be written.
            return numba.cfunc(signature, **_OPTIONS)(function)


def _source_digest() -> str:
    folder = Path(__file__).parent
    sources = [*sorted(folder.glob("*.py")), folder.parent / "lowering/plan.py"]
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:12]
