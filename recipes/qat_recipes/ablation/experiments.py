"""What a study runs on: a task, or the user's own model and metric."""

import copy
import hashlib
import inspect
import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from typing import Any, Protocol

import numpy as np
import torch
from torch import nn

import qat
from qat.model import evaluating
from qat.rules import rules_to_dict
from qat.utils import seeded, tree_leaves
from qat_recipes.ablation.grid import Study, Variant
from qat_recipes.run.identity import fingerprint_of, identity_of
from qat_recipes.run.module import Score
from qat_recipes.run.stages import loaded_runner


class Experiment(Protocol):
    """What a study does with each variant."""

    metric: str
    higher_is_better: bool

    def prepared(self, variant: Variant) -> nn.Module:
        """The variant's layers, converted but perhaps without weights."""

    def identity(self, variant: Variant, seed: int) -> Any:
        """All that the cell's result depends on, as plain values."""

    def run(self, variant: Variant, seed: int) -> tuple[Score, list[float]]:
        """The cell's score and its training curve."""


class TaskExperiment:
    """Runs the task that the study's `run` settings name."""

    metric, higher_is_better = "loss", False

    def __init__(self, study: Study) -> None:
        self.study = study
        settings = study.settings_of(Variant({}, None, {}, {}), study.seeds[0])
        if study.train:
            settings.required("train")
        self.runner = loaded_runner(settings)
        if self.runner.processes > 1:
            raise ValueError("each cell of a study runs on one device; use --workers for several")
        self._fingerprint = fingerprint_of(self.runner.task)

    def prepared(self, variant: Variant) -> nn.Module:
        settings = self.study.settings_of(variant, 0)
        model = self.runner.task.with_settings(settings).skeleton()
        return model if variant.spec is None else settings.prepare(model)

    def identity(self, variant: Variant, seed: int) -> Any:
        settings = self.study.settings_of(variant, seed)
        return identity_of(settings, self._fingerprint, self.study.train)

    def run(self, variant: Variant, seed: int) -> tuple[Score, list[float]]:
        runner = self.runner.with_settings(self.study.settings_of(variant, seed))
        module = runner.start()
        if self.study.train:
            runner.fit(module, variant.spec is not None, None)
        elif variant.spec is not None:
            runner.cast_directly(module)
        return runner.score(module), module.curve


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
        self.metric, self.higher_is_better = metric, higher_is_better
        # The data hides in the functions, so the float model's own scores stand in for it.
        scores = [f"{value:.5g}" for value in self._score(copy.deepcopy(model), 0).batch_losses]
        tensors = tree_leaves((dict(model.state_dict()), self.calibration))
        self._fingerprint = [
            tag,
            repr(model),
            _digest(tensors),
            _source(evaluate),
            _source(train),
            _digest(_values_in(train, {})),
            scores,
        ]

    def prepared(self, variant: Variant) -> nn.Module:
        model = copy.deepcopy(self.model)
        return (
            qat.restore(model)
            if variant.spec is None
            else qat.prepare(model, variant.spec, variant.rules)
        )

    def identity(self, variant: Variant, seed: int) -> Any:
        spec = variant.spec and variant.spec.to_dict()
        return [self._fingerprint, spec, rules_to_dict(variant.rules), variant.settings, seed]

    def run(self, variant: Variant, seed: int) -> tuple[Score, list[float]]:
        model, curve = self.prepared(variant), None
        with seeded(self._device, seed):
            if self.calibration is not None and variant.spec is not None:
                qat.calibrate(model, self.calibration)
            if self.train is not None:
                curve = self.train(model.train(), **variant.settings)
            losses = [float(loss) for loss in (() if curve is None else curve)]
        return self._score(model, seed), losses

    @property
    def _device(self) -> torch.device:
        return next(self.model.parameters()).device

    def _score(self, model: nn.Module, seed: int) -> Score:
        with seeded(self._device, seed), evaluating(model):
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


def _values_in(held: Any, seen: dict[int, Any]) -> list[Any]:
    """The numbers, text and tensors that a function closes over, defaults to or names."""
    if isinstance(held, int | float | str | bytes | torch.Tensor | os.PathLike | None):
        return [held]
    if isinstance(held, np.ndarray):
        return [held.tobytes()]
    if id(held) in seen:
        return []
    seen[id(held)] = held  # kept alive, so that nothing else takes its id
    inner: Any = []
    if isinstance(held, partial):
        inner = [held.func, held.args, held.keywords]
    elif inspect.isfunction(held) and "site-packages" not in held.__code__.co_filename:
        found = inspect.getclosurevars(held)
        inner = [
            _source(held),
            held.__defaults__,
            held.__kwdefaults__,
            found.nonlocals,
            found.globals,
        ]
    elif isinstance(held, list | tuple | dict):
        inner = [*held, *held.values()] if isinstance(held, dict) else held
    return [value for part in inner for value in _values_in(part, seen)]


def _digest(values: list[Any]) -> str:
    digest = hashlib.sha256()
    for value in values:
        is_tensor = isinstance(value, torch.Tensor)
        digest.update(
            value.detach().cpu().reshape(-1).contiguous().view(torch.uint8).numpy().data
            if is_tensor
            else repr(value).encode()
        )
    return digest.hexdigest()
