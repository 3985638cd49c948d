"""All that is measured of one model, and the file in which a run keeps that for each stage."""

import dataclasses
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import torch

from qat_recipes import ranks
from qat_recipes.run.config import HARNESS
from qat_recipes.run.fidelity import Reference
from qat_recipes.run.folder import (
    DamagedFileError,
    printable,
    read_json,
    say,
    with_nan,
    write_json,
)
from qat_recipes.run.module import Score, TaskModule
from qat_recipes.run.runner import Runner
from qat_recipes.tasks import Settings
from qat_recipes.tasks.language.harness import Harness


@dataclass(frozen=True)
class Evaluation:
    """One model's results.

    Attributes:
        sets: Its score on each held-out set.
        against: The stage that its KL and agreement are measured from, if they are.
        generations: What it generated from each prompt.
        history: Its losses on a few batches of each set, at some steps of its training.
        harness: Its "scores" on tasks of lm-evaluation-harness, with the "digest" of those.
    """

    sets: list[Score]
    against: str = ""
    generations: dict[str, str] = field(default_factory=dict)
    history: list[dict[str, Any]] = field(default_factory=list)
    harness: dict[str, Any] = field(default_factory=dict)

    def to_dict(self) -> dict[str, Any]:
        """The first set's score, as format version 1 has it, and then whatever else there is."""
        values = dataclasses.asdict(self)
        first, *others = (
            {name: x for name, x in score.items() if x or name == "metrics"}
            for score in values.pop("sets")
        )
        return first | {name: x for name, x in ({"other_sets": others} | values).items() if x}

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> Self:
        """What `to_dict` was given. TypeError if that is not where `values` came from."""
        first = {**values}
        rest = {f.name: first.pop(f.name) for f in dataclasses.fields(cls) if f.name in first}
        others = first.pop("other_sets", [])
        return cls([Score(**score) for score in (first, *others)], **rest)


def evaluate(
    runner: Runner,
    module: TaskModule,
    label: str | None,
    reference: Reference | None = None,
    generates: bool = True,
) -> Evaluation:
    """Measure the module's model. The module is then on the device."""
    sets = None
    try:
        sets = runner.score_sets(module, label, reference)
    except torch.OutOfMemoryError:
        if reference is None or runner.processes > 1:  # the others would not start again
            raise
        if reference.model is not module.model:
            reference.model.cpu()
    if sets is None:
        say("there is no KL or agreement for this model, as the float one does not fit beside it")
        sets = runner.score_sets(module, label)
    against = reference.stage if reference and sets[0].batch_kl else ""
    return Evaluation(
        sets, against, _generations(runner, module) if generates else {}, module.history
    )


def _generations(runner: Runner, module: TaskModule) -> dict[str, str]:
    try:
        with runner.inference(module) as model:
            return runner.task.generations(model, runner.device)
    except Exception as error:  # a model that trains and scores may still be unable to generate
        if isinstance(error, torch.OutOfMemoryError) and runner.processes > 1:
            raise  # the others may be waiting for this rank's shards
        say(f"there are no generations, which failed with {printable(repr(error))}")
        return {}


def harness_for(runner: Runner) -> Harness | None:
    """The tasks of lm-evaluation-harness that the settings name, if any, with their data read."""
    settings = runner.settings
    if not (tasks := getattr(settings, "harness_tasks", None)):
        idle = [name for name in HARNESS[1:] if getattr(settings, name, None)]
        if idle and tasks is None:  # an empty list turns off those of a config
            raise ValueError(f"{idle[0]} has no effect without harness_tasks")
        return None
    if runner.processes > 1:
        raise ValueError(
            "harness_tasks needs one device; on several, train without it, and then give it to "
            "qat eval with the run's export as --model"
        )
    harness = Harness(settings, runner.task.tokenizer)
    say(f"--harness-tasks: {harness.describe()}")
    return harness


def with_harness(
    evaluation: Evaluation, harness: Harness, runner: Runner, module: TaskModule
) -> Evaluation:
    """The evaluation of the module's model, with its scores on the harness's tasks."""
    with runner.inference(runner.in_precision(module).to(runner.device)) as model:
        return dataclasses.replace(evaluation, harness=harness.score(model, runner.device))


def has_other_prompts(generations: Iterable[str], settings: Settings) -> bool:
    """Whether the settings ask for prompts, and not for those of the stored `generations`."""
    prompts = getattr(settings, "eval_prompts", None)
    return bool(prompts) and set(prompts or ()) != set(generations)


class Evaluations:
    """Each stage's evaluation, stored as soon as it is known."""

    def __init__(self, path: Path, runner: Runner, harness: Harness | None) -> None:
        self.path, self.runner, self.harness = path, runner, harness
        stored = with_nan(ranks.on_first(lambda: read_json(path)) or {})
        try:
            self.done = {stage: Evaluation.from_dict(values) for stage, values in stored.items()}
        except TypeError:
            raise DamagedFileError(path) from None

    def lacks(self, *stages: str) -> bool:
        """Whether any of these is still to be measured."""
        return any(self._lacks_scores(stage) or self._lacks_harness(stage) for stage in stages)

    def measure(
        self,
        stage: str,
        module: TaskModule,
        label: str,
        reference: Callable[[], Reference | None] = lambda: None,
        again: bool = False,
    ) -> None:
        """Measure and store what the stage lacks; with `again`, its held-out scores in any case."""
        if again or self._lacks_scores(stage):
            kept = self.done[stage].harness if stage in self.done else {}
            evaluation = evaluate(self.runner, module, label, reference())
            self._store(stage, dataclasses.replace(evaluation, harness=kept))
        if self.harness and self._lacks_harness(stage):
            say(f"{label}, on the harness's tasks")
            self._store(stage, with_harness(self.done[stage], self.harness, self.runner, module))

    def _lacks_scores(self, stage: str) -> bool:
        stored = self.done.get(stage)
        return stored is None or has_other_prompts(stored.generations, self.runner.settings)

    def _lacks_harness(self, stage: str) -> bool:
        digest = self.done[stage].harness.get("digest")
        return self.harness is not None and digest != self.harness.digest

    def _store(self, stage: str, evaluation: Evaluation) -> None:
        self.done[stage] = evaluation
        if ranks.is_main_process():
            write_json(self.path, {name: x.to_dict() for name, x in self.done.items()})
