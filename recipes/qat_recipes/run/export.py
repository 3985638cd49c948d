"""`qat export`: write a run's trained model, or a direct cast, in a format that ships."""

import math
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

import qat
from qat.exporting import check_destination
from qat_recipes.run.checkpoints import newest_checkpoint
from qat_recipes.run.config import resolve
from qat_recipes.run.folder import differences, read_json
from qat_recipes.run.identity import code_of, fingerprint_of
from qat_recipes.run.module import TaskModule
from qat_recipes.run.runner import Runner
from qat_recipes.run.trainer import without_display
from qat_recipes.tasks import Settings
from qat_recipes.tasks.registry import task_for

_PLACEMENT = ("accelerator", "devices", "num_nodes", "strategy", "sync_batchnorm", "callbacks")


def export_run(run: Path, out: Path, format: str) -> None:
    """Export the model that a finished `qat train` or `qat eval` last scored."""
    check_destination(out, format)
    stored = read_json(run / "run.json") or {"identity": {}}
    command = stored["identity"].get("command")
    if command not in ("train", "eval") or not (run / "result.json").exists():
        raise ValueError(f"{run} does not hold a finished run of qat train or qat eval")
    settings = resolve(stored["config"], stored["locations"])
    # The export is made on one device, wherever the run was.
    trainer = {k: v for k, v in without_display(settings.trainer).items() if k not in _PLACEMENT}
    runner = Runner(task_for(replace(settings, diagnostics=None, trainer=trainer)))
    if command == "eval":
        now = fingerprint_of(runner.task)
        if changed := differences({name: stored["identity"].get(name) for name in now}, now):
            raise ValueError(f"the {changed[0]} changed after {run} was scored; run qat eval again")
        _export(_direct_cast(runner, run), out, format)
        return
    checkpoint = newest_checkpoint(run / "checkpoints")
    if checkpoint is None:
        raise ValueError(f"{run} has no checkpoint left to export")
    module = runner.in_precision(runner.build())
    settings.prepare(module.model)
    try:
        module.load_state_dict(_read_state(checkpoint))
    except RuntimeError as error:
        raise ValueError(
            f"{checkpoint} does not fit the model that is built now: {error}"
        ) from None
    if stored["identity"].get("task code") != code_of(runner.task):
        _check_score(runner, module, run)
    _export(module, out, format)


def export_direct_cast(settings: Settings, out: Path, format: str) -> None:
    """Export the model that the settings name, cast with no training."""
    check_destination(out, format)
    _export(_direct_cast(Runner(task_for(settings)), None), out, format)


def _check_score(runner: Runner, module: TaskModule, run: Path) -> None:
    """Edited code may build another model from the same weights, which its loss then shows."""
    then, now = (read_json(run / "result.json") or {})["loss"]["qat"], runner.score(module).loss
    if not math.isclose(now, then, rel_tol=0.01):  # other hardware rounds a little differently
        raise ValueError(
            f"the task's code has changed since {run} was trained, and the model's held-out loss "
            f"is now {now:.4f} where it was {then:.4f}; export with the code that it trained with"
        )


def _direct_cast(runner: Runner, run: Path | None) -> TaskModule:
    module = runner.in_precision(runner.start(run))
    runner.cast_directly(module)
    return module


def _export(module: TaskModule, out: Path, format: str) -> None:
    task = module.task
    qat.export(task.model_to_export(module.model), out, format, tokenizer=task.tokenizer)


def _read_state(checkpoint: Path) -> dict[str, Any]:
    if not checkpoint.is_dir():
        return torch.load(checkpoint, "cpu", weights_only=True, mmap=True)["state_dict"]
    with tempfile.TemporaryDirectory() as folder:
        dcp_to_torch_save(checkpoint, Path(folder) / "whole.ckpt")
        return torch.load(Path(folder) / "whole.ckpt", "cpu", weights_only=True)["state_dict"]
