"""`qat train` and `qat eval`: score the float model and its direct cast, train, and score again."""

import dataclasses
import math
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import qat
from qat_recipes.run import continuing, generated, precision, trained_with
from qat_recipes.run.checkpoints import saved_steps
from qat_recipes.run.exportable import check_runtime, export_note
from qat_recipes.run.folder import (
    GENERATED,
    DamagedFileError,
    claim,
    is_main_process,
    locked,
    read_json,
    say,
    with_nan,
    write_json,
)
from qat_recipes.run.identity import (
    fingerprint_of,
    folder_for,
    identity_of,
    is_begun,
    spellings,
    versions,
)
from qat_recipes.run.module import Score, TaskModule
from qat_recipes.run.recovery import summarise
from qat_recipes.run.runner import Runner
from qat_recipes.run.stopping import DivergedError
from qat_recipes.tasks import Settings, Task
from qat_recipes.tasks.registry import task_for

# The other keys of result.json, which a metric's name must not take.
_RESULT_KEYS = (
    *("config", "versions", "seed", "metric", "loss", "seconds", "continued_from"),
    *("default_rules", "as_served"),
    *("recovery", "recovery_interval", "recovery_withheld"),
)


def run(settings: Settings, train: bool, as_served: bool = False) -> tuple[dict[str, Any], Path]:
    """The run's result and its folder. An unfinished run resumes, and a finished one stands.

    With `as_served`, the direct cast is a quantized checkpoint's own, with nothing calibrated.
    """
    started = time.monotonic()
    if train and settings.share_to_generate() < 1:
        settings.required("train")
    runner = loaded_runner(settings) if as_served else loaded_runner(settings, check_runtime)
    task, served = runner.task, {"as_served": True} if as_served else {}
    vars(task).update(served)
    if settings.control and task.is_own_control:
        raise ValueError("a model distilled from itself is its own control; leave out --control")
    if taken := [name for name in task.metrics() if name in _RESULT_KEYS]:
        raise ValueError(f"a metric cannot be called {taken[0]!r}, which result.json uses")
    runner, identity = identified(runner, {"command": "train" if train else "eval"} | served)
    settings = runner.settings
    folder, config = folder_for(settings, identity), settings.to_dict()

    _check_conversion(task, as_served)
    with locked(folder):
        if is_main_process():
            _open(folder, runner, identity, train)
        elif train:
            continuing.wait_until_reopened(folder, settings)
        result = read_json(folder / "result.json", "loss", "config")
        if result is not None and ("control" in result["loss"] or not (train and settings.control)):
            check_finite(result["loss"], folder)
            say(f"{folder} holds this run, finished; here is its result")
            return result | {n: with_nan(result[n]) for n in ("loss", result["metric"])}, folder
        if train:
            generated.provide(runner, folder / GENERATED)
        scores = _Scores(folder / "scores.json")
        _score_before(runner, scores, folder, as_served)
        if train:
            _score_after(runner, scores, folder)
        check_finite({stage: score.loss for stage, score in scores.done.items()}, folder)
        result = {
            "config": config | {"out": str(folder)},
            "versions": versions(),
            "seed": settings.seed,
            "default_rules": 2,  # their edition
            **served,
            **summarise(scores.done, task.is_own_control),
            "seconds": round(time.monotonic() - started, 1),
        }
        if lengths := continuing.continued_from(folder):
            result["continued_from"] = lengths
        if is_main_process():
            write_json(folder / "result.json", result)
    return result, folder


def loaded_runner(settings: Settings, check: Callable[[Task], None] = lambda _: None) -> Runner:
    """A runner whose task has passed `check`, then read its data, so bad input is found first."""
    runner = Runner(task_for(settings))
    check(task := runner.task)
    say(f"--eval: {task.describe_data(task.held_out_data)}")
    if settings.train:
        say(f"--train: {task.describe_data(task.training_data)}")
    return runner


def identified(runner: Runner, command: dict[str, Any]) -> tuple[Runner, dict[str, Any]]:
    """The runner in the precision that the `command` is to run in, and that run's identity."""
    fingerprint = fingerprint_of(runner.task)

    def identity(settings: Settings) -> dict[str, Any]:
        return command | identity_of(settings, fingerprint, command["command"] == "train")

    settings = precision.settled(runner.settings, runner.device, lambda s: is_begun(s, identity(s)))
    return runner.with_settings(settings), identity(settings)


def check_finite(losses: dict[str, Any], folder: Path) -> None:
    """Raise unless the model that a run ends with has a finite loss. Training may mend a cast."""
    for stage in ("float", "qat" if "qat" in losses else "direct_cast", "control"):
        if stage in losses and not math.isfinite(with_nan(losses[stage])):
            raise ValueError(
                f"the held-out loss of the {stage.replace('_', ' ')} model in {folder} is not "
                "finite, so the run has failed"
            )


def _open(folder: Path, runner: Runner, identity: dict[str, Any], train: bool) -> None:
    settings = runner.settings
    known = spellings(settings, identity)
    if train and (kept := continuing.extend(folder, settings, known)):
        say(f"continuing to step {settings.steps}, on its schedule; {kept} keeps the finished run")
    details = {"config": settings.to_dict(), "locations": settings.locations()}
    claim(folder, known, details | {"batches_in_step": runner.batches_in_step})
    if train and continuing.reopen_if_lost(folder, settings):
        say(f"{folder} has lost its last checkpoint; training again")


class _Scores:
    """Each stage's score, stored as soon as it is known."""

    def __init__(self, path: Path) -> None:
        self.path = path
        stored = with_nan(read_json(path) or {})
        try:
            self.done = {stage: Score(**values) for stage, values in stored.items()}
        except TypeError:
            raise DamagedFileError(path) from None

    def lacks(self, *stages: str) -> bool:
        return not self.done.keys() >= set(stages)

    def fill(self, stage: str, measure: Callable[[], Score]) -> None:
        if self.lacks(stage):
            self.done[stage] = measure()
            if is_main_process():
                write_json(
                    self.path, {name: dataclasses.asdict(s) for name, s in self.done.items()}
                )


def _check_conversion(task: Task, as_served: bool) -> None:
    """Fail on a bad rule or layer before anything is written, and say what will be cast."""
    model = task.settings.prepare(task.skeleton())
    summary = qat.summary(model)
    if all(row.reason for row in summary.rows):
        raise ValueError("the spec and the rules cast nothing, so every layer would stay in float")
    say(summary.splitlines()[-1])
    left = [
        row for row in summary.rows if row.reason and row.has_matrix and "adapter" not in row.reason
    ]
    for reason in dict.fromkeys(row.reason for row in left):
        names = [row.name for row in left if row.reason == reason]
        more = f" and {len(names) - 3} more" if names[3:] else ""
        say(f"  float: {', '.join(names[:3])}{more} ({reason})")
    if not (as_served or task.settings.runtime) and (note := export_note(task, model)):
        say(f"note: {note}")


def _score_before(runner: Runner, scores: _Scores, folder: Path, as_served: bool) -> None:
    if scores.lacks("float", "direct_cast"):
        module = runner.start(folder)
        scores.fill("float", lambda: runner.score(module, "float"))
        if as_served:
            runner.settings.prepare(runner.in_precision(module).model)
        else:
            runner.cast_directly(module)
        scores.fill("direct_cast", lambda: runner.score(module, "direct cast"))


def _score_after(runner: Runner, scores: _Scores, folder: Path) -> None:
    if scores.lacks("qat"):
        if is_main_process():
            trained_with.keep(runner.task, folder)
        module: Any = _trained(runner, True, folder / "checkpoints", "QAT")
        scores.fill("qat", lambda: runner.score(module, "after QAT"))
        module = None  # the control needs its memory
    if runner.settings.control and scores.lacks("control", "control_cast"):
        module = _trained(runner, False, folder / "control", "float control")
        scores.fill("control", lambda: runner.score(module, "after control"))
        runner.cast_directly(module)
        scores.fill("control_cast", lambda: runner.score(module, "control, cast"))


def _trained(runner: Runner, quantized: bool, checkpoints: Path, label: str) -> TaskModule:
    module = runner.start(checkpoints.parent)
    try:
        runner.fit(module, quantized, checkpoints, label)
    except DivergedError as error:
        saved = saved_steps(checkpoints)
        kept = (
            f"{saved[max(saved)]} is the last finite checkpoint" if saved else "nothing was saved"
        )
        raise DivergedError(
            f"{label} {error}; {kept}. Try a lower --learning-rate or another spec, with "
            "another --out"
        ) from None
    return module
