"""A language model's config and tokenizer, and LoRA's base, kept in the run that used them."""

import shutil
import sys
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from qat.model import safetensors_files
from qat.utils import replacing
from qat_recipes.run.folder import read_json, write_json
from qat_recipes.tasks import Settings, Task
from qat_recipes.tasks.fingerprints import model_digest
from qat_recipes.tasks.language.loading import load_architecture, load_generation_config
from qat_recipes.tasks.registry import BUILT_IN, task_for

FOLDER = "trained-with"
# Within that: the checkpoint that LoRA's adapters go on, and what says which one it is.
_BASE, _BASE_RECORD = "base", "base.json"
_WEIGHTS = (".safetensors", ".bin")
_OTHER_WEIGHTS = (".pt", ".pth", ".ckpt", ".gguf", ".onnx", ".onnx_data", ".h5", ".msgpack", ".ot")


def keep(task: Any, run: Path) -> None:
    """Copy them into the run, if its task is one that `kept_task` can build."""
    is_language = task.settings.recipe in BUILT_IN and hasattr(task, "architecture")
    if not is_language or task.is_tiny:
        return
    if not (run / FOLDER).exists():
        with replacing(run / FOLDER) as draft:
            task.architecture.save_pretrained(draft)
            task.tokenizer.save_pretrained(draft)
            if (config := load_generation_config(task.name)) is not None:
                config.to_json_file(draft / "generation_config.json")
    if task.has_adapters and not (run / FOLDER / _BASE_RECORD).exists():
        _keep_base(task.name, run / FOLDER)


def follow(task: Any, run: Path) -> None:
    """Have a run that resumes go on with its own base, though the Hub may have another by now."""
    if "model" not in task.settings.locations() and (base := _base(task.settings, run, True)):
        task.weights = base


def kept_task(settings: Settings, run: Path, is_on_hub: bool) -> Task:
    """The run's task, on what the run kept. Only LoRA's base is not there to be overwritten.

    A model on the Hub is loaded if it still fits, so that an export has its other tensors and
    files. A folder that has changed may hold another model's.
    """
    others: dict[str, Any] = {"teacher": None} if hasattr(settings, "teacher") else {}
    task: Any = task_for(replace(settings, model=str(run / FOLDER), **others))
    name = settings.required("model")
    task.weights = _base(settings, run, is_on_hub)
    if task.weights is None and is_on_hub and _has_architecture(name, task.architecture):
        task.weights = name
    if task.weights is None:
        print(
            f"note: {name} is not as the run found it, so the export has only the trained model "
            "and its tokenizer, and no other tensor or file of that checkpoint",
            file=sys.stderr,
        )
    return task


def _keep_base(name: str, folder: Path) -> None:
    """Once, as it is stored, since no checkpoint of the run holds it."""
    source, wanted = _folder_of(name), {path.name for path in safetensors_files(name)}
    with replacing(folder / _BASE) as draft:
        draft.mkdir()
        for file in filter(Path.is_file, source.iterdir()):
            is_spare = wanted and file.suffix in _WEIGHTS and file.name not in wanted
            if is_spare or file.suffix in _OTHER_WEIGHTS:
                continue
            # A file in the Hub's cache is never written again, so it can be shared.
            with suppress(OSError):
                if not Path(name).expanduser().is_dir():
                    (draft / file.name).hardlink_to(file.resolve())
                    continue
            shutil.copyfile(file, draft / file.name)
        record = {"revision": source.name, "digest": model_digest(str(draft))}
    write_json(folder / _BASE_RECORD, record)


def _base(settings: Settings, run: Path, is_on_hub: bool) -> str | None:
    """Where the base that a LoRA run trained on is now; None if the run kept none."""
    if (record := read_json(run / FOLDER / _BASE_RECORD)) is None:
        return None
    name, kept = settings.required("model"), run / FOLDER / _BASE
    with suppress(OSError):
        if is_on_hub and _folder_of(name).name == record.get("revision"):
            return name
    if not kept.is_dir() or model_digest(str(kept)) != record.get("digest"):
        raise ValueError(
            f"{name} is not as {run} found it, and the copy in {kept} is missing or damaged; put "
            "either back, since the run's checkpoint holds only the adapters"
        )
    return str(kept)


def _folder_of(name: str) -> Path:
    """For a model on the Hub, the cache's folder, which is named after the revision."""
    from transformers.utils import cached_file

    return Path(cached_file(str(Path(name).expanduser()), "config.json") or "").parent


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
