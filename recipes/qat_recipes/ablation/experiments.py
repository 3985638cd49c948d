"""What a study runs on: a task, or the user's own model and metric."""

import copy
import dataclasses
import hashlib
import inspect
import itertools
import math
import sys
import uuid
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import nn

import qat
from qat.model import evaluating
from qat.rules import rules_to_dict
from qat.utils import seeded, tree_leaves
from qat_recipes.ablation.grid import Study, Variant
from qat_recipes.ablation.ranking import Ranking, Results
from qat_recipes.ablation.references import References, tensor_bytes
from qat_recipes.run import generated, precision
from qat_recipes.run.config import idle_without_training
from qat_recipes.run.evaluation import Evaluation, evaluate, harness_for, with_harness
from qat_recipes.run.exportable import check_runtime
from qat_recipes.run.fidelity import Reference
from qat_recipes.run.identity import fingerprint_of, identity_of, spellings
from qat_recipes.run.module import Score
from qat_recipes.run.runner import Runner
from qat_recipes.run.stages import loaded_runner
from qat_recipes.run.stopping import DivergedError
from qat_recipes.tasks import Settings


class Experiment(Protocol):
    """What a study does with each variant."""

    metric: str
    ranking: Ranking

    def prepared(self, variant: Variant) -> nn.Module:
        """The variant's layers, converted but perhaps without weights."""

    def identities(self, variant: Variant, seed: int) -> list[Any]:
        """All that the cell's result depends on, as plain values; then any earlier forms of it."""

    def run(self, variant: Variant, seed: int, curve: list[float]) -> Results:
        """The cell's results. Training losses are added to `curve`, even if they then diverge."""


class TaskExperiment:
    """Runs the task that the study's `run` settings name.

    Args:
        study: The study.
        folder: Its folder.
        is_stored: Whether the study's folder holds a cell of any of these identities.
    """

    def __init__(self, study: Study, folder: Path, is_stored: Callable[[list[Any]], bool]) -> None:
        self.study, self.folder = study, folder
        settings = study.settings_of(Variant({}, None, {}, {}), study.seeds[0])
        if study.train:
            for variant in study.variants():
                if study.settings_of(variant, 0).share_to_generate() < 1:
                    settings.required("train")
        elif idle := idle_without_training(settings, study.run):
            raise ValueError(f"run.{idle[0]} has no effect without train: true")
        self.runner = loaded_runner(settings)
        if self.runner.processes > 1:
            raise ValueError("each cell of a study runs on one device; use --workers for several")
        self._harness = harness_for(self.runner)
        self.ranking = Ranking.of(study, self.runner.task, self._harness)
        self.metric = self.ranking.title
        self._fingerprint = fingerprint_of(self.runner.task)
        self._untrained: dict[str, Evaluation] = {}

        def has_cells(run: Settings) -> bool:
            cells = itertools.product(study.variants(), study.seeds)
            return any(is_stored(self._identities(v, seed, run.trainer)) for v, seed in cells)

        # One precision for all the cells, or they could not be compared.
        self._trainer = precision.settled(settings, self.runner.device, has_cells).trainer

    def prepared(self, variant: Variant) -> nn.Module:
        settings = self.study.settings_of(variant, 0)
        task = self.runner.task.with_settings(settings)
        if variant.spec is None:
            return task.skeleton()
        check_runtime(task)
        return settings.prepare(task.skeleton())

    def identities(self, variant: Variant, seed: int) -> list[Any]:
        return self._identities(variant, seed, self._trainer)

    def _settings(self, variant: Variant, seed: int, trainer: dict[str, Any]) -> Settings:
        return dataclasses.replace(self.study.settings_of(variant, seed), trainer=trainer)

    def _identities(self, variant: Variant, seed: int, trainer: dict[str, Any]) -> list[Any]:
        settings = self._settings(variant, seed, trainer)
        return spellings(settings, identity_of(settings, self._fingerprint, self.study.train))

    def run(self, variant: Variant, seed: int, curve: list[float]) -> Results:
        runner = self.runner.with_settings(self._settings(variant, seed, self._trainer))
        if self.study.train:
            path = generated.path_in_study(self.folder, runner.settings, self._fingerprint)
            generated.provide(runner, path)
        results = {}
        if self.ranking.needs_direct_cast:
            results["float"] = self._before_training(runner, None)
            results["direct_cast"] = self._before_training(runner, variant.spec)
        module = runner.start()
        if self.study.train:
            try:
                runner.fit(module, variant.spec is not None, None)
            finally:
                curve += module.curve
        elif variant.spec is not None:
            runner.cast_directly(module)
        reference = None
        if self.study.train:  # it costs little beside training, which another ranking would repeat
            reference = runner.float_reference(module)
        elif self.ranking.needs_float_logits:
            reference = Reference("float", module.model)
        score = evaluate(runner, module, None, reference, generates=False)
        if self._harness:
            score = with_harness(score, self._harness, runner, module)
        return results | {"score": score}

    def _before_training(self, runner: Runner, spec: qat.Spec | None) -> Evaluation:
        """The float model's or its direct cast's, which variants that differ in training share."""
        settings = runner.settings
        text = (
            settings.share_to_generate(),
            getattr(settings, "chat_share", None),
        )  # to calibrate on
        key = repr((spec is None, text, identity_of(settings, {}, train=False)))
        if key not in self._untrained:
            module = runner.start()
            if spec is not None:
                runner.cast_directly(module)
            self._untrained[key] = evaluate(runner, module, None, generates=False)
        return self._untrained[key]


class ModelExperiment:
    """Runs the user's own model and functions. The arguments are those of `ablate`."""

    def __init__(
        self,
        model: nn.Module,
        evaluate: Callable[[nn.Module], Iterable[float]],
        train: Callable[..., Iterable[float] | None] | None,
        calibration: Iterable[Any] | None,
        metric: str,
        higher_is_better: bool,
        tag: str,
    ) -> None:
        self.model, self.evaluate, self.train = model, evaluate, train
        self.calibration = None if calibration is None else list(calibration)
        self.metric, self.ranking = metric, Ranking(higher_is_better=higher_is_better)
        # The data hides in the functions, so the float model's own scores stand in for it.
        scores = [f"{value:.5g}" for value in self._score(copy.deepcopy(model), 0).batch_losses]
        tensors = tree_leaves((dict(model.state_dict()), self.calibration))
        self._fingerprint = [
            tag,
            repr(model),
            _digest(tensors),
            _source(evaluate),
            # With no training, as format version 1 wrote it.
            *(
                ("None", _digest([None]))
                if train is None
                else (_training_digest(model, train, tag),)
            ),
            scores,
        ]

    def prepared(self, variant: Variant) -> nn.Module:
        model = copy.deepcopy(self.model)
        return (
            qat.restore(model)
            if variant.spec is None
            else qat.prepare(model, variant.spec, variant.rules)
        )

    def identities(self, variant: Variant, seed: int) -> list[Any]:
        spec = variant.spec and variant.spec.to_dict()
        return [[self._fingerprint, spec, rules_to_dict(variant.rules), variant.settings, seed]]

    def run(self, variant: Variant, seed: int, curve: list[float]) -> Results:
        model = self.prepared(variant)
        with seeded(self._device, seed):
            if self.calibration is not None and variant.spec is not None:
                qat.calibrate(model, self.calibration)
            if self.train is not None:
                losses = self.train(model.train(), **variant.settings)
                curve += [float(loss) for loss in (() if losses is None else losses)]
        # Only the last, since a loop with a gradient scaler skips a bad step and goes on.
        if curve and not math.isfinite(curve[-1]):
            raise DivergedError("training diverged: its last loss is not finite")
        return {"score": Evaluation([self._score(model, seed)])}

    @property
    def _device(self) -> torch.device:
        return next(self.model.parameters()).device

    def _score(self, model: nn.Module, seed: int) -> Score:
        with seeded(self._device, seed), evaluating(model), qat.cached_weights(model):
            found = self.evaluate(model)
            several = isinstance(found, Iterable) and getattr(found, "ndim", 1) > 0
            values = [float(value) for value in (found if several else [found])]  # type: ignore[arg-type]
        if not values:
            raise ValueError("evaluate must give one value for each batch; it gave none")
        return Score(values, [1.0] * len(values), {})


def _source(function: Any) -> str:
    with suppress(OSError, TypeError):
        return inspect.getsource(function)
    # A partial, or a function typed at a prompt. A repr with an address is simply never reused.
    return repr(function)


def _training_digest(model: nn.Module, train: Callable[..., Any], tag: str) -> str:
    references = References(model, train)
    if tag or not references.unreadable:
        return references.digest
    print(
        f"train refers to a {references.unreadable[0]}, whose state cannot be read, so no stored "
        "cell is reused; give tag= to vouch that it stays the same",
        file=sys.stderr,
    )
    return uuid.uuid4().hex


def _digest(values: list[Any]) -> str:
    digest = hashlib.sha256()
    for value in values:
        is_tensor = isinstance(value, torch.Tensor)
        digest.update(tensor_bytes(value) if is_tensor else repr(value).encode())
    return digest.hexdigest()
