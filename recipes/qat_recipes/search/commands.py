"""`qat sensitivity` and `qat search`: measure, and keep the result in a run's folder."""

import copy
import dataclasses
import math
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any

import yaml
from torch import Tensor

import qat
from qat import mixed_precision
from qat.exporting import format_for, scheme_of
from qat.utils import packed_nbytes, write_text
from qat_recipes.run import generated
from qat_recipes.run.exportable import check_runtime
from qat_recipes.run.folder import GENERATED, claim, locked, read_json, say, with_nan, write_json
from qat_recipes.run.identity import folder_for, spellings, versions
from qat_recipes.run.module import TaskModule
from qat_recipes.run.runner import Runner
from qat_recipes.run.stages import identified, loaded_runner
from qat_recipes.tasks import Settings, Task
from qat_recipes.tasks.language.task import PretrainedTask
from qat_recipes.tasks.runtimes import served_spec

CURVE = "curve.svg"
# A matrix so large that what it spends on scales is the least that any does.
_SIDE = 2**20
_Scorer = Callable[[dict[str, Any], dict[str, Tensor]], float]


def sensitivity(settings: Settings) -> tuple[dict[str, Any], Path]:
    """The result, with the loss that casting each layer adds, and the folder that holds it."""

    def measure(runner: Runner, folder: Path) -> dict[str, Any]:
        if not settings.train:
            say("with no --train, the layers are ranked on --eval, which is then not held out")
        runner.cast_directly(module := runner.start(folder).to(runner.device))
        return {"added_loss": mixed_precision.sensitivity(**_arguments(runner, module))}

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

    def measure(runner: Runner, folder: Path) -> dict[str, Any]:
        _provide_data(runner, folder)
        module = runner.in_precision(runner.start(folder).to(runner.device))
        results = mixed_precision.search(
            **_arguments(runner, module),
            bits=list(dict.fromkeys(budgets)),
            formats=formats,
            rules=settings.quantization()[1],
            runtime=settings.runtime,
        )
        held_out, found = _held_out_loss(runner, module), []
        presets: dict[Any, Any] = {served_spec(name, settings.runtime): name for name in formats}
        for result in results:
            name = "rules.yaml" if len(results) == 1 else f"rules-{result.budget:g}.yaml"
            rules = {pattern: presets.get(rule, rule) for pattern, rule in result.rules.items()}
            text = yaml.safe_dump(rules | settings.to_dict()["rules"], sort_keys=False)
            write_text(folder / name, text)
            found.append(_figures(result, held_out) | {"rules": name})
        # Last, so that one which equals another assignment is not scored again.
        for result, figures in zip(results, found, strict=True):
            at_random = map(result.at_random, range(settings.seed, settings.seed + trials))
            figures["random"] = [held_out(rules, {}) for rules in at_random]
        searched_on = "train" if settings.train else GENERATED
        return {"float": held_out({}, {}), "searched_on": searched_on, "budgets": found}

    command = {"command": "search", "bits": budgets, "formats": formats, "trials": trials}
    outputs = "rules.yaml", "rules-*.yaml", CURVE
    return _stored_or_measured(settings, command, check, measure, *outputs)


def _stored_or_measured(
    settings: Settings,
    command: dict[str, Any],
    check: Callable[[Task], None],
    measure: Callable[[Runner, Path], dict[str, Any]],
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
    if runner.layout.is_sharded:
        raise ValueError(
            f"qat {command['command']} needs the whole model on its device; leave out "
            "--cpu-offload and --trainer.strategy"
        )
    runner, identity = identified(runner, command)
    settings = runner.settings
    folder, config = folder_for(settings, identity), settings.to_dict()
    with locked(folder):
        claim(folder, spellings(settings, identity), {"config": config}, *outputs)
        if (result := read_json(folder / "result.json", "config")) is None:
            result = {"config": config, "versions": versions(), **measure(runner, folder)}
            write_json(folder / "result.json", result)
    return with_nan(result) | {"config": result["config"]}, folder


def _provide_data(runner: Runner, folder: Path) -> None:
    """With no --train, have a language model write the text to search on."""
    settings, task = runner.settings, runner.task
    if settings.train:
        if settings.train in settings.eval_sets.values():
            say("--train is also in --eval, so the loss that is reported there is not held out")
        return
    if not isinstance(task, PretrainedTask) or task.is_tiny:
        raise ValueError("qat search needs --train, so that it does not search on --eval")
    say("with no --train, the search runs on text that the model writes")
    samples = settings.calibration_batches * settings.batch_size * runner.batches_in_step
    generated.provide(runner, folder / GENERATED, samples)


def _arguments(runner: Runner, module: TaskModule) -> dict[str, Any]:
    """The task's model, batches and loss, as the calls of `qat.mixed_precision` take them."""
    return {
        "model": module.model,
        "batches": runner.calibration_batches(),
        "forward": lambda batch: module.predict(copy.deepcopy(batch)),  # it may change its batch
        "task_loss": lambda prediction, _: (prediction.mean_loss, prediction.terms),
        "seed": runner.settings.seed,
    }


def _held_out_loss(runner: Runner, module: TaskModule) -> _Scorer:
    """Scores any rules once. With no `amax` to store, casts take each batch's own."""
    losses: dict[tuple[Any, ...], float] = {}

    def loss(rules: dict[str, Any], amax: dict[str, Tensor]) -> float:
        if (key := tuple(rules.items()) if any(rules.values()) else ()) not in losses:
            qat.restore(module.model)
            if amax and runner.batches_in_step > 1:  # a run calibrates on whole steps
                runner.cast_directly(module, (None, rules))
            elif key:
                qat.prepare(module.model, None, rules).load_state_dict(amax, strict=False)
            losses[key] = statistics.fmean(x.loss for x in runner.score_sets(module, "search"))
        return losses[key]

    return loss


def _figures(result: mixed_precision.SearchResult, held_out: _Scorer) -> dict[str, Any]:
    """Those of one budget, beside the single format that does best on the held-out data."""

    def of(found: mixed_precision.Assignment) -> dict[str, Any]:
        return {
            "bits": found.bits,
            "loss": held_out(found.rules, found.amax),
            "search_loss": found.loss,
        }

    singles = [{"format": name, **of(single)} for name, single in result.singles.items()]
    finite = [single for single in singles if math.isfinite(single["loss"])]
    best = min(finite, key=lambda single: single["loss"], default=None)
    return {"budget": result.budget, **of(result), "single": best}


def _check_served(task: Task, preset: str) -> None:
    """Raise ValueError unless the runtime serves `preset` in all the layers that may take it."""
    settings = task.settings
    left_out = dict.fromkeys(settings.quantization()[1])
    rules = mixed_precision.uniform_rules(
        task.skeleton(), preset, left_out, runtime=settings.runtime
    )
    in_float = {pattern: None for pattern, rule in rules.items() if rule is None}
    check_runtime(task.with_settings(dataclasses.replace(settings, spec=preset, rules=in_float)))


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
    fewest = min(round(8 * packed_nbytes(cast, (_SIDE, _SIDE)) / _SIDE**2, 4) for cast in casts)
    if min(budgets) < fewest:
        raise ValueError(
            f"bits must be at least {fewest:.4g} with these formats, as scales count too; got "
            f"{min(budgets)}"
        )
