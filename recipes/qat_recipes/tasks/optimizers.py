"""The optimizers that `--optimizer` names."""

import inspect
import pkgutil
from collections.abc import Mapping
from typing import Any

import torch

from qat.utils import known_keys, require

_BETAS = {"betas": (0.9, 0.95)}
# Each one's class, and the arguments that it is given.
OPTIMIZERS: dict[str, tuple[str, dict[str, Any]]] = {
    "adamw": ("torch.optim.AdamW", _BETAS),
    "adamw8bit": ("torchao.optim.AdamW8bit", _BETAS),
}
_OWN_FLAGS = {"params": None, "lr": "--learning-rate", "weight_decay": "--weight-decay"}


def checked(setting: Any) -> str | dict[str, Any]:
    """The setting, if it has one of the right forms. Nothing is imported."""
    if isinstance(setting, str) and setting.strip().lower() in OPTIMIZERS:
        return setting.strip().lower()
    given = {"class_path": setting} if isinstance(setting, str) else setting
    given = known_keys("optimizer", given, ["class_path", "init_args"])
    path, arguments = given.get("class_path"), given.get("init_args") or {}
    if not (isinstance(path, str) and "." in path and isinstance(arguments, Mapping)):
        raise ValueError(
            f"optimizer must be {', '.join(OPTIMIZERS)}, a class such as torch.optim.SGD, or a "
            f"mapping of its class_path and init_args; got {setting!r}"
        )
    for name in _OWN_FLAGS.keys() & arguments.keys():
        advice = f"; use {_OWN_FLAGS[name]}" if _OWN_FLAGS[name] else ""
        raise ValueError(f"optimizer.init_args cannot have {name}, which the run sets{advice}")
    return {"class_path": path, "init_args": dict(sorted(arguments.items()))}


def check(task: Any) -> None:
    """Raise unless the optimizer that the task's settings name can be built, and is used."""
    if (setting := task.settings.optimizer) == "adamw":
        return

    def groups() -> list[dict[str, Any]]:
        return [{"params": [torch.zeros(2, 2, requires_grad=True)], "weight_decay": 0.0}]

    named = build(setting, groups(), task.settings.learning_rate, False)
    if type(task.build_optimizer(groups(), False)) is not type(named):
        raise ValueError(f"optimizer has no effect, as {type(task).__name__} builds its own")


def build(
    setting: str | dict[str, Any], groups: list[dict[str, Any]], rate: float, fused: bool
) -> torch.optim.Optimizer:
    """The optimizer of a `checked` setting. This imports its class."""
    if isinstance(setting, str):
        path, arguments = OPTIMIZERS[setting]
        if path.startswith("torchao"):
            require("torchao.optim", "torchao")
    else:
        path, arguments = setting["class_path"], setting["init_args"]
    try:
        cls = pkgutil.resolve_name(path)
    except (ImportError, AttributeError, ValueError) as error:
        raise ValueError(f"the optimizer {path} cannot be imported: {error}") from None
    if not (inspect.isclass(cls) and issubclass(cls, torch.optim.Optimizer)):
        raise TypeError(f"the optimizer {path} is not a subclass of torch.optim.Optimizer")
    options: Any = {"lr": rate, **arguments} | ({"fused": fused} if setting == "adamw" else {})
    try:
        return cls(groups, **options)
    except (TypeError, ValueError) as error:
        raise ValueError(f"the optimizer {path} cannot be built: {error}") from None
