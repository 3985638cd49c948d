"""Finding out, before any work, whether a run's model can be served."""

from torch import nn

from qat.exporting import RUNTIMES, check_exportable
from qat.model import pretrained_models
from qat_recipes.tasks import Task


def check_runtime(task: Task, format: str | None = None) -> None:
    """Raise ValueError if the model cannot be exported in `format`, or for the task's runtime."""
    settings = task.settings
    if settings.runtime is not None or format is not None:
        model = task.model_to_export(settings.prepare(task.skeleton()))
        check_exportable(model, format, runtime=settings.runtime, tokenizer=task.tokenizer)


def export_note(task: Task, model: nn.Module) -> str | None:
    """Why the default export would refuse a Hugging Face model, and what would take it.

    `model` is what the task's `model_to_export` gave.
    """
    if not pretrained_models(model):
        return None
    if (refusal := _refusal(task, model, None)) is None:
        return None
    able = [f"--runtime {x}" for x in RUNTIMES if _refusal(task, model, x) is None]
    return f"{refusal}. qat export can write it with {' or '.join([*able, '--format packed'])}"


def _refusal(task: Task, model: nn.Module, runtime: str | None) -> str | None:
    try:
        check_exportable(model, runtime=runtime, tokenizer=task.tokenizer)
    except (ValueError, ImportError) as error:
        return str(error)
    return None
