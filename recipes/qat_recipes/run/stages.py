"""`qat train` and `qat eval`: score the float model and its direct cast, train, and score again."""

import dataclasses
import math
import re
import sys
import time
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

import qat
from qat.exporting.schemes import layer_schemes
from qat_recipes.run import trainer as training
from qat_recipes.run.folder import claimed, digest, is_main_process, read_json, write_json
from qat_recipes.tasks.base import Score, Task, merged
from qat_recipes.tasks.registry import task_for
from qat_recipes.tasks.settings import TRAINING_SETTINGS, RunConfig

# These change no score, though a control adds some. Data counts by its digest, not by its name.
_INCIDENTAL = ("out", "checkpoint_every", "diagnostics", "control", "train", "eval")


def run(config: RunConfig, train: bool) -> tuple[dict[str, Any], Path]:
    """The run's result and its folder. An unfinished run resumes, and a finished one stands."""
    started, settings = time.monotonic(), config.to_dict()
    training.check_trainer(config)
    if train:
        config.required("train")
    if config.recipe == "distill" and config.control and not config.teacher:
        raise ValueError("a model distilled from itself is its own control; leave out --control")
    task = task_for(config)
    identity = {"command": "train" if train else "eval", **identity_of(task, config, train)}
    folder = folder_for(config, identity)

    _check_conversion(task, config)
    with claimed(folder, identity, {"config": settings, "locations": config.locations()}):
        result = read_json(folder / "result.json")
        if result is not None and ("control" in result["loss"] or not (train and config.control)):
            _say(f"{folder} holds this run, finished; here is its result")
            return result, folder
        scores = _Scores(folder / "scores.json")
        _score_before(task, scores, folder)
        if train:
            _score_after(task, scores, folder)
        result = {
            "config": settings | {"out": str(folder)},
            "versions": versions(),
            "seed": config.seed,
            **summarise(
                task.metric, scores.done, config.recipe == "distill" and not config.teacher
            ),
            "seconds": round(time.monotonic() - started, 1),
        }
        if is_main_process():
            write_json(folder / "result.json", result)
    return result, folder


def identity_of(task: Task, config: RunConfig, train: bool) -> dict[str, Any]:
    """All that a run's result depends on. Defaults are left out, so that new ones can be added."""
    defaults, settings = dataclasses.asdict(RunConfig()), config.to_dict()
    settings["trainer"] = training.without_display(config.trainer)
    changed = {name: value for name, value in settings.items() if value != defaults[name]}
    idle = _INCIDENTAL + (() if train or config.pretrain_steps else TRAINING_SETTINGS)
    return {name: value for name, value in changed.items() if name not in idle} | task.identity


def summarise(metric: str, scores: dict[str, Score], distilled: bool) -> dict[str, Any]:
    """Each figure by stage, and the share of the direct cast's loss that training won back."""
    names = dict.fromkeys([metric, *scores["float"].metrics])
    figures: dict[str, Any] = {
        name: {stage: s.metrics[name] for stage, s in scores.items()} for name in names
    }
    loss = figures["loss"] = {stage: score.loss for stage, score in scores.items()}
    if "control" in scores:
        figures["recovery"] = recovery(loss["control"], loss["control_cast"], loss["qat"])
    elif "qat" in scores and distilled:
        # Matching the float model teaches nothing else, so that model is its own control.
        figures["recovery"] = recovery(loss["float"], loss["direct_cast"], loss["qat"])
    return {"metric": metric, **figures}


def recovery(in_float: float, direct_cast: float, trained: float) -> float | None:
    """None where the cast lost nothing to win back."""
    share = (
        (direct_cast - trained) / (direct_cast - in_float) if direct_cast > in_float else math.nan
    )
    return share if math.isfinite(share) else None


def versions() -> dict[str, str]:
    libraries = ("torch", "numba", "lightning", "torchmetrics", "transformers")
    return {
        "qat": qat.__version__,
        "python": sys.version.split()[0],
        **{n: version(n) for n in libraries},
    }


class _Scores:
    """Each stage's score, stored as soon as it is known."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.done = {stage: Score(**values) for stage, values in (read_json(path) or {}).items()}

    def lacks(self, *stages: str) -> bool:
        return not self.done.keys() >= set(stages)

    def fill(self, stage: str, measure: Callable[[], Score]) -> None:
        if self.lacks(stage):
            self.done[stage] = measure()
            if is_main_process():
                write_json(
                    self.path, {name: dataclasses.asdict(s) for name, s in self.done.items()}
                )


def _check_conversion(task: Task, config: RunConfig) -> None:
    """Fail on a bad rule or layer before anything is written, on a model that holds no memory."""
    with torch.device("meta"):
        model = task.skeleton(config)
    qat.prepare(model, *config.quantization())
    summary = qat.summary(model)
    if all(row.reason for row in summary.rows):
        raise ValueError("the spec and the rules cast nothing, so every layer would stay in float")
    _say(summary.splitlines()[-1])
    left = [
        row for row in summary.rows if row.reason and row.has_matrix and "adapter" not in row.reason
    ]
    for reason in dict.fromkeys(row.reason for row in left):
        names = [row.name for row in left if row.reason == reason]
        more = f" and {len(names) - 3} more" if names[3:] else ""
        _say(f"  float: {', '.join(names[:3])}{more} ({reason})")
    try:
        if task.tokenizer is not None:
            layer_schemes(merged(model))
    except ValueError as error:
        _say(f"note: {error}")


def _score_before(task: Task, scores: _Scores, folder: Path) -> None:
    if scores.lacks("float", "direct_cast"):
        module = training.start(task, task.config, folder)
        scores.fill("float", lambda: training.score(task, module, "float"))
        training.cast_directly(task, module)
        scores.fill("direct_cast", lambda: training.score(task, module, "direct cast"))


def _score_after(task: Task, scores: _Scores, folder: Path) -> None:
    if scores.lacks("qat"):
        module = training.start(task, task.config, folder)
        training.fit(task, module, True, folder / "checkpoints", "QAT")
        scores.fill("qat", lambda: training.score(task, module, "after QAT"))
    if task.config.control and scores.lacks("control", "control_cast"):
        module = training.start(task, task.config, folder)
        training.fit(task, module, False, folder / "control", "float control")
        scores.fill("control", lambda: training.score(task, module, "after control"))
        training.cast_directly(task, module)
        scores.fill("control_cast", lambda: training.score(task, module, "control, cast"))


def folder_for(config: RunConfig, identity: dict[str, Any]) -> Path:
    if config.out:
        return Path(config.out).expanduser()
    name = re.sub(r"[^\w.-]", "_", Path(config.model or config.recipe).name)
    return Path("runs") / f"{name}-{identity['command']}-{digest(identity)[:8]}"


def _say(message: str) -> None:
    if is_main_process():
        print(message, file=sys.stderr)
