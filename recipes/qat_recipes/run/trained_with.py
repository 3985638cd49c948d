"""A language model's config and tokenizer, kept in the run that trained with them."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from qat.utils import replacing
from qat_recipes.tasks import Settings, Task
from qat_recipes.tasks.language.loading import load_generation_config
from qat_recipes.tasks.registry import BUILT_IN, task_for

FOLDER = "trained-with"


def keep(task: Any, run: Path) -> None:
    """Copy them into the run, if its task is one that `kept_task` can build."""
    is_language = task.settings.recipe in BUILT_IN and hasattr(task, "architecture")
    if not is_language or task.is_tiny or (run / FOLDER).exists():
        return
    with replacing(run / FOLDER) as draft:
        task.architecture.save_pretrained(draft)
        task.tokenizer.save_pretrained(draft)
        if (config := load_generation_config(task.name)) is not None:
            config.to_json_file(draft / "generation_config.json")


def kept_task(settings: Settings, run: Path) -> Task:
    """The run's task, on what the run kept. Its model has random weights, for a checkpoint's."""
    others: dict[str, Any] = {"teacher": None} if hasattr(settings, "teacher") else {}
    task: Any = task_for(replace(settings, model=str(run / FOLDER), **others))
    task.reads_weights = False
    return task
