"""A language model's config and tokenizer, kept in the run that trained with them."""

import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

from qat.utils import replacing
from qat_recipes.tasks import Settings, Task
from qat_recipes.tasks.language.loading import load_architecture, load_generation_config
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


def kept_task(settings: Settings, run: Path, is_on_hub: bool) -> Task:
    """The run's task, on what the run kept. Its model's weights are there to be overwritten.

    A model on the Hub is loaded if it still fits, so that an export has its other tensors and
    files. A folder that has changed may hold another model's.
    """
    others: dict[str, Any] = {"teacher": None} if hasattr(settings, "teacher") else {}
    task: Any = task_for(replace(settings, model=str(run / FOLDER), **others))
    name = settings.required("model")
    task.weights = name if is_on_hub and _has_architecture(name, task.architecture) else None
    if task.weights is None:
        print(
            f"note: {name} is not as the run found it, so the export has only the trained model "
            "and its tokenizer, and no other tensor or file of that checkpoint",
            file=sys.stderr,
        )
    return task


def _has_architecture(name: str, architecture: Any) -> bool:
    try:
        return _shape(load_architecture(name).to_dict()) == _shape(architecture.to_dict())
    except ValueError:
        return False


def _shape(config: Any) -> Any:
    """A config, less what building a model from it and saving it change."""
    if not isinstance(config, dict):
        return config
    incidental = "dtype", "transformers_version", "_name_or_path"
    return {key: _shape(value) for key, value in config.items() if key not in incidental}
