"""Running a recipe under Lightning: scoring it, and fitting it with checkpoints."""

import dataclasses
import logging
import warnings
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.strategies import ModelParallelStrategy
from lightning.pytorch.strategies.launchers import _MultiProcessingLauncher
from lightning.pytorch.utilities import move_data_to_device
from lightning.pytorch.utilities.exceptions import MisconfigurationException

import qat
from qat._utils.seeding import seeded
from qat.layers.base import quantized_layers
from qat_recipes.run.arguments import Parser
from qat_recipes.run.checkpoints import Checkpoints, newest_checkpoint
from qat_recipes.run.data import TrainingBatches
from qat_recipes.run.progress import StageBar
from qat_recipes.tasks.base import Recipe, Score, Task
from qat_recipes.tasks.settings import RunConfig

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


def quieten() -> None:
    """Drop Lightning's banners, tips and advice on loaders, which it repeats for every trainer."""
    for name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    for message in (
        ".*no `val_dataloader`",
        ".*module.s. in eval mode",
        ".*LeafSpec",
        ".*logging interval",
    ):
        warnings.filterwarnings("ignore", message)


def trainer_arguments(config: RunConfig) -> dict[str, Any]:
    """The user's Trainer settings, checked, with any loggers and strategies built."""
    if reserved := [name for name in _RESERVED if name in config.trainer]:
        raise ValueError(f"trainer.{reserved[0]} cannot be set; use --steps or --eval-batches")
    if not config.trainer:
        return {}
    parser = Parser()
    parser.add_class_arguments(Trainer, "trainer", instantiate=False)
    built = parser.instantiate(parser.parse_object({"trainer": config.trainer})).trainer
    return {name: built[name] for name in config.trainer}


def make_trainer(
    config: RunConfig, label: str | None, *callbacks: Callback, **fixed: Any
) -> Trainer:
    """A trainer on one device unless told otherwise, with a progress bar if it has a `label`."""
    settings: dict[str, Any] = {"devices": 1, "logger": False, "enable_model_summary": False}
    settings |= trainer_arguments(config)
    if str(settings.get("strategy")).startswith("fsdp"):
        settings["strategy"] = _sharded_strategy(settings)
    given = settings.pop("callbacks", None) or []
    shown = settings.pop("enable_progress_bar", True) is not False and label is not None
    return Trainer(
        **(settings | fixed),
        callbacks=[
            *callbacks,
            *(given if isinstance(given, list) else [given]),
            *([StageBar(str(label))] if shown else []),
        ],
        enable_progress_bar=shown,
        enable_checkpointing=any(isinstance(callback, Checkpoint) for callback in callbacks),
        use_distributed_sampler=False,
        inference_mode=False,
    )


def _sharded_strategy(settings: dict[str, Any]) -> ModelParallelStrategy:
    if settings["strategy"] != "fsdp2":
        raise ValueError(
            f"trainer.strategy for sharding must be fsdp2; got {settings['strategy']!r}"
        )
    placement = {
        name: settings[name] for name in ("accelerator", "devices", "num_nodes") if name in settings
    }
    trainer = Trainer(**placement, logger=False)
    return ModelParallelStrategy(trainer.num_devices * trainer.num_nodes, tensor_parallel_size=1)


def check_trainer(config: RunConfig) -> int:
    """The number of processes that the settings ask for."""
    try:
        trainer = make_trainer(config, None)
    except (MisconfigurationException, ImportError) as error:
        raise ValueError(f"trainer: {error}") from None
    if isinstance(trainer.strategy.launcher, _MultiProcessingLauncher):
        raise ValueError("a strategy that forks or spawns cannot hand its results back; use ddp")
    processes = trainer.num_devices * trainer.num_nodes
    if processes > 1 and config.pretrain_steps:
        raise ValueError(
            "pretrain_steps needs one device; on several, use start_step and --pretrain-steps 0"
        )
    return processes


def start(task: Task, config: RunConfig, folder: Path | None = None) -> Recipe:
    """The float module that a run starts from, the same at every call with the same settings."""

    def build(settings: RunConfig) -> Recipe:
        with seeded(torch.device("cpu"), config.seed):
            return task.build(settings)

    module = build(config)
    if config.pretrain_steps:
        config.required("train")
        stage = {"steps": config.pretrain_steps, "learning_rate": config.pretrain_learning_rate}
        plain = {
            "spec": None,
            "rules": None,
            "start_step": 0,
            "smoothing": 0,
            "pretrain_steps": 0,
            "diagnostics": None,
        }
        settings = dataclasses.replace(config, **stage, **plain)  # type: ignore[arg-type]
        if repr(settings) not in task.pretrained:
            first = build(settings)
            fit(task, first, False, folder and folder / "pretraining", "pretraining")
            task.pretrained[repr(settings)] = first.model.state_dict()
        module.model.load_state_dict(task.pretrained[repr(settings)])
    return module


def score(task: Task, module: Recipe, label: str | None = None) -> Score:
    """The module's result on the held-out data, as it stands."""
    trainer = make_trainer(module.config, label, logger=False)
    trainer.validate(module, _RankedEvaluation(trainer, task), verbose=False)
    assert module.score is not None
    return module.score


def cast_directly(task: Task, module: Recipe) -> None:
    """Prepare the module's model, and calibrate any stored amax."""
    qat.prepare(module.model, *module.config.quantization())
    if any(layer.amax_buffers for layer in quantized_layers(module.model).values()):
        module.to(make_trainer(module.config, None).strategy.root_device)
        with seeded(module.device, module.config.seed):
            qat.calibrate(module.model, task.calibration_batches(module.config), module.predict)


def fit(
    task: Task, module: Recipe, quantized: bool, folder: Path | None, label: str | None = None
) -> None:
    """Train the module, from the newest checkpoint in `folder` if there is one."""
    config, callbacks = module.config, list[Callback]()
    spec, rules = config.quantization()
    if quantized:
        callbacks.append(qat.lightning.QATCallback(spec, rules, config.start_step, "model"))
    if quantized and config.diagnostics:
        callbacks.append(qat.lightning.CastDiagnostics(config.diagnostics))
    if folder is not None:
        callbacks.append(
            Checkpoints(folder, config.checkpoint_every or min(max(config.steps // 5, 10), 500))
        )
    trainer = make_trainer(config, label, *callbacks, max_steps=config.steps, limit_val_batches=0)
    if quantized and any(s is not None and s.input is not None for s in (spec, *rules.values())):
        device = trainer.strategy.root_device
        module.to(device).before_training(
            move_data_to_device(task.calibration_batches(module.config), device)
        )
    assert task.training is not None
    count = config.steps * trainer.accumulate_grad_batches
    # After pretraining, the data goes on from a new shuffle and does not repeat its start.
    order = config.seed + 2**32 * config.pretrain_steps
    batches = _RankedBatches(trainer, task.training, config.batch_size, count, order)
    resumed = None if folder is None else newest_checkpoint(folder)
    trainer.fit(module, batches, ckpt_path=resumed, weights_only=True)


class _RankedBatches(TrainingBatches):
    """A trainer knows its rank only once it has started."""

    def __init__(self, trainer: Trainer, *args: Any) -> None:
        super().__init__(*args)
        self.trainer = trainer

    def __iter__(self) -> Any:
        self.rank, self.ranks = self.trainer.global_rank, self.trainer.world_size
        return super().__iter__()


class _RankedEvaluation:
    """The same for the held-out batches."""

    def __init__(self, trainer: Trainer, task: Task) -> None:
        self.trainer, self.task = trainer, task

    def __len__(self) -> int:
        return len(self.task.evaluation_batches(0, self.trainer.world_size))

    def __iter__(self) -> Any:
        return iter(self.task.evaluation_batches(self.trainer.global_rank, self.trainer.world_size))
