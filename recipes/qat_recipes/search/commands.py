"""`qat sensitivity` and `qat search`."""

import dataclasses
import math
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any

import yaml

import qat
from qat._utils import atomic
from qat.exporting.schemes import scheme_of
from qat_kernels.packed import packed_nbytes
from qat_recipes.cli import tables
from qat_recipes.run import trainer as training
from qat_recipes.run.folder import CURVE, claimed, read_json, write_json
from qat_recipes.run.stages import folder_for, identity_of, versions
from qat_recipes.search import assignment as search
from qat_recipes.search.sensitivity import added_losses
from qat_recipes.tasks.base import Recipe, Task
from qat_recipes.tasks.registry import task_for
from qat_recipes.tasks.settings import RunConfig

# A matrix so large that what it spends on scales is the least that any does.
_SIDE = 2**20


def sensitivity(config: RunConfig) -> None:
    def measure(task: Task, module: Recipe, _: Path) -> dict[str, Any]:
        training.cast_directly(task, module)
        losses = added_losses(module, task.calibration_batches(config))
        return {"added_loss": dict(sorted(losses.items(), key=lambda pair: -pair[1]))}

    result, folder = _once(config, {"command": "sensitivity"}, measure)
    total = sum(result["added_loss"].values()) or 1
    rows = [
        (name, f"{loss:.5f}", f"{loss / total:.1%}") for name, loss in result["added_loss"].items()
    ]
    tables.print_table(("layer", "estimated added loss", "share"), rows)
    print(f"Result: {folder / 'result.json'}")


def search_formats(
    config: RunConfig, budgets: list[float], formats: list[str], trials: int
) -> None:
    for preset in formats:
        try:
            scheme_of(qat.Spec.preset(preset), 0)
        except ValueError as error:
            raise ValueError(f"formats must be exportable presets; {preset}: {error}") from None
    if not all(math.isfinite(budget) and budget > 0 for budget in budgets):
        raise ValueError(f"bits must be positive and finite; got {budgets}")

    def measure(task: Task, module: Recipe, folder: Path) -> dict[str, Any]:
        groups = _groups(task, module, formats)
        choices = {budget: search.best_choice(groups, budget) for budget in budgets}
        found, fixed = [], config.to_dict()["rules"]
        for budget, choice in choices.items():
            path = folder / ("rules.yaml" if len(choices) == 1 else f"rules-{budget:g}.yaml")
            rivals = [
                search.random_choice(groups, budget, config.seed + trial) for trial in range(trials)
            ]
            rules = [fixed | search.rules_of(groups, each) for each in (choice, *rivals)]
            atomic.write_text(path, yaml.safe_dump(rules[0], sort_keys=False))
            chosen, *others = (_loss(task, module, each) for each in rules)
            bits = search.average_bits(groups, choice)
            found.append(
                {
                    "budget": budget,
                    "bits": bits,
                    "loss": chosen,
                    "random": others,
                    "rules": path.name,
                }
            )
        return {"float": _loss(task, module, {}), "budgets": found}

    _check_budgets(budgets, formats)
    result, folder = _once(
        config,
        {"command": "search", "bits": budgets, "formats": formats, "trials": trials},
        measure,
    )
    rows = [("float", "", f"{result['float']:.4f}", "", "")]
    for found in result["budgets"]:
        rivals = [
            f"{summary(found['random']):.4f}" if found["random"] else ""
            for summary in (min, statistics.mean)
        ]
        rows.append(
            (
                str(folder / found["rules"]),
                f"{found['bits']:.3f}",
                f"{found['loss']:.4f}",
                rivals[0],
                rivals[1],
            )
        )
    tables.print_table(
        ("rules", "bits", "held-out loss", f"best of {trials} at random", "their mean"), rows
    )
    if len(result["budgets"]) > 1:
        from qat_recipes.search.curve import write_curve  # loads the plotting stack

        write_curve(result, folder / CURVE)
        print(f"Curve: {folder / CURVE}")


def _once(
    config: RunConfig,
    command: dict[str, Any],
    measure: Callable[[Task, Recipe, Path], dict[str, Any]],
) -> tuple[dict[str, Any], Path]:
    """The result in the run's folder, measured now unless it is there already."""
    if training.check_trainer(config) > 1 or config.recipe == "lora":
        raise ValueError(
            f"qat {command['command']} runs on one device, and on a model without adapters"
        )
    task = task_for(config)
    identity = command | identity_of(task, config, train=False)
    folder = folder_for(config, identity)
    written = ["rules.yaml", "rules-*.yaml", CURVE] if command["command"] == "search" else []
    with claimed(folder, identity, {"config": config.to_dict()}, *written):
        if (result := read_json(folder / "result.json")) is None:
            module = training.start(task, config, folder)
            module.to(training.make_trainer(config, None).strategy.root_device)
            result = {
                "config": config.to_dict(),
                "versions": versions(),
                **measure(task, module, folder),
            }
            write_json(folder / "result.json", result)
    return result, folder


def _groups(task: Task, module: Recipe, formats: list[str]) -> list[search.Group]:
    """One pass for each format. Layers that the run's rules match are left to those rules."""
    config, groups = module.config, None
    for preset in formats:
        fixed = dict.fromkeys(config.quantization()[1])
        _cast(task, module, preset, fixed)
        losses = added_losses(module, task.calibration_batches(config))
        groups = groups or search.groups_of(module.model, list(losses))
        search.add_option(groups, module.model, preset, losses)
    return groups or []


def _check_budgets(budgets: list[float], formats: list[str]) -> None:
    casts = [cast for preset in formats if (cast := qat.Spec.preset(preset).weight)]
    fewest = min(8 * packed_nbytes(cast, (_SIDE, _SIDE)) / _SIDE**2 for cast in casts)
    if min(budgets) < fewest:
        raise ValueError(
            f"bits must be at least {fewest:.4g} with these formats, as scales count too; got "
            f"{min(budgets)}"
        )


def _loss(task: Task, module: Recipe, rules: dict[str, Any]) -> float:
    qat.restore(module.model)
    if any(rules.values()):
        _cast(task, module, None, rules)
    return training.score(task, module, "search").loss


def _cast(task: Task, module: Recipe, spec: str | None, rules: dict[str, Any]) -> None:
    config = module.config
    module.config = dataclasses.replace(config, spec=spec, rules=rules)
    training.cast_directly(task, module)
    module.config = config
