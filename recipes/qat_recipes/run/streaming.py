"""A language model that stays on the meta device, and is read a layer at a time for export."""

import copy
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Self, cast

import torch
from torch import Tensor, nn

from qat_recipes.run import restoring
from qat_recipes.run.module import TaskModule
from qat_recipes.run.runner import Runner
from qat_recipes.tasks.language.task import LanguageTask
from qat_recipes.tasks.registry import BUILT_IN


class Streamed:
    """The task's `model`, in the run's precision, which starts with the tensors of `source`.

    Attributes:
        module: What `Runner.build` gives, with no values. It is to be prepared.
        has_weights: Whether the source has them all. Any others would be random.
    """

    def __init__(self, runner: Runner, model: nn.Module, source: Mapping[str, Tensor]) -> None:
        self._task = cast(LanguageTask, runner.task)
        plain = model.state_dict(keep_vars=True)
        names = {id(x): key for key, x in plain.items() if key in source}
        self.has_weights = all(id(x) in names for x in plain.values())
        with torch.device("meta"):
            adapted = self._task.adapted(model)
        self.module = TaskModule(self._task, adapted)
        self._readers: dict[str, Callable[[], Tensor]] = {
            key: partial(source.__getitem__, names[id(x)])
            for key, x in self.module.state_dict(keep_vars=True).items()
            if id(x) in names
        }
        runner.in_precision(self.module)

    @classmethod
    def of(cls, runner: Runner) -> Self | None:
        """None unless the task is built in, and its checkpoint can be read in parts."""
        task = runner.task
        if runner.settings.recipe not in BUILT_IN or not isinstance(task, LanguageTask):
            return None
        return None if (opened := task.open_model()) is None else cls(runner, *opened)

    def load(self, stored: dict[str, Any]) -> None:
        """Take what `restoring.read_weights` gave. RuntimeError if that does not fit the module."""
        self.module.load_state_dict({key: restoring.on_meta(x) for key, x in stored.items()})
        self._readers |= {key: partial(restoring.whole, x) for key, x in stored.items()}

    def to_export(self) -> tuple[nn.Module, Callable[[str], Tensor]]:
        """The model that `qat.export` takes, and its `read`. The module is used up."""
        module, state = self.module, self.module.state_dict(keep_vars=True)
        for key, x in state.items():
            if not isinstance(x, nn.Parameter):
                owner, _, name = key.rpartition(".")
                setattr(module.get_submodule(owner), name, self._values(key, x))
        keys = {id(x): key for key, x in state.items()}
        # Merging takes the adapters out of the model, and their values are still to be added.
        adapters = _adapters(copy.deepcopy(module.model)) if self._task.has_adapters else {}
        model = self._task.model_to_export(module.model)
        keys_by_name = {name: keys[id(x)] for name, x in model.named_parameters()}

        def read(name: str) -> Tensor:
            key = keys_by_name[name]
            return self._merged(key, *adapters[key]) if key in adapters else self._readers[key]()

        return model, read

    def _merged(self, key: str, path: str, wrapper: Any) -> Tensor:
        """A weight as PEFT merges it, in a layer that has values only meanwhile."""
        empty = dict(wrapper.named_parameters())
        values = {name: self._values(f"{path}.{name}", x) for name, x in empty.items()}
        wrapper.load_state_dict(values, strict=False, assign=True)
        for layer in (layers := list(filter(_is_adapter, wrapper.modules()))):
            layer.merge()
        merged = wrapper.get_parameter(key.removeprefix(f"{path}.")).detach()
        wrapper.load_state_dict(empty, strict=False, assign=True)
        for layer in layers:
            layer.merged_adapters.clear()
        return merged

    def _values(self, key: str, like: Tensor) -> Tensor:
        """In memory of their own. An adapter or an amax that was never trained is zero."""
        if key not in self._readers:
            return torch.zeros(like.shape, dtype=like.dtype)
        return self._readers[key]().to(like.dtype, copy=True)


def _adapters(model: nn.Module) -> dict[str, tuple[str, nn.Module]]:
    """For each matrix under an adapter, the outermost one, as those of experts are nested."""
    found: dict[str, tuple[str, nn.Module]] = {}
    for path, layer in model.named_modules(prefix="model"):
        for key, x in layer.named_parameters(path) if _is_adapter(layer) else ():
            if x.dim() > 1:
                found.setdefault(key, (path, layer))
    return found


def _is_adapter(module: nn.Module) -> bool:
    return hasattr(module, "merged_adapters")
