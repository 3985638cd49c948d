"""A run's identity: all that its result depends on. It names folders and the cells of studies."""

import re
import sys
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

import qat
from qat_recipes import ranks
from qat_recipes.run.config import HARNESS
from qat_recipes.run.folder import differences, has_outputs, read_json
from qat_recipes.run.trainer import without_display
from qat_recipes.tasks import Task
from qat_recipes.tasks.fingerprints import code_digest, digest, earlier_stamps, model_digest

# These change no score, though a control adds some. Data counts by its digest, not by its name.
_INCIDENTAL = (
    *("out", "checkpoint_every", "diagnostics", "control", "loader_workers", "train", "eval"),
    *("eval_every", "eval_prompts", *HARNESS),
    *("tensor_parallel", "activation_checkpointing", "cpu_offload"),
)
# Stored runs and cells are found by a digest of their settings in this order, less those with these
# values; others come after, less those that are None. These are not the fields' defaults, which may
# change. Never edit one. To keep stored runs, add a new setting with the value that they had.
_UNSTATED: dict[str, Any] = {
    "recipe": "finetune",
    "model": None,
    "spec": "mxfp4",
    "rules": None,
    "steps": 100,
    "batch_size": 2,
    "seq_len": 256,
    "learning_rate": 1e-4,
    "warmup": 0.1,
    "schedule": "linear",
    "weight_decay": 0.0,
    "start_step": 0,
    "smoothing": 0.0,
    "teacher": None,
    "hidden_weight": 0.0,
    "lora_rank": 16,
    "image_size": 28,
    "label": None,
    "dense": None,
    "features": None,
    "table_rows": 65536,
    "pretrain_steps": 0,
    "pretrain_learning_rate": 4e-3,
    "eval_batches": None,
    "calibration_batches": 8,
    "seed": 0,
    "trainer": {},
    "distill_weight": 0.0,
    "hidden_log1p": False,
    "gptq_tokens": 0,
    "optimizer": "adamw",
}
MODEL_FILES = "model files"


def code_of(task: Task) -> str | None:
    """A digest of the code of a user's own task, or None for a built-in one."""
    classes = [cls for cls in type(task).__mro__ if issubclass(cls, Task)]
    classes += type(task.settings).__mro__[:-1]
    own = [cls for cls in classes if not cls.__module__.startswith("qat_recipes.")]
    return code_digest(own) if own else None


def fingerprint_of(task: Task) -> dict[str, Any]:
    """Digests of the task's inputs and, for a user's own task, of its code."""
    sets = task.for_each_set()
    return ranks.on_first(lambda: _fingerprint(task, sets))


def _fingerprint(task: Task, sets: list[Task]) -> dict[str, Any]:
    digests, *others = (one.input_digests() for one in sets)
    for number, other in enumerate(others, 2):
        own = [value for name, value in other.items() if value != digests.get(name)]
        digests[f"eval set {number}"] = digest(own)
    paths = task.settings.model_paths()
    # A stamp changes when a file is only touched or copied, so a model counts by its contents.
    if digests.get(MODEL_FILES) in earlier_stamps(*paths):
        digests[MODEL_FILES] = model_digest(*paths)
    return digests | ({"task code": code} if (code := code_of(task)) else {})


def identity_of(settings: Any, fingerprint: dict[str, Any], train: bool) -> dict[str, Any]:
    """The settings that can change the result, and the task's fingerprint."""
    values = settings.to_dict()
    values["trainer"] = without_display(values["trainer"])
    idle = _INCIDENTAL + (() if train or settings.pretrain_steps else settings.training_only)
    names = [name for name in dict.fromkeys((*_UNSTATED, *sorted(values))) if name in values]
    changed = [name for name in names if name not in idle and values[name] != _UNSTATED.get(name)]
    return {name: values[name] for name in changed} | fingerprint


def spellings(settings: Any, identity: dict[str, Any]) -> list[dict[str, Any]]:
    """The identity, then the forms that format version 1, with its stamps, may have given it."""
    stamps = earlier_stamps(*settings.model_paths()) if MODEL_FILES in identity else []
    return [identity, *(identity | {MODEL_FILES: stamp} for stamp in stamps)]


def folder_for(settings: Any, identity: dict[str, Any]) -> Path:
    """`--out`, or else a folder under runs/ that the same run finds again."""
    if settings.out:
        return settings.home
    return settings.home / ranks.on_first(lambda: _folder_name(settings, identity))


def _folder_name(settings: Any, identity: dict[str, Any]) -> str:
    name = re.sub(r"[^\w.-]", "_", Path(settings.model or settings.recipe).name)
    prefix, known = f"{name}-{identity['command']}-", spellings(settings, identity)
    own = f"{prefix}{digest(identity)[:8]}"
    # A run keeps its folder's name when it is migrated, given more steps or moved to other devices.
    paths = settings.home.glob(f"{prefix}*/run.json")
    for path in sorted(paths, key=lambda path: (path.parent.name != own, path)):
        with suppress(ValueError, KeyError):
            stored = (read_json(path) or {})["identity"]
            if any(not differences(stored, spelling) for spelling in known):
                return path.parent.name
    return own


def is_begun(settings: Any, identity: dict[str, Any]) -> bool:
    """Whether the run's folder holds work that was done in the precision that it names, if any."""
    folder = folder_for(settings, identity)
    stored = ranks.on_first(
        lambda: read_json(folder / "run.json", "identity") if has_outputs(folder) else None
    )
    if stored is None:
        return False
    then, now = (known.get("trainer") for known in (stored["identity"], identity))
    return _precision_in(then) == _precision_in(now)


def _precision_in(trainer: Any) -> Any:
    return trainer.get("precision") if isinstance(trainer, dict) else None


def versions() -> dict[str, str]:
    """The versions that a result is stored with."""
    libraries = ("torch", "llvmlite", "lightning", "torchmetrics", "transformers")
    own = {"qat": qat.__version__, "python": sys.version.split()[0]}
    return own | {name: version(name) for name in libraries}
