"""Having the float model write its training text: once, and only as much as is needed."""

import math
import time
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout

from qat_recipes.run.folder import is_main_process, say
from qat_recipes.run.runner import Runner
from qat_recipes.tasks.fingerprints import digest
from qat_recipes.tasks.language.generated import GeneratedRows, samples_in, top_up

_PATIENCE = 600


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
        return task.generate(start, count, runner.device, _dtype(settings))

    if samples_in(path) < samples:
        path.parent.mkdir(parents=True, exist_ok=True)
        lock = FileLock(path.with_name(f".{path.name}.lock"))
        if is_main_process():
            with lock:  # a study's other workers may need the same text
                top_up(path, samples, write)
        else:
            _wait_for(path, samples, lock)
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


def _wait_for(path: Path, samples: int, lock: FileLock) -> None:
    """For the other ranks, which torchrun starts at once. The first holds `lock` as it writes."""
    deadline = time.monotonic() + _PATIENCE
    while samples_in(path) < samples:
        try:
            with lock.acquire(blocking=False):
                if time.monotonic() > deadline:
                    raise ValueError(
                        f"the first rank has not written {path}; is its folder shared?"
                    )
        except Timeout:
            deadline = time.monotonic() + _PATIENCE
        time.sleep(1)
