"""One call of a model, as a function from named tensors to named tensors."""

import dataclasses
import inspect
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from torch import Tensor, nn

from qat._utils import compat


class Call(nn.Module):
    """Calls `model` with other tensors in the place of the example's. Other arguments stay.

    Attributes:
        examples: The example's tensors, by name.
    """

    def __init__(self, model: nn.Module, example_inputs: Any) -> None:
        super().__init__()
        self.model, self.training = model, False
        args, kwargs = _arguments(example_inputs)
        if any(isinstance(x, np.ndarray) for x in compat.tree_leaves((args, kwargs))):
            raise TypeError(
                "example_inputs holds a NumPy array, which would be a constant of the graph; "
                "make it a tensor"
            )
        # A tensor that is passed twice is two inputs.
        arguments = compat.tree_map_only(Tensor, Tensor.detach, (args, kwargs))
        names = {id(x): name for name, x in _named_tensors(_by_name(model, *arguments), "")}
        leaves = [x for x in compat.tree_leaves(arguments) if isinstance(x, Tensor)]
        if not leaves or len(leaves) != len(names):
            raise ValueError(
                "example_inputs must hold tensors, in nothing but tuples, lists and dicts; got "
                f"{type(example_inputs).__name__} with {len(leaves)} such tensors"
            )
        self.examples = {names[id(x)]: x.cpu().contiguous() for x in leaves}
        self._template = compat.tree_map_only(Tensor, lambda _: _Slot(), arguments)

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        # A value of a graph has one name, so what is returned twice, or is an input, needs a copy.
        return tuple(x.clone() for x in self.outputs(*tensors).values())

    def outputs(self, *tensors: Tensor) -> dict[str, Tensor]:
        """The tensors in the model's result, by name. Objects such as a cache are left out."""
        given = iter(tensors)
        args, kwargs = compat.tree_map_only(_Slot, lambda _: next(given), self._template)
        result, outputs = self.model(*args, **kwargs), {}
        for name, x in _named_tensors(result, "" if _fields(result) else "output"):
            while name in self.examples or name in outputs:
                name += "_output"
            outputs[name] = x
        if not outputs:
            raise ValueError(f"the model returns no tensor; got {type(result).__name__}")
        return outputs


class _Slot:
    """The place of a tensor among the arguments."""


def _arguments(example_inputs: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if isinstance(example_inputs, Tensor):
        return (example_inputs,), {}
    if isinstance(example_inputs, Mapping):
        return (), dict(example_inputs)
    if isinstance(example_inputs, tuple | list):
        return tuple(example_inputs), {}
    raise TypeError(
        "example_inputs must be a tensor, a tuple of positional arguments or a mapping of keyword "
        f"arguments; got {type(example_inputs).__name__}"
    )


def _by_name(model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    parameters = inspect.signature(model.forward).parameters.values()
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    names += [f"input_{i}" for i in range(len(names), len(args))]
    return dict(zip(names, args, strict=False)) | kwargs


def _fields(value: Any) -> dict[Any, Any]:
    """The parts of a value that names them."""
    if isinstance(value, Mapping):
        return dict(value)
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    is_named = isinstance(value, tuple) and hasattr(value, "__match_args__")
    return dict(zip(value.__match_args__, value, strict=False)) if is_named else {}


def _named_tensors(value: Any, name: str) -> Iterator[tuple[str, Tensor]]:
    if isinstance(value, Tensor):
        yield name, value
        return
    parts = _fields(value) or (dict(enumerate(value)) if isinstance(value, tuple | list) else {})
    for key, part in parts.items():
        yield from _named_tensors(part, f"{name}_{key}" if name else str(key))
