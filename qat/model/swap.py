"""Changing a module's class in place, which keeps its parameters, hooks and keys."""

from types import MethodType
from typing import Any

from torch import nn

from qat._utils import compat
from qat.layers.huggingface.lora import MergedLora, MergedParameterLora

_OURS = (compat.ModuleEvents, MergedLora)
# Where an instance may hold its class's `forward`, bound, which must follow the new class.
_FORWARDS = ("forward", compat.ACCELERATE_FORWARD)
_COMBINED: dict[tuple[type, type], type[nn.Module]] = {}


def unwrapped(model: nn.Module) -> nn.Module:
    """The model inside DDP's and the compiler's wrappers."""
    is_ddp = isinstance(model, nn.parallel.DistributedDataParallel)
    inner: Any = model.module if is_ddp else compat.compiled_original(model)
    return model if inner is None else unwrapped(inner)


def own_class(module: nn.Module) -> type[nn.Module]:
    """The module's class, less what FSDP and parametrizations have added."""
    cls: Any = type(module)
    while _is_wrapper(cls):
        cls = cls.__bases__[-1]
    return cls


def float_class(module: nn.Module) -> type[nn.Module]:
    """The class that the module had, or would have, without quantization."""
    return next(
        base
        for base in own_class(module).__mro__
        if issubclass(base, nn.Module) and not issubclass(base, _OURS)
    )


def combined(behaviour: type[nn.Module], original: type[nn.Module]) -> type[nn.Module]:
    """A subclass of `original` with the forward pass of `behaviour`."""
    if issubclass(behaviour, original):
        return behaviour

    def reduce(self: nn.Module, _: int) -> tuple[Any, ...]:
        # Pickle cannot find this class by name, so it is told how to make it again.
        return _blank, (behaviour, original), self.__getstate__()

    namespace = {"__reduce_ex__": reduce, "__module__": __name__}
    bases = behaviour, original
    if bases not in _COMBINED:
        # PEFT knows its wrapper of a parameter by the class's name.
        prefix = "" if behaviour is MergedParameterLora else "Quant"
        _COMBINED[bases] = type(prefix + original.__name__, bases, namespace)
    return _COMBINED[bases]


def check_swappable(module: nn.Module) -> None:
    """Raise ValueError if a new class would not change what the module computes."""
    if "forward" in vars(module) and not _bound_forwards(module):
        raise ValueError(
            "it has a forward set on the instance, which would hide the casts; "
            "call qat.prepare before whatever patched it"
        )


def swap(module: nn.Module, cls: type[nn.Module]) -> None:
    """Give `module` the class `cls`, under any wrapper classes that torch has added."""
    bound = _bound_forwards(module)
    module.__class__ = _rebased(type(module), cls)
    for name in bound:
        setattr(module, name, MethodType(type(module).forward, module))


def _blank(behaviour: type[nn.Module], original: type[nn.Module]) -> nn.Module:
    return object.__new__(combined(behaviour, original))


def _bound_forwards(module: nn.Module) -> list[str]:
    own = MethodType(type(module).forward, module)
    return [name for name in _FORWARDS if vars(module).get(name) == own]


def _is_wrapper(cls: type) -> bool:
    """Whether torch made this class on the fly, around its last base."""
    prefix = cls.__name__.removesuffix(cls.__bases__[-1].__name__)
    return prefix in compat.WRAPPER_PREFIXES and cls.__module__.startswith("torch.")


def _rebased(cls: type, core: type[nn.Module]) -> type[nn.Module]:
    if not _is_wrapper(cls):
        return core
    *mixins, inner = cls.__bases__
    base = _rebased(inner, core)
    name = cls.__name__.removesuffix(inner.__name__) + base.__name__
    return type(name, (*mixins, base), dict(vars(cls)))
