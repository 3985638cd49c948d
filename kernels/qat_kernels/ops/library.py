"""Registering operators in the `qat` namespace, and finding the back end that runs one."""

from collections.abc import Callable
from functools import cache
from importlib import import_module
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from qat_kernels.compat import dispatcher_is_watched, is_plain_memory

_library = torch.library.Library("qat", "DEF")
_PLAIN = (Tensor, nn.Parameter)


def register(
    schema: str, real: Callable[..., Any], fake: Callable[..., Any], replayable: bool = True
) -> Any:
    """Define an operator and return it. `fake` gives the result's shape to the compiler.

    One that decides something on the host at each call is not `replayable`, and the compiler
    leaves it out of its CUDA graphs.
    """
    name = _library.define(schema, tags=() if replayable else (torch.Tag.cudagraph_unsafe,))
    _library.impl(name, real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"qat::{name}", fake, lib=_library)
    return getattr(torch.ops.qat, name).default


def needs_dispatcher(x: Tensor) -> bool:
    """Whether an operator on `x` must go through torch's dispatcher to reach its implementation.

    The dispatcher takes as long as the cast of a small tensor. For a plain tensor that nothing
    watches it adds nothing, so the operators that a layer calls at each step then skip it.
    """
    return (
        is_compiling() or type(x) not in _PLAIN or not is_plain_memory(x) or dispatcher_is_watched()
    )


@cache
def backend_module(backend: str) -> ModuleType:
    """A back end's package. LLVM and Triton are slow to import, so this waits for first use."""
    return import_module(f"qat_kernels.{backend}")
