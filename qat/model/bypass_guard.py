"""Stops the first training pass if code multiplies by a converted layer's weight without its cast.

Fused losses and fused blocks read a child's `weight` and never call the child. Such a layer would
train in float and be exported cast. The outermost module that is called watches its first pass,
and then takes the hooks off, so later passes cost nothing.
"""

import inspect
import threading
from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakTensorKeyDictionary

from qat._utils import compat
from qat.layers.base import QuantLayer, quantized_layers

_PRODUCTS = frozenset(
    (
        *("linear", "bilinear", "matmul", "__matmul__", "__rmatmul__", "einsum", "tensordot"),
        *("mm", "bmm", "mv", "addmm", "addmm_", "addmv", "baddbmm", "baddbmm_"),
        *("conv1d", "conv2d", "conv3d", "multi_head_attention_forward"),
        *("conv_transpose1d", "conv_transpose2d", "conv_transpose3d"),
    )
)
# These give the same values in new memory. A view is told by its base.
_COPIES = frozenset(
    (
        *("to", "type", "type_as", "float", "half", "bfloat16", "double", "cuda", "cpu"),
        *("clone", "contiguous", "reshape", "flatten", "detach", "full_tensor", "cat", "stack"),
    )
)
_LOOKUPS = (nn.Embedding, nn.EmbeddingBag)
_thread = threading.local()


def arm(model: nn.Module) -> None:
    """Watch the next training pass, whichever module above a converted layer it starts from."""
    names = [name.split(".") for name in quantized_layers(model) if name]
    for name in {".".join(parts[:depth]) for parts in names for depth in range(len(parts))}:
        module = model.get_submodule(name)
        if not isinstance(module, QuantLayer | nn.ModuleList | nn.ModuleDict):
            arm_one(module)


def arm_one(module: nn.Module) -> None:
    """Watch the next training pass that starts from this module."""
    if _enter not in compat.pre_hooks(module):
        module.register_forward_pre_hook(_enter)


def disarm(module: nn.Module) -> None:
    """Take the hook off this one module."""
    compat.remove_hook(module, _enter)


class _Watch(TorchFunctionMode):
    """Follows the weights that should be cast, and their views and copies, through one pass."""

    def __init__(self, model: nn.Module, call: Any) -> None:
        super().__init__()
        self.call = call  # the frame in which the pass runs
        self.called: set[nn.Module] = set()
        self.names = {layer: name for name, layer in quantized_layers(model).items()}
        self.owners = WeakTensorKeyDictionary()
        # A weight that is tied to that of a float layer is rightly multiplied in float.
        self.float_uses = frozenset(
            id(weight)
            for module in model.modules()
            if not (_casts_weight(module) or isinstance(module, _LOOKUPS))
            for weight in module.parameters(recurse=False)
        )
        self.follow(self.names)
        self.hooks = ExitStack()
        self.hooks.enter_context(model.register_forward_hook(self._leave, always_call=True))
        for layer in self.names:
            self.hooks.enter_context(layer.register_forward_pre_hook(_note_call, prepend=True))

    def is_running(self) -> bool:
        """False after Ctrl-C, for which torch calls no hook."""
        frame = inspect.currentframe()
        while frame is not None and frame is not self.call:
            frame = frame.f_back
        return frame is not None

    def close(self) -> None:
        _thread.watch = self.call = None
        self.hooks.close()
        if compat.innermost_function_mode() is self:
            self.__exit__(None, None, None)

    def _leave(self, model: nn.Module, _: object, output: object) -> None:
        self.close()
        if output is not None:  # None if the pass failed
            for module in model.modules():
                disarm(module)

    def follow(self, modules: Iterable[Any]) -> None:
        for layer in filter(_casts_weight, modules):
            parts = {part.name for part in layer.weight_parts()}
            for name, weight in layer.named_parameters(recurse=False):
                if name in parts and id(weight) not in self.float_uses:
                    self.owners[weight] = layer

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling():
            return func(*args, **kwargs)
        name = getattr(func, "__name__", "")
        if name in _PRODUCTS:
            self._check(name, compat.tree_leaves((args, kwargs)))
        result = func(*args, **kwargs)
        if name in _COPIES and isinstance(result, Tensor):
            sources = compat.tree_leaves(args[:1])
            if (layer := next(filter(None, map(self._owner, sources)), None)) is not None:
                self.owners[result] = layer
        return result

    def _owner(self, x: object) -> Any:
        if not isinstance(x, Tensor):
            return None
        base = compat.view_base(x)
        return self.owners.get(x) or (None if base is None else self.owners.get(base))

    def _check(self, function: str, arguments: list[Any]) -> None:
        owners = [self._owner(x) for x in arguments if isinstance(x, Tensor)]
        # Weights with one another, as in a penalty, make no output.
        for layer in owners if None in owners else ():
            # Beside a layer that has run, a product with no gradient only measures something.
            is_measure = layer in self.called and not torch.is_grad_enabled()
            if layer is not None and layer.enabled and not is_measure and self.is_running():
                name = self.names.get(layer, type(layer).__name__)
                raise RuntimeError(
                    f"{name} is converted, but its weight went into {function} without its cast, "
                    "as in a fused loss or block. It would train in float and be exported cast. "
                    f"Call the layer, or leave it in float with a rule such as "
                    f"{{'*{name.rpartition('.')[2]}': None}}"
                )


def _casts_weight(module: nn.Module) -> bool:
    return (
        isinstance(module, QuantLayer)
        and module.spec.weight is not None
        and not (module.quantizers.weights_are_precast or isinstance(module, _LOOKUPS))
    )


def _note_call(layer: nn.Module, _: object) -> None:
    if not torch.compiler.is_compiling() and (watch := getattr(_thread, "watch", None)):
        watch.called.add(layer)


def _enter(module: nn.Module, _: object) -> None:
    if torch.compiler.is_compiling():
        return
    if (watch := getattr(_thread, "watch", None)) is not None:
        if watch.is_running():
            watch.follow(module.children())  # FSDP2 has just given them new parameters
            return
        watch.close()
    if (
        module.training
        and torch.is_grad_enabled()
        and not compat.in_backward()
        and any(layer.enabled for layer in quantized_layers(module).values())
    ):
        # A frame that held itself in a variable would keep the model alive.
        _thread.watch = _Watch(module, getattr(inspect.currentframe(), "f_back", None)).__enter__()
