"""Runs of the first release, whose default rules converted other layers than today's do."""

import dataclasses
import glob
from pathlib import Path
from typing import Any

import qat
from qat.lightning import QATCallback
from qat_recipes.run.integrity import load_data
from qat_recipes.run.module import TaskModule
from qat_recipes.tasks import Settings, Task


def callback_in(checkpoint: Path) -> QATCallback | None:
    """The callback that saved a checkpoint, if it followed the earlier defaults."""
    path = checkpoint / "meta.pt" if checkpoint.is_dir() else checkpoint
    states = load_data(path).get("callbacks", {})
    state = next((x for key, x in states.items() if key.startswith("QATCallback")), None)
    return None if state is None or "defaults" in state else QATCallback.from_state(state)


def settings_of(task: Task) -> Settings:
    """The task's settings, with rules for the layers that those defaults treated otherwise."""
    settings, model = task.settings, task.skeleton()
    spec, rules = settings.quantization()
    state = QATCallback(
        spec, rules, target="model", attention=settings.attention_spec()
    ).state_dict()
    del state["defaults"]
    QATCallback.from_state(state).convert(TaskModule(task, model))
    for part in task.idle_parts(model):
        qat.restore(part)
    then, now = _specs(model), _specs(settings.prepare(model))
    changed = {glob.escape(name): then.get(name) for name in then.keys() ^ now.keys()}
    return dataclasses.replace(settings, rules=changed | settings.to_dict()["rules"])


def _specs(model: Any) -> dict[str, Any]:
    return {name: layer.spec.to_dict() for name, layer in qat.quantized_layers(model).items()}
