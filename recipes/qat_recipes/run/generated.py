"""Having the float model write its training text: once, and only as much as is needed."""

import dataclasses
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock

from qat_recipes import ranks
from qat_recipes.ranks.files import await_file
from qat_recipes.run.folder import say
from qat_recipes.run.runner import Runner
from qat_recipes.tasks.fingerprints import digest
from qat_recipes.tasks.language.generated import GeneratedRows, samples_in, top_up


def provide(runner: Runner, path: Path, samples: int | None = None) -> None:
    """Give the runner's task its text from `path`: `samples`, or as much as it is to train on."""
    task: Any = runner.task
    settings = task.settings
    if samples is None:
        if not (share := settings.share_to_generate()):
            return
        steps = max(settings.steps, settings.calibration_batches)
        samples = math.ceil(steps * settings.batch_size * runner.batches_in_step * share)

    def write(start: int, count: int) -> list[Any]:
        return _writer(task).generate(start, count, runner.device, _dtype(settings))

    def store(records: Callable[[int, int], list[Any]]) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_name(f".{path.name}.lock")):  # a study's workers share the text
            top_up(path, samples, records)

    if (stored := ranks.on_first(lambda: samples_in(path))) < samples:
        if task.shard is not None and ranks.are_several():  # each holds a part of the writer
            written = write(stored, samples - stored)
            ranks.on_first(lambda: store(lambda *_: written))
        else:
            ranks.on_first(lambda: store(write))
    await_file(path)
    task.generated_data = GeneratedRows(path, task.tokenizer, settings.seq_len)
    say(f"{path}: {task.generated_data.describe()}")


def path_in_study(folder: Path, settings: Any, fingerprint: dict[str, Any]) -> Path:
    """A file for all the cells that would write the same text."""
    names = ("model", "teacher", "seq_len", "chat_share", "seed")
    known = [getattr(settings, name, None) for name in names]
    known += [_dtype(settings), fingerprint.get("model files"), fingerprint.get("task code")]
    return folder / "generated" / f"seed-{settings.seed}-{digest(known)[:12]}.jsonl"


def _dtype(settings: Any) -> torch.dtype:
    return torch.bfloat16 if "bf16" in str(settings.trainer.get("precision")) else torch.float32


def _writer(task: Any) -> Any:
    """The task, with any sharding set to keep a model on the devices, in the dtype that writes."""
    if task.shard is None:
        return task
    task.shard.join()
    writer, settings = task.with_settings(task.settings), task.settings
    on_devices = dataclasses.replace(settings, cpu_offload=False)
    writer.shard = dataclasses.replace(task.shard, settings=on_devices, dtype=_dtype(settings))
    return writer
