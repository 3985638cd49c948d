"""A language model's config and tokenizer, kept in the run that trained with them."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from qat.utils import replacing
from qat_recipes.tasks import Settings, Task
from qat_recipes.tasks.registry import BUILT_IN, task_for

FOLDER = "trained-with"


def keep(task: Any, run: Path) -> None:
    """Copy them into the run, if its task is one that `kept_task` can build."""
    from transformers import GenerationConfig

    is_language = task.settings.recipe in BUILT_IN and hasattr(task, "architecture")
    if not is_language or task.is_tiny or (run / FOLDER).exists():
        return
    with replacing(run / FOLDER) as draft:
        task.architecture.save_pretrained(draft)
        task.tokenizer.save_pretrained(draft)
        with suppress(OSError):  # a model need not have one
            config = GenerationConfig.from_pretrained(Path(task.name).expanduser())
            config.to_json_file(draft / "generation_config.json")


def kept_task(settings: Settings, run: Path) -> Task:
    """The run's task, on what the run kept. Its model has random weights, for a checkpoint's."""
    from transformers import GenerationConfig

    folder = run / FOLDER
    others: dict[str, Any] = {"teacher": None} if hasattr(settings, "teacher") else {}
    task: Any = task_for(replace(settings, model=str(folder), **others))
    task.is_tiny, build = True, task.random_model  # so that it reads no weights

    def random_model() -> Any:
        model = build()
        if (folder / "generation_config.json").exists():
            model.generation_config = GenerationConfig.from_pretrained(folder)
        return model

    task.random_model = random_model
    return task
