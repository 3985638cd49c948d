"""A run's identity: all that its result depends on. It names folders and the cells of studies."""

import re
import sys
from importlib.metadata import version
from pathlib import Path
from typing import Any

import qat
from qat_recipes.run.trainer import without_display
from qat_recipes.tasks import Task
from qat_recipes.tasks.fingerprints import code_digest, digest

# These change no score, though a control adds some. Data counts by its digest, not by its name.
_INCIDENTAL = ("out", "checkpoint_every", "diagnostics", "control", "train", "eval")
# Stored runs and cells are found by a digest of their settings in this order. Others come after.
_STORED_ORDER = (
    *("recipe", "model", "spec", "rules", "steps", "batch_size", "seq_len", "learning_rate"),
    *("warmup", "schedule", "weight_decay", "start_step", "smoothing", "teacher", "hidden_weight"),
    *("lora_rank", "image_size", "label", "dense", "features", "table_rows", "pretrain_steps"),
    *("pretrain_learning_rate", "eval_batches", "calibration_batches", "seed", "trainer"),
)


def code_of(task: Task) -> str | None:
    """A digest of the code of a user's own task, or None for a built-in one."""
    classes = [cls for cls in type(task).__mro__ if issubclass(cls, Task)]
    classes += type(task.settings).__mro__[:-1]
    own = [cls for cls in classes if not cls.__module__.startswith("qat_recipes.")]
    return code_digest(own) if own else None


def fingerprint_of(task: Task) -> dict[str, Any]:
    """Digests of the task's inputs and, for a user's own task, of its code."""
    return task.input_digests() | ({"task code": code} if (code := code_of(task)) else {})


def identity_of(settings: Any, fingerprint: dict[str, Any], train: bool) -> dict[str, Any]:
    """The settings that can change the result, and the task's fingerprint.

    Those at their declared default are left out, so that new ones can be added.
    """
    defaults = settings.declared_defaults()
    values = settings.to_dict()
    values["trainer"] = without_display(values["trainer"])
    idle = _INCIDENTAL + (() if train or settings.pretrain_steps else settings.training_only)
    names = [name for name in dict.fromkeys((*_STORED_ORDER, *sorted(values))) if name in values]
    changed = [name for name in names if name not in idle and values[name] != defaults[name]]
    return {name: values[name] for name in changed} | fingerprint


def folder_for(settings: Any, identity: dict[str, Any]) -> Path:
    """`--out`, or else a folder under runs/ that the same run finds again."""
    if settings.out:
        return Path(settings.out).expanduser()
    name = re.sub(r"[^\w.-]", "_", Path(settings.model or settings.recipe).name)
    return Path("runs") / f"{name}-{identity['command']}-{digest(identity)[:8]}"


def versions() -> dict[str, str]:
    """The versions that a result is stored with."""
    libraries = ("torch", "numba", "lightning", "torchmetrics", "transformers")
    own = {"qat": qat.__version__, "python": sys.version.split()[0]}
    return own | {name: version(name) for name in libraries}
