"""`qat export`: write a run's trained model, or a direct cast, in a format that ships."""

import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

import qat
from qat.exporting import FORMATS
from qat.exporting.folder import others_files
from qat_kernels.checks import one_of
from qat_recipes.run import trainer as training
from qat_recipes.run.checkpoints import newest_checkpoint
from qat_recipes.run.folder import differences, read_json
from qat_recipes.tasks.base import Recipe, Task, merged
from qat_recipes.tasks.registry import task_for
from qat_recipes.tasks.settings import RunConfig

_PLACEMENT = ("accelerator", "devices", "num_nodes", "strategy", "sync_batchnorm", "callbacks")


def export_run(run: Path, out: Path, format: str) -> None:
    """The model that a finished `qat train` or `qat eval` last scored."""
    format, record = _checked(out, format), read_json(run / "run.json") or {"identity": {}}
    command = record["identity"].get("command")
    if command not in ("train", "eval") or not (run / "result.json").exists():
        raise ValueError(f"{run} does not hold a finished run of qat train or qat eval")
    config = RunConfig.resolve(record["config"], record["locations"])
    # The export is made on one device, wherever the run was.
    kept = training.without_display(config.trainer).items()
    config = replace(
        config, diagnostics=None, trainer={k: v for k, v in kept if k not in _PLACEMENT}
    )
    task = task_for(config, with_data=command == "eval")
    if command == "eval":
        recorded = {name: record["identity"].get(name) for name in task.identity}
        if changed := differences(recorded, task.identity):
            raise ValueError(f"the {changed[0]} changed after {run} was scored; run qat eval again")
        _export(task, _direct_cast(task, config, run), out, format)
        return
    checkpoint = newest_checkpoint(run / "checkpoints")
    if checkpoint is None:
        raise ValueError(f"{run} has no checkpoint left to export")
    module = _in_precision(task.build(config))
    qat.prepare(module.model, *config.quantization())
    module.load_state_dict(_read_state(checkpoint))
    _export(task, module, out, format)


def export_direct_cast(config: RunConfig, out: Path, format: str) -> None:
    format, data = _checked(out, format), config.eval or config.train
    task = task_for(replace(config, eval=data), with_data=bool(data))
    _export(task, _direct_cast(task, config, None), out, format)


def _direct_cast(task: Task, config: RunConfig, run: Path | None) -> Recipe:
    module = _in_precision(training.start(task, config, run))
    training.cast_directly(task, module)
    return module


def _in_precision(module: Recipe) -> Recipe:
    training.make_trainer(module.config, None).precision_plugin.convert_module(module)
    return module


def _export(task: Task, module: Recipe, out: Path, format: str) -> None:
    qat.export(merged(module.model), out, format, tokenizer=task.tokenizer)


def _checked(out: Path, format: str) -> str:
    others_files(out)
    return one_of("format", format, FORMATS)


def _read_state(checkpoint: Path) -> dict[str, Any]:
    if not checkpoint.is_dir():
        return torch.load(checkpoint, "cpu", weights_only=True, mmap=True)["state_dict"]
    with tempfile.TemporaryDirectory() as folder:
        dcp_to_torch_save(checkpoint, Path(folder) / "whole.ckpt")
        return torch.load(Path(folder) / "whole.ckpt", "cpu", weights_only=True)["state_dict"]
