"""A digest of a Python function, and of all that it can reach: code, objects and tensors."""

import dis
import hashlib
import inspect
import sys
import sysconfig
from collections.abc import Iterator
from functools import cached_property
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import torch

_LIBRARY_FOLDERS = ("site-packages", "dist-packages", sysconfig.get_path("stdlib"))
_PLAIN = (int, float, complex, bool, str, bytes, type(None), type(...))


def tensor_bytes(x: torch.Tensor) -> memoryview:
    """A tensor's values, in any dtype."""
    return x.detach().cpu().reshape(-1).contiguous().view(torch.uint8).numpy().data


class References:
    """Follows the references from some objects. A library's code counts by its name alone.

    Attributes:
        unreadable: The types of the objects whose state is hidden, such as generators and files.
    """

    def __init__(self, *roots: Any) -> None:
        self.unreadable: list[str] = []
        self._hash = hashlib.sha256()
        seen: dict[int, tuple[int, Any]] = {}  # kept alive, so that nothing else takes an id
        pending = list(roots)
        while pending:
            held = pending.pop()
            if type(held) in _PLAIN:
                self._hash.update(f"{held!r},".encode())
            elif id(held) in seen:
                pending.append(f"object {seen[id(held)][0]}")
            else:
                seen[id(held)] = len(seen), held
                try:
                    parts = self._parts(held)
                except Exception:  # each library refuses in its own way
                    parts = []
                    self.unreadable.append(type(held).__name__)
                pending += [*parts, len(parts), type(held).__name__]

    @property
    def digest(self) -> str:
        return self._hash.hexdigest()

    def _parts(self, held: Any) -> list[Any]:
        if isinstance(held, torch.Tensor):
            self._hash.update(tensor_bytes(held))
            return [str(held.dtype), *held.shape, held.requires_grad]
        if type(held) in (list, tuple):
            return list(held)
        if type(held) in (set, frozenset):
            return sorted(held, key=repr)
        if type(held) is dict:
            # Transformers keeps a hash() of a generation config, which differs in each process.
            keys = [k for k in held if not (isinstance(k, str) and k.endswith("_object_hash"))]
            return [*keys, *(held[key] for key in keys)]
        if isinstance(held, MethodType):
            return [held.__func__, held.__self__]
        if isinstance(held, staticmethod | classmethod):
            return [held.__func__]
        if isinstance(held, property | cached_property):
            return [held.fget if isinstance(held, property) else held.func]
        if isinstance(held, CodeType):
            return [held.co_code, *held.co_consts, *held.co_names, *held.co_varnames]
        if isinstance(held, FunctionType):
            return _function_parts(held)
        if isinstance(held, type | ModuleType):
            return _namespace_parts(held)
        # What a copy of it would be made from. Nothing is pickled or unpickled.
        state = held.__reduce_ex__(4)
        if isinstance(state, str):
            return [state, getattr(held, "__wrapped__", None)]
        return [type(held), *(list(x) if isinstance(x, Iterator) else x for x in state)]


def _function_parts(function: FunctionType) -> list[Any]:
    if _is_library(function.__globals__.get("__name__")):
        if not hasattr(function, "__wrapped__") and "<locals>" not in function.__qualname__:
            return [function.__module__, function.__qualname__]
        # A library's decorator or factory holds the user's function and settings.
        code: list[Any] = [function.__qualname__]
    else:
        names = dict.fromkeys(_global_names(function.__code__))
        code = [function.__code__, *map(function.__globals__.get, names)]
    closure = [cell.cell_contents for cell in function.__closure__ or ()]
    return [*code, function.__defaults__, function.__kwdefaults__, vars(function), *closure]


def _namespace_parts(held: type | ModuleType) -> list[Any]:
    module = held.__module__ if isinstance(held, type) else held.__name__
    if _is_library(module):
        return [module, held.__name__]
    members = {
        name: value
        for name, value in vars(held).items()
        # Python's own bookkeeping, and the slots whose values each instance gives.
        if (isinstance(value, FunctionType) or not name.startswith(("__", "_abc_")))
        and not inspect.ismemberdescriptor(value)
    }
    return [held.__name__, members, *getattr(held, "__bases__", ())]


def _global_names(code: CodeType) -> Iterator[str]:
    for instruction in dis.get_instructions(code):
        if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
            yield instruction.argval
        elif isinstance(instruction.argval, CodeType):
            yield from _global_names(instruction.argval)


def _is_library(name: Any) -> bool:
    package = str(name).partition(".")[0]
    if package in ("qat", "qat_kernels", "qat_recipes", *sys.builtin_module_names):
        return True
    file = getattr(sys.modules.get(package), "__file__", None) or ""
    return package != "__main__" and any(folder in file for folder in _LIBRARY_FOLDERS)
