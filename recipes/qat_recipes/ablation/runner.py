"""Running a study's cells. Each is a file named after all that it depends on, and has a lock.

So a killed study resumes, an edited one reuses only what is unchanged, and any number of
processes can work through one folder.
"""

import dataclasses
import os
import sys
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock, Timeout
from torch import nn

import qat
from qat.model import FLOAT_BITS, layer_size
from qat.utils import write_text
from qat_recipes.ablation.experiments import Experiment, ModelExperiment, TaskExperiment
from qat_recipes.ablation.grid import Study, Variant
from qat_recipes.ablation.ranking import STAGES, Ranking, Results
from qat_recipes.ablation.report import write_report
from qat_recipes.ablation.statistics import DIVERGED, Outcome, Row, compare
from qat_recipes.run.evaluation import Evaluation
from qat_recipes.run.folder import DamagedFileError, read_json, with_nan, write_json
from qat_recipes.run.stopping import DivergedError
from qat_recipes.tasks.fingerprints import digest

_MARKER = "study.json"


class _Cell(NamedTuple):
    """A cell's file: its results and its training curve, or why there are none."""

    results: Results
    curve: list[float]
    problem: str | None


def ablate(
    study: Study | Mapping[str, Any] | str | os.PathLike[str],
    out: str | os.PathLike[str],
    model: nn.Module | None = None,
    evaluate: Callable[[nn.Module], Iterable[float]] | None = None,
    *,
    train: Callable[..., Iterable[float] | None] | None = None,
    calibration: Iterable[Any] | None = None,
    metric: str = "loss",
    higher_is_better: bool = False,
    tag: str = "",
) -> list[Row]:
    """Run the cells that `out` lacks, write results.csv and report.html, and return the ranking.

    Without `model`, the study's `run` settings say what to run.

    Args:
        study: A `Study`, a mapping of its fields, or a YAML or JSON file of them.
        out: The study's folder.
        model: Your own float model. Each cell gets a copy.
        evaluate: Gives the metric on each held-out batch, in the same order at every call.
        train: Trains a copy, with any training settings of the grid as keywords. It may return
            its losses, for the report.
        calibration: Batches for `qat.calibrate`.
        metric: The name of what `evaluate` gives.
        higher_is_better: Whether to rank the highest value first.
        tag: Change it when a result would change in a way that cannot be seen from here, as when
            `train` reads other data from a file or a loader.

    Returns:
        A row for each variant, the best first.

    Raises:
        ValueError: A variant cannot be built, or `out` holds something else. Nothing has run.
    """
    if not isinstance(study, Study):
        study = Study.from_dict(study) if isinstance(study, Mapping) else Study.load(study)
    if (model is None) != (evaluate is None) or (model is None and train is not None):
        raise ValueError("give both model and evaluate, or neither")
    if model is not None and study.train and train is None:
        raise ValueError("the study has train: true, so it needs a train function")
    if model is not None and study.run:
        raise ValueError("the study's run settings have no effect on a model of your own")
    if model is not None and (study.rank_by != "loss" or study.rank_on is not None):
        raise ValueError("rank_by and rank_on have no effect on a model of your own; give metric")
    if model is None and (calibration is not None or metric != "loss" or higher_is_better or tag):
        raise ValueError(
            "calibration, metric, higher_is_better and tag have no effect without model"
        )
    study = dataclasses.replace(study, train=study.train or train is not None)
    variants = study.variants()
    baselines = study.baselines(variants)
    folder = Path(out).expanduser()

    def paths_of(identities: list[Any]) -> list[Path]:
        keys = [digest([study.train, known]) for known in identities]
        return [folder / "cells" / f"{key[:24]}.json" for key in keys]

    experiment: Experiment
    if model is None or evaluate is None:
        experiment = TaskExperiment(
            study, folder, lambda known: any(map(Path.exists, paths_of(known)))
        )
    else:
        experiment = ModelExperiment(
            model, evaluate, train, calibration, metric, higher_is_better, tag
        )

    bits = _check_and_size(experiment, variants)
    _claim(folder)

    def cell_path(variant: Variant, seed: int) -> Path:
        path, *earlier = paths_of(experiment.identities(variant, seed))
        for stored in earlier:
            if stored.exists() and not path.exists():
                write_text(path, stored.read_text(errors="replace"))
        return path

    cells = {(i, seed): cell_path(v, seed) for seed in study.seeds for i, v in enumerate(variants)}
    for done, ((number, seed), path) in enumerate(cells.items(), 1):
        _run_cell(experiment, variants[number], seed, path, f"[{done}/{len(cells)}]")
    with FileLock(folder / ".lock"):
        ranking = experiment.ranking
        stored = {key: _read(path, ranking) for key, path in cells.items()}
        outcomes = [
            [_outcome(ranking, stored[number, seed], stored[exact, seed]) for seed in study.seeds]
            for number, exact in enumerate(study.floats(variants))
        ]
        rows = compare(variants, bits, outcomes, baselines, ranking.higher_is_better)
        for row in rows:
            row.figure = experiment.metric
        write_report(folder, study, experiment.metric, ranking.higher_is_better, rows)
    return rows


def _check_and_size(experiment: Experiment, variants: list[Variant]) -> list[float]:
    """Convert every variant before any runs, and give each one's bits for each weight."""
    sizes: list[dict[str, tuple[int, int]]] = []
    for variant in variants:
        try:
            layers = qat.quantized_layers(experiment.prepared(variant))
        except (ValueError, TypeError) as error:
            raise ValueError(f"{variant.name}: {error}") from None
        sizes.append({name: layer_size(layer) for name, layer in layers.items()})
    # Over the layers that any variant converts, so that the averages can be compared.
    elements = {name: count for layers in sizes for name, (count, _) in layers.items()}
    return [
        sum(
            layers[name][1] if name in layers else FLOAT_BITS * count
            for name, count in elements.items()
        )
        / sum(elements.values())
        for layers in sizes
    ]


def _claim(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / ".lock"):
        try:
            marker = read_json(folder / _MARKER)
        except DamagedFileError:
            if not (folder / "cells").is_dir():  # then it may be someone else's file
                raise
            write_json(folder / _MARKER, marker := {})
        if marker is None:
            if found := [
                name for name in ("results.csv", "report.html") if (folder / name).exists()
            ]:
                raise ValueError(
                    f"{folder} already holds a {found[0]} that is not a study's; use another --out"
                )
            write_json(folder / _MARKER, {})
    (folder / "cells").mkdir(exist_ok=True)


def _run_cell(
    experiment: Experiment, variant: Variant, seed: int, path: Path, progress: str
) -> None:
    lock = FileLock(path.with_suffix(".lock"))
    try:
        lock.acquire(blocking=False)
    except Timeout:
        return
    try:
        earlier, results = _read(path, experiment.ranking), {}
        if earlier.results or earlier.problem == DIVERGED:
            return
        if path.exists():
            print(f"{progress} running again what {earlier.problem}", file=sys.stderr)
        curve: list[float] = []
        try:
            results = experiment.run(variant, seed, curve)
            stored: dict[str, Any] = {stage: x.to_dict() for stage, x in results.items()}
            stored["curve"] = curve
            name = "loss" if isinstance(experiment, TaskExperiment) else experiment.metric
            note = f"{name} {', '.join(f'{score.loss:.4f}' for score in results['score'].sets)}"
        except DivergedError as error:  # a finding, which another try would only repeat
            note = str(error)
            stored = {DIVERGED: note, "curve": curve}
        except Exception as error:  # one cell's failure must not stop the rest
            note = f"failed: {type(error).__name__}: {error}"
            stored = {"error": note}
        write_json(path, {"variant": variant.name, "seed": seed, "qat": qat.__version__, **stored})
        print(f"{progress} {variant.name}, seed {seed}: {note}", file=sys.stderr, flush=True)
        if results and not experiment.ranking.is_in(results):
            raise ValueError(experiment.ranking.why_not_in(results))
    finally:
        lock.release()


def _read(path: Path, ranking: Ranking) -> _Cell:
    try:
        stored: Any = with_nan(read_json(path)) if path.exists() else {"error": "still running"}
        if "error" in stored:
            return _Cell({}, [], stored["error"])
        if DIVERGED in stored:
            return _Cell({}, stored["curve"], DIVERGED)
        results = {x: Evaluation.from_dict(stored[x]) for x in STAGES if x in stored}
        if not ranking.has_harness(results):
            return _Cell({}, [], "has not measured these harness_tasks")
        if not ranking.is_in(results):
            return _Cell({}, [], f"has not measured {ranking.figure}")
        return _Cell(results, stored["curve"], None)
    except (DamagedFileError, KeyError, TypeError):
        return _Cell({}, [], f"failed: {path} is damaged")


def _outcome(ranking: Ranking, cell: _Cell, in_float: _Cell) -> Outcome:
    if not cell.results:
        return Outcome(None, cell.curve, cell.problem)
    if ranking.figure == "worst_window" and not in_float.results:
        return Outcome(None, cell.curve, "has no float model to compare its windows with")
    if reason := ranking.withheld(cell.results, in_float.results):
        return Outcome(None, cell.curve, reason)
    return Outcome(ranking.score(cell.results, in_float.results), cell.curve, None)
