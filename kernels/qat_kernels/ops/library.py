"""Registering operators in the `qat` namespace, and finding the back end that runs one."""

from collections.abc import Callable
from functools import cache
from importlib import import_module
from types import ModuleType
from typing import Any

import torch

_library = torch.library.Library("qat", "DEF")


def register(schema: str, real: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    """Define an operator and return it. `fake` gives the result's shape to the compiler."""
    name = _library.define(schema)
    _library.impl(name, real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"qat::{name}", fake, lib=_library)
    return getattr(torch.ops.qat, name).default


@cache
def backend_module(backend: str) -> ModuleType:
    """A back end's package. Numba and Triton are slow to import, so this waits for first use."""
    return import_module(f"qat_kernels.{backend}")
