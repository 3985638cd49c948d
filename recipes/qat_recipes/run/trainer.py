"""Building Lightning's `Trainer` from a run's `trainer` settings."""

import copy
import logging
import re
import warnings
from typing import Any

from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import Checkpoint, ProgressBar
from lightning.pytorch.plugins import Precision
from lightning.pytorch.plugins.environments import ClusterEnvironment
from lightning.pytorch.plugins.io import CheckpointIO
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from qat_recipes import ranks
from qat_recipes.run.checkpoints import AtomicCheckpointIO
from qat_recipes.run.config import Parser
from qat_recipes.run.layout import strategy_for
from qat_recipes.run.progress import StageBar
from qat_recipes.run.stopping import StopScoring
from qat_recipes.tasks import Settings

# The run's length, its data and its checkpoints are the recipe's to decide.
_RESERVED = (
    *("max_steps", "max_epochs", "min_steps", "min_epochs", "max_time", "fast_dev_run"),
    *("limit_train_batches", "limit_val_batches", "overfit_batches", "enable_checkpointing"),
)

_DISPLAY = (
    "logger",
    "log_every_n_steps",
    "enable_progress_bar",
    "enable_model_summary",
    "profiler",
    "default_root_dir",
)


def without_display(trainer: dict[str, Any]) -> dict[str, Any]:
    """The trainer's settings that can change a result."""
    return {name: value for name, value in trainer.items() if name not in _DISPLAY}


def states_precision(given: dict[str, Any]) -> bool:
    """Whether the user's settings name a precision, themselves or in a plugin or a strategy."""
    built = _built(given)
    in_strategy = getattr(built.get("strategy"), "precision_plugin", Precision())
    return (
        built.get("precision") is not None
        or type(in_strategy) is not Precision
        or any(isinstance(plugin, Precision) for plugin in _as_list(built.get("plugins")))
    )


def quieten() -> None:
    """Drop Lightning's banners, tips and advice on loaders, which it repeats for every trainer."""
    for name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    for message in (
        ".*no `val_dataloader`",
        ".*module.s. in eval mode",
        ".*LeafSpec",
        ".*logging interval",
        ".*does not have many workers",
        "Be aware that when using `ckpt_path`",
    ):
        warnings.filterwarnings("ignore", message)


def make_trainer(
    settings: Settings, *callbacks: Callback, bar: StageBar | None = None, **fixed: Any
) -> Trainer:
    """A trainer on one device, unless the launcher or the user's settings say otherwise."""
    arguments: dict[str, Any] = {"devices": 1, "logger": False, "enable_model_summary": False}
    arguments["log_every_n_steps"] = 10
    try:
        arguments |= (given := _built(settings.trainer))
        if launch := ranks.launched():
            arguments |= launch.placement(given)
        arguments["strategy"] = strategy_for(settings, arguments)
        used = [*callbacks, *_as_list(arguments.get("callbacks")), StopScoring()]
        has_bar = any(isinstance(callback, ProgressBar) for callback in used)
        if bar and not has_bar and arguments.get("enable_progress_bar") is not False:
            used, has_bar = [*used, bar], True
        saves = any(isinstance(callback, Checkpoint) for callback in used)
        plugins = _as_list(arguments.get("plugins"))
        if saves and not any(isinstance(plugin, CheckpointIO) for plugin in plugins):
            plugins.append(AtomicCheckpointIO())
        if not any(isinstance(plugin, ClusterEnvironment) for plugin in plugins):
            plugins += _as_list(ranks.cluster_environment())
        arguments |= {
            "callbacks": used,
            "plugins": plugins,
            "enable_progress_bar": has_bar,
            "enable_checkpointing": saves,
            "use_distributed_sampler": False,
            "inference_mode": False,
        }
        return Trainer(**arguments | fixed)
    except (MisconfigurationException, ImportError) as error:
        raise ValueError(f"trainer: {error}") from None


def _built(given: dict[str, Any]) -> dict[str, Any]:
    """The user's settings, checked, with any loggers and strategies built."""
    if reserved := [name for name in _RESERVED if name in given]:
        raise ValueError(f"trainer.{reserved[0]} cannot be set; use --steps or --eval-batches")
    if re.search("spawn|fork|notebook", str(given.get("strategy"))):
        raise ValueError("a strategy that forks or spawns cannot hand its results back; use ddp")
    if not given:
        return {}
    parser = Parser()
    parser.add_class_arguments(Trainer, "trainer", instantiate=False)
    built = parser.instantiate(parser.parse_object({"trainer": copy.deepcopy(given)})).trainer
    return {name: built[name] for name in given}


def _as_list(value: Any) -> list[Any]:
    if value is None:
        return []
    return list(value) if isinstance(value, list) else [value]
