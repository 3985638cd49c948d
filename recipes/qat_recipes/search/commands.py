"""`qat sensitivity` and `qat search`: measure, and keep the result in a run's folder."""

import dataclasses
import glob
import math
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any

import yaml

import qat
from qat.exporting import format_for, scheme_of
from qat.utils import packed_nbytes, write_text
from qat_recipes.run.exportable import check_runtime
from qat_recipes.run.folder import claim, locked, read_json, with_nan, write_json
from qat_recipes.run.identity import folder_for, spellings, versions
from qat_recipes.run.module import TaskModule
from qat_recipes.run.runner import Runner
from qat_recipes.run.stages import identified, loaded_runner
from qat_recipes.tasks import Settings, Task
from qat_recipes.tasks.runtimes import served_rules, served_spec

assignment, added_losses = qat.mixed_precision.assignment, qat.mixed_precision.estimate.added_losses
CURVE = "curve.svg"
# A matrix so large that what it spends on scales is the least that any does.
_SIDE = 2**20


def sensitivity(settings: Settings) -> tuple[dict[str, Any], Path]:
    """The result, with the loss that casting each layer adds, and the folder that holds it."""

    def measure(runner: Runner, module: TaskModule, _: Path) -> dict[str, Any]:
        runner.cast_directly(module)
        losses = added_losses(module, runner.calibration_batches())
        return {"added_loss": dict(sorted(losses.items(), key=lambda pair: -pair[1]))}

    return _stored_or_measured(settings, {"command": "sensitivity"}, check_runtime, measure)


def search_formats(
    settings: Settings, budgets: list[float], formats: list[str], trials: int
) -> tuple[dict[str, Any], Path]:
    """The result, with the rules found for each budget of bits, and the folder that holds it."""
    _check_request(budgets, formats, settings.runtime)

    def check(task: Task) -> None:
        for preset in formats if settings.runtime else ():
            try:
                _check_served(task, preset)
            except ValueError as error:
                raise ValueError(f"formats has {preset}: {error}") from None

    def measure(runner: Runner, module: TaskModule, folder: Path) -> dict[str, Any]:
        groups = _groups(runner, module, formats)
        choices = {budget: assignment.best_choice(groups, budget) for budget in budgets}
        given_rules = settings.to_dict()["rules"]

        def rules_of(choice: assignment.Choice) -> dict[str, Any]:
            return given_rules | assignment.rules_of(groups, choice)

        found = []
        for budget, choice in choices.items():
            path = folder / ("rules.yaml" if len(choices) == 1 else f"rules-{budget:g}.yaml")
            write_text(path, yaml.safe_dump(rules_of(choice), sort_keys=False))
            seeds = range(settings.seed, settings.seed + trials)
            at_random = [assignment.random_choice(groups, budget, seed) for seed in seeds]
            found.append(
                {
                    "budget": budget,
                    "bits": assignment.average_bits(groups, choice),
                    "loss": _loss(runner, module, rules_of(choice)),
                    "random": [_loss(runner, module, rules_of(other)) for other in at_random],
                    "rules": path.name,
                }
            )
        return {"float": _loss(runner, module, {}), "budgets": found}

    command = {"command": "search", "bits": budgets, "formats": formats, "trials": trials}
    outputs = "rules.yaml", "rules-*.yaml", CURVE
    return _stored_or_measured(settings, command, check, measure, *outputs)


def _stored_or_measured(
    settings: Settings,
    command: dict[str, Any],
    check: Callable[[Task], None],
    measure: Callable[[Runner, TaskModule, Path], dict[str, Any]],
    *outputs: str,
) -> tuple[dict[str, Any], Path]:
    for name in ("attention", "kv_cache"):
        if getattr(settings, name) is not None:
            raise ValueError(
                f"{name} has no effect in qat {command['command']}, which ranks weights"
            )
    runner = loaded_runner(settings, check)
    if runner.processes > 1 or runner.task.has_adapters:
        raise ValueError(
            f"qat {command['command']} runs on one device, and on a model without adapters"
        )
    runner, identity = identified(runner, command)
    settings = runner.settings
    folder, config = folder_for(settings, identity), settings.to_dict()
    with locked(folder):
        claim(folder, spellings(settings, identity), {"config": config}, *outputs)
        if (result := read_json(folder / "result.json", "config")) is None:
            module = runner.start(folder).to(runner.device)
            result = {"config": config, "versions": versions(), **measure(runner, module, folder)}
            write_json(folder / "result.json", result)
    return with_nan(result) | {"config": result["config"]}, folder


def _groups(runner: Runner, module: TaskModule, formats: list[str]) -> list[assignment.Group]:
    """One pass for each format. Layers that the run's rules match are left to those rules."""
    groups: list[assignment.Group] = []
    left_out = dict.fromkeys(runner.settings.quantization()[1])
    for preset in formats:
        spec = served_spec(preset, runtime := runner.settings.runtime)
        runner.cast_directly(module, (spec, left_out))
        losses = added_losses(module, runner.calibration_batches())
        groups = groups or assignment.groups_of(module.model, list(losses))
        assignment.add_option(groups, module.model, preset, losses, runtime)
    return groups


def _check_served(task: Task, preset: str) -> None:
    """Raise ValueError unless the runtime serves `preset` in all the layers that may take it."""
    runtime, left_out = task.settings.runtime, dict.fromkeys(task.settings.quantization()[1])
    model = qat.prepare(task.skeleton(), served_spec(preset, runtime), left_out)
    for group in assignment.groups_of(model, list(qat.quantized_layers(model))):
        if not assignment.can_take(group, model, preset, runtime):
            left_out |= dict.fromkeys(map(glob.escape, group.names))
    check_runtime(
        task.with_settings(dataclasses.replace(task.settings, spec=preset, rules=left_out))
    )


def _check_request(budgets: list[float], formats: list[str], runtime: str | None) -> None:
    for preset in formats:
        try:
            spec = qat.Spec.preset(preset)
            if format_for(None, runtime) == "compressed-tensors":
                scheme_of(spec, 0)
        except ValueError as error:
            raise ValueError(f"formats must be exportable presets; {preset}: {error}") from None
    if not all(math.isfinite(budget) and budget > 0 for budget in budgets):
        raise ValueError(f"bits must be positive and finite; got {budgets}")
    casts = [cast for preset in formats if (cast := qat.Spec.preset(preset).weight)]
    fewest = min(8 * packed_nbytes(cast, (_SIDE, _SIDE)) / _SIDE**2 for cast in casts)
    if min(budgets) < fewest:
        raise ValueError(
            f"bits must be at least {fewest:.4g} with these formats, as scales count too; got "
            f"{min(budgets)}"
        )


def _loss(runner: Runner, module: TaskModule, rules: dict[str, Any]) -> float:
    qat.restore(module.model)
    if any(rules.values()):
        runner.cast_directly(module, (None, served_rules(rules, runner.settings.runtime)))
    return statistics.fmean(score.loss for score in runner.score_sets(module, "search"))
