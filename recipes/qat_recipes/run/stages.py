"""`qat train` and `qat eval`: score the float model and its direct cast, train, and score again."""

import dataclasses
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import qat
from qat.exporting import layer_schemes
from qat.model import pretrained_models
from qat_recipes.run.folder import claimed, is_main_process, read_json, write_json
from qat_recipes.run.identity import fingerprint_of, folder_for, identity_of, versions
from qat_recipes.run.module import Score
from qat_recipes.run.recovery import summarise
from qat_recipes.run.runner import Runner
from qat_recipes.tasks import Settings, Task
from qat_recipes.tasks.registry import task_for

# The other keys of result.json, which a metric's name must not take.
_RESULT_KEYS = ("config", "versions", "seed", "metric", "loss", "recovery", "seconds")


def run(settings: Settings, train: bool) -> tuple[dict[str, Any], Path]:
    """The run's result and its folder. An unfinished run resumes, and a finished one stands."""
    started, config = time.monotonic(), settings.to_dict()
    if train:
        settings.required("train")
    runner = loaded_runner(settings)
    task = runner.task
    if settings.control and task.is_own_control:
        raise ValueError("a model distilled from itself is its own control; leave out --control")
    if taken := [name for name in task.metrics() if name in _RESULT_KEYS]:
        raise ValueError(f"a metric cannot be called {taken[0]!r}, which result.json uses")
    identity = {"command": "train" if train else "eval"}
    identity |= identity_of(settings, fingerprint_of(task), train)
    folder = folder_for(settings, identity)

    _check_conversion(task)
    with claimed(folder, identity, {"config": config, "locations": settings.locations()}):
        result = read_json(folder / "result.json")
        if result is not None and ("control" in result["loss"] or not (train and settings.control)):
            _say(f"{folder} holds this run, finished; here is its result")
            return result, folder
        scores = _Scores(folder / "scores.json")
        _score_before(runner, scores, folder)
        if train:
            _score_after(runner, scores, folder)
        result = {
            "config": config | {"out": str(folder)},
            "versions": versions(),
            "seed": settings.seed,
            **summarise(scores.done, task.is_own_control),
            "seconds": round(time.monotonic() - started, 1),
        }
        if is_main_process():
            write_json(folder / "result.json", result)
    return result, folder


def loaded_runner(settings: Settings) -> Runner:
    """A runner whose task has read its data, so that bad input is found before any work."""
    runner = Runner(task_for(settings))
    task = runner.task
    _say(f"--eval: {task.describe_data(task.held_out_data)}")
    if settings.train:
        _say(f"--train: {task.describe_data(task.training_data)}")
    return runner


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


def _check_conversion(task: Task) -> None:
    """Fail on a bad rule or layer before anything is written, and say what will be cast."""
    model = task.settings.prepare(task.skeleton())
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
    if pretrained_models(model):
        try:
            layer_schemes(task.model_to_export(model))
        except ValueError as error:
            _say(f"note: {error}")


def _score_before(runner: Runner, scores: _Scores, folder: Path) -> None:
    if scores.lacks("float", "direct_cast"):
        module = runner.start(folder)
        scores.fill("float", lambda: runner.score(module, "float"))
        runner.cast_directly(module)
        scores.fill("direct_cast", lambda: runner.score(module, "direct cast"))


def _score_after(runner: Runner, scores: _Scores, folder: Path) -> None:
    if scores.lacks("qat"):
        module = runner.start(folder)
        runner.fit(module, True, folder / "checkpoints", "QAT")
        scores.fill("qat", lambda: runner.score(module, "after QAT"))
    if runner.settings.control and scores.lacks("control", "control_cast"):
        module = runner.start(folder)
        runner.fit(module, False, folder / "control", "float control")
        scores.fill("control", lambda: runner.score(module, "after control"))
        runner.cast_directly(module)
        scores.fill("control_cast", lambda: runner.score(module, "control, cast"))


def _say(message: str) -> None:
    if is_main_process():
        print(message, file=sys.stderr)
