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
from qat_recipes import training
from qat_recipes.config import RunConfig
from qat_recipes.folders import read_json
from qat_recipes.recipe import merged
from qat_recipes.tasks import task_for


def export_run(run: Path, out: Path, format: str) -> None:
    """The model that a finished `qat train` or `qat eval` last scored."""
    record = read_json(run / "run.json")
    if record is None or not (run / "result.json").exists():
        raise ValueError(f"{run} does not hold a finished run of qat train or qat eval")
    config = RunConfig.resolve(record["config"], record["locations"])
    # The export is made on one device, wherever the run was.
    config = replace(config, trainer={})
    if record["identity"]["command"] == "eval":
        export_direct_cast(config, out, format)
        return
    format = _checked(out, format)
    checkpoint = training.newest_checkpoint(run / "checkpoints")
    if checkpoint is None:
        raise ValueError(f"{run} has no checkpoint left to export")
    task = task_for(config, with_data=False)
    module = task.build(config)
    qat.prepare(module.model, *config.quantization())
    state = _read_state(checkpoint)
    if "true" in str(record["config"]["trainer"].get("precision")):
        module.to(next(x.dtype for name, x in state.items() if name.endswith("weight")))
    module.load_state_dict(state)
    qat.export(merged(module.model), out, format, tokenizer=task.tokenizer)


def export_direct_cast(config: RunConfig, out: Path, format: str) -> None:
    format = _checked(out, format)
    task = task_for(
        replace(config, eval=config.eval or config.train),
        with_data=bool(config.train or config.eval),
    )
    module = training.start(task, config)
    training.cast_directly(task, module)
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
