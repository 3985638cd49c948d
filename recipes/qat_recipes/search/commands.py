"""`qat sensitivity` and `qat search`: measure, and keep the result in a run's folder."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import yaml

import qat
from qat.exporting import scheme_of
from qat.utils import packed_nbytes, write_text
from qat_recipes.run.folder import claim, locked, read_json, with_nan, write_json
from qat_recipes.run.identity import folder_for, spellings, versions
from qat_recipes.run.module import TaskModule
from qat_recipes.run.runner import Runner
from qat_recipes.run.stages import identified, loaded_runner
from qat_recipes.search import assignment
from qat_recipes.search.sensitivity import added_losses
from qat_recipes.tasks import Settings

CURVE = "curve.svg"
# A matrix so large that what it spends on scales is the least that any does.
_SIDE = 2**20


def sensitivity(settings: Settings) -> tuple[dict[str, Any], Path]:
    """The result, with the loss that casting each layer adds, and the folder that holds it."""

    def measure(runner: Runner, module: TaskModule, _: Path) -> dict[str, Any]:
        runner.cast_directly(module)
        losses = added_losses(module, runner.calibration_batches())
        return {"added_loss": dict(sorted(losses.items(), key=lambda pair: -pair[1]))}

    return _stored_or_measured(settings, {"command": "sensitivity"}, measure)


def search_formats(
    settings: Settings, budgets: list[float], formats: list[str], trials: int
) -> tuple[dict[str, Any], Path]:
    """The result, with the rules found for each budget of bits, and the folder that holds it."""
    _check_request(budgets, formats)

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
    return _stored_or_measured(settings, command, measure, "rules.yaml", "rules-*.yaml", CURVE)


def _stored_or_measured(
    settings: Settings,
    command: dict[str, Any],
    measure: Callable[[Runner, TaskModule, Path], dict[str, Any]],
    *outputs: str,
) -> tuple[dict[str, Any], Path]:
    runner = loaded_runner(settings)
    if settings.attention is not None:
        raise ValueError(
            f"attention has no effect in qat {command['command']}, which ranks weights"
        )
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
        runner.cast_directly(module, (preset, left_out))
        losses = added_losses(module, runner.calibration_batches())
        groups = groups or assignment.groups_of(module.model, list(losses))
        assignment.add_option(groups, module.model, preset, losses)
    return groups


def _check_request(budgets: list[float], formats: list[str]) -> None:
    for preset in formats:
        try:
            scheme_of(qat.Spec.preset(preset), 0)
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
        runner.cast_directly(module, (None, rules))
    return runner.score(module, "search").loss
