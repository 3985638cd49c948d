"""`qat train` and `qat eval`: score the float model and its direct cast, train, and score again."""

import math
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch import nn

import qat
from qat.model import pretrained_models
from qat_recipes import ranks
from qat_recipes.run import continuing, generated, precision, trained_with
from qat_recipes.run.checkpoints import saved_steps
from qat_recipes.run.evaluation import Evaluations, harness_for, has_other_prompts
from qat_recipes.run.exportable import check_runtime, export_note
from qat_recipes.run.fidelity import Reference
from qat_recipes.run.figures import figures_of
from qat_recipes.run.folder import (
    GENERATED,
    claim,
    locked,
    printable,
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
from qat_recipes.run.module import TaskModule
from qat_recipes.run.monitor import Monitor
from qat_recipes.run.recomputation import checkpointed_blocks
from qat_recipes.run.runner import Runner
from qat_recipes.run.stopping import DivergedError
from qat_recipes.tasks import Settings, Task
from qat_recipes.tasks.language.harness import Harness
from qat_recipes.tasks.registry import task_for

# The other keys of result.json, which a metric's name must not take.
_RESULT_KEYS = (
    *("config", "versions", "seed", "metric", "loss", "seconds", "continued_from"),
    *("default_rules", "as_served"),
    *("recovery", "recovery_interval", "recovery_withheld"),
    *("fidelity", "sets", "mean_recovery", "generations", "history", "harness"),
)


def run(settings: Settings, train: bool, as_served: bool = False) -> tuple[dict[str, Any], Path]:
    """The run's result and its folder. An unfinished run resumes, and a finished one stands.

    With `as_served`, the direct cast is a quantized checkpoint's own, with nothing calibrated.
    """
    started = time.monotonic()
    if train and settings.share_to_generate() < 1:
        settings.required("train")
    runner = Runner(task := task_for(settings))
    check_task(runner, train)
    if not as_served:
        check_runtime(task)
    harness = harness_for(runner)
    runner.start_ranks()
    _read_data(task)
    served = {"as_served": True} if as_served else {}
    vars(task).update(served)
    if taken := [name for name in task.metrics() if name in _RESULT_KEYS]:
        raise ValueError(f"a metric cannot be called {taken[0]!r}, which result.json uses")
    runner, identity = identified(runner, {"command": "train" if train else "eval"} | served)
    settings = runner.settings
    folder, config = folder_for(settings, identity), settings.to_dict()

    _check_conversion(task, train, as_served, runner.layout.tensor_parallel)
    with locked(folder):
        runner.batches_in_step = ranks.on_first(lambda: _open(folder, runner, identity, train))
        result = ranks.on_first(lambda: read_json(folder / "result.json", "loss", "config"))
        if result is not None and _has_all(result, settings, train, harness):
            check_finite(result["loss"], folder)
            say(f"{folder} holds this run, finished; here is its result")
            return result | {n: with_nan(result[n]) for n in ("loss", result["metric"])}, folder
        if result is not None:
            _check_release(result, settings, folder, harness)
        if train:
            generated.provide(runner, folder / GENERATED)
        scores = Evaluations(folder / "scores.json", runner, harness)
        _score_before(runner, scores, folder, as_served)
        if train:
            _score_after(runner, scores, folder)
        for number in range(len(settings.eval_sets)):
            check_finite({stage: x.sets[number].loss for stage, x in scores.done.items()}, folder)
        result = {
            "config": config | {"out": str(folder)},
            "versions": versions(),
            "seed": settings.seed,
            "default_rules": 2,  # their edition
            **served,
            **figures_of(scores.done, list(settings.eval_sets), task.is_own_control),
            "seconds": round(time.monotonic() - started, 1),
        }
        if lengths := continuing.continued_from(folder):
            result["continued_from"] = lengths
        if ranks.is_main_process():
            write_json(folder / "result.json", result)
    return result, folder


def check_task(runner: Runner, train: bool) -> None:
    """Raise ValueError for settings that do not suit the task. No data is read."""
    task, settings = runner.task, runner.settings
    if train and not settings.trains and runner.processes > 1 and not runner.layout.is_sharded:
        raise ValueError(
            f"the recipe {settings.recipe} runs on one device, or with --trainer.strategy fsdp2"
        )
    if settings.control and task.is_own_control:
        raise ValueError("a model distilled from itself is its own control; leave out --control")


def loaded_runner(settings: Settings, check: Callable[[Task], None] = lambda _: None) -> Runner:
    """A runner whose task has passed `check`, then read its data, so bad input is found first."""
    runner = Runner(task_for(settings))
    check(runner.task)
    _read_data(runner.task)
    return runner


def _read_data(task: Task) -> None:
    settings = task.settings
    for name, examples in zip(settings.eval_sets, task.held_out_sets, strict=True):
        flag = f"--eval {printable(name)}" if task.held_out_sets[1:] else "--eval"
        say(f"{flag}: {task.describe_data(examples)}")
    if settings.train:
        say(f"--train: {task.describe_data(task.training_data)}")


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


def _has_all(
    result: dict[str, Any], settings: Settings, train: bool, harness: Harness | None
) -> bool:
    """A finished run can still be given a control, other prompts, or other tasks of the harness."""
    if harness is not None:
        stored, last = result.get("harness", {}), "control_cast" if settings.control else "qat"
        if stored.get("digest") != harness.digest or (train and last not in stored["scores"]):
            return False
    lacks_control = train and settings.control and "control_cast" not in result["loss"]
    return not (lacks_control or has_other_prompts(result.get("generations", ()), settings))


def _check_release(
    result: dict[str, Any], settings: Settings, folder: Path, harness: Harness | None
) -> None:
    """New prompts or tasks cast the model again, which the first release did otherwise."""
    if "default_rules" not in result and (harness or has_other_prompts((), settings)):
        flag = "--harness-tasks" if harness else "--eval-prompts"
        raise ValueError(
            f"an earlier release scored {folder}, and {flag} would score other casts than it did; "
            "leave that out, or use another --out"
        )


def _open(folder: Path, runner: Runner, identity: dict[str, Any], train: bool) -> int:
    """Make the folder this run's, and return the batches in one of its steps."""
    settings = runner.settings
    known = spellings(settings, identity)
    if train and (kept := continuing.extend(folder, settings, known)):
        say(f"continuing to step {settings.steps}, on its schedule; {kept} keeps the finished run")
    details = {"config": settings.to_dict(), "locations": settings.locations()}
    claim(folder, known, details | {"batches_in_step": runner.batches_in_step})
    if train and continuing.reopen_if_lost(folder, settings):
        say(f"{folder} has lost its last checkpoint; training again")
    batches = continuing.keep_step(folder, settings, runner.batches_in_step)
    if batches != runner.batches_in_step:
        say(f"each step keeps the {batches * settings.batch_size} examples that the run began with")
    return batches


def _check_conversion(task: Task, train: bool, as_served: bool, tensor_parallel: int) -> None:
    """Fail on a bad rule or layer before anything is written, and say what will be cast."""
    model = task.settings.prepare(task.skeleton())
    qat.distributed.check_tensor_parallel(model, tensor_parallel)
    if train and task.settings.activation_checkpointing:
        checkpointed_blocks(model)
    say("\n".join(casts_of(model)))
    if as_served or task.settings.runtime or not pretrained_models(model):
        return
    if note := export_note(task, task.model_to_export(model)):
        say(f"note: {note}")


def casts_of(model: nn.Module) -> list[str]:
    """Lines on what a prepared model casts, and what it leaves in float. ValueError if nothing."""
    summary = qat.summary(model)
    if all(row.reason for row in summary.rows):
        raise ValueError("the spec and the rules cast nothing, so every layer would stay in float")
    lines = summary.splitlines()[-1:]
    left = [
        row for row in summary.rows if row.reason and row.has_matrix and "adapter" not in row.reason
    ]
    for reason in dict.fromkeys(row.reason for row in left):
        lines.append(f"  float: {some([x.name for x in left if x.reason == reason])} ({reason})")
    return lines


def some(names: list[str]) -> str:
    """The first few, and how many more there are."""
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if names[3:] else "")


def _score_before(runner: Runner, scores: Evaluations, folder: Path, as_served: bool) -> None:
    if scores.lacks("float", "direct_cast"):
        module = runner.start(folder)
        scores.measure("float", module, "float")
        if as_served:
            runner.settings.prepare(runner.in_precision(module).model)
        else:
            runner.cast_directly(module)
        itself = Reference("float", module.model)
        scores.measure("direct_cast", module, "direct cast", lambda: itself)


def _score_after(runner: Runner, scores: Evaluations, folder: Path) -> None:
    has_logits, with_control = bool(scores.done["direct_cast"].against), runner.settings.control

    trained_with.follow(runner.task, folder)

    def score_qat(reference_of: Callable[[TaskModule], Reference | None], again: bool) -> None:
        monitor = Monitor(runner.task, {stage: x.sets for stage, x in scores.done.items()})
        module = _trained(runner, True, folder / "checkpoints", "QAT", monitor)
        scores.measure("qat", module, "after QAT", lambda: reference_of(module), again)

    if scores.lacks("qat"):
        if ranks.is_main_process():
            trained_with.keep(runner.task, folder)
        compares = has_logits and not with_control
        score_qat(lambda x: runner.float_reference(x, folder) if compares else None, again=False)
    if not with_control:
        return
    compares = has_logits and scores.done["qat"].against != "control"
    if compares or scores.lacks("control", "control_cast"):
        control = _trained(runner, False, folder / "control", "float control")
        scores.measure("control", control, "after control")
        runner.cast_directly(control)
        reference = Reference("control", control.model)
        scores.measure("control_cast", control, "control, cast", lambda: reference)
        if compares:  # from its checkpoint, since the control needed its memory to train
            if runner.processes == 1 and not runner.layout.is_sharded:
                control.model.cpu()
            score_qat(lambda _: reference, again=True)


def _trained(
    runner: Runner, quantized: bool, checkpoints: Path, label: str, monitor: Monitor | None = None
) -> TaskModule:
    module = runner.start(checkpoints.parent)
    try:
        runner.fit(module, quantized, checkpoints, label, monitor)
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
