"""Training a run's model further, or again once its checkpoint is gone."""

import os
import shutil
from pathlib import Path
from typing import Any

from qat.utils import remove, replacing
from qat_recipes import ranks
from qat_recipes.run.checkpoints import newest_checkpoint, saved_steps
from qat_recipes.run.folder import differences, read_json, write_json
from qat_recipes.tasks import Settings

_CONTROL = ("control", "control_cast")


def continued_from(folder: Path) -> list[int]:
    """The lengths at which the run had finished, before it was given more steps."""
    return ranks.on_first(lambda: (read_json(folder / "run.json") or {}).get("continued_from", []))


def extend(folder: Path, settings: Settings, spellings: list[dict[str, Any]]) -> Path | None:
    """If `folder` holds this run, finished in fewer steps, reopen it and return a copy of that."""
    stored = read_json(folder / "run.json", "identity", "config")
    if stored is None or all(differences(stored["identity"], s) != ["steps"] for s in spellings):
        return None
    steps = stored["config"]["steps"]
    kept = folder / f"steps-{steps}"
    # The copy has the result if an earlier attempt was killed halfway through this function.
    result = read_json(folder / "result.json", "loss") or read_json(kept / "result.json", "loss")
    if result is None or steps > settings.steps or steps not in saved_steps(folder / "checkpoints"):
        return None
    has_control = "control" in result["loss"]
    if settings.control and not has_control:
        raise ValueError(
            f"{folder} has no control to continue; first add --control with --steps {steps}"
        )
    newest_checkpoint(folder / "checkpoints")
    if (folder / "result.json").exists():
        with replacing(kept) as draft:
            draft.mkdir()
            for name in ("run.json", "scores.json", "result.json"):
                if (folder / name).exists():
                    shutil.copy(folder / name, draft)
            for name in ("checkpoints", "control", "pretraining", "trained-with"):
                if (folder / name).exists():
                    shutil.copytree(folder / name, draft / name, copy_function=_link_or_copy)
    _forget(folder, "qat", *_CONTROL)
    if not settings.control:
        remove(folder / "control")
    began_on = {"trainer": stored["config"].get("trainer")}  # which may give the size of a step
    stored |= {"identity": spellings[0], "config": settings.to_dict() | began_on}
    write_json(folder / "run.json", stored | {"continued_from": [*continued_from(folder), steps]})
    return kept


def reopen_if_lost(folder: Path, settings: Settings) -> bool:
    """Drop the score of a model that is no longer there to export; say if there was one."""
    saved, lengths = saved_steps(folder / "checkpoints"), continued_from(folder)
    if lost := _is_lost(folder, settings):
        _forget(folder, "qat")
    if lengths and not saved:  # it starts over on one schedule, and so must its control
        _forget(folder, *_CONTROL)
        remove(folder / "control")
        stored = read_json(folder / "run.json") or {}
        write_json(folder / "run.json", stored | {"continued_from": []})
    elif lengths and settings.control and not saved_steps(folder / "control"):
        raise ValueError(
            f"{folder} was continued from step {lengths[-1]} with no control, so a new one would "
            "not have the same training; use another --out"
        )
    return lost


def keep_step(folder: Path, settings: Settings, batches: int) -> int:
    """The batches in a step of the run in `folder`, where its devices would now take `batches`.

    It keeps those that it began with, unless it has no training or result to go on from.
    """
    stored = read_json(folder / "run.json", "config") or {"config": {}}
    then = stored.get("batches_in_step") or _batches_of_first_release(stored, settings, batches)
    if then == batches:
        return batches
    is_trained = any(saved_steps(folder / x) for x in ("checkpoints", "control", "pretraining"))
    if is_trained or (folder / "result.json").exists():
        return then
    _forget(folder, "direct_cast")  # which was calibrated on whole steps
    config = {"config": settings.to_dict(), "batches_in_step": batches}
    write_json(folder / "run.json", stored | config)
    return batches


def _batches_of_first_release(stored: dict[str, Any], settings: Settings, batches: int) -> int:
    trainer = stored["config"].get("trainer") or {}
    devices = trainer.get("devices", 1)
    count = len(devices) if isinstance(devices, list) else devices
    if str(count).isdecimal():
        return int(count) * trainer.get("num_nodes", 1) * trainer.get("accumulate_grad_batches", 1)
    if devices != settings.trainer.get("devices"):
        raise ValueError(
            f"an earlier release began this run with trainer.devices {devices}, and did not store "
            "how many that was; resume it with the same"
        )
    return batches


def _is_lost(folder: Path, settings: Settings) -> bool:
    scored = "qat" in (read_json(folder / "scores.json") or {}) or (folder / "result.json").exists()
    return scored and settings.steps not in saved_steps(folder / "checkpoints")


def _forget(folder: Path, *stages: str) -> None:
    remove(folder / "result.json")
    scores = read_json(folder / "scores.json") or {}
    if scores.keys() & stages:
        write_json(folder / "scores.json", {k: v for k, v in scores.items() if k not in stages})


def _link_or_copy(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:
        shutil.copy2(source, target)
