"""All that is measured of one model, and the file in which a run keeps that for each stage."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch

from qat_recipes.run.fidelity import Reference
from qat_recipes.run.folder import (
    DamagedFileError,
    is_main_process,
    read_json,
    say,
    with_nan,
    write_json,
)
from qat_recipes.run.module import Score, TaskModule
from qat_recipes.run.runner import Runner


@dataclass(frozen=True)
class Evaluation:
    """One model's results.

    Attributes:
        sets: Its score on each held-out set.
        against: The stage that its KL and agreement are measured from, if they are.
    """

    sets: list[Score]
    against: str = ""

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
    runner: Runner, module: TaskModule, label: str | None, reference: Reference | None = None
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
    return Evaluation(sets, reference.stage if reference and sets[0].batch_kl else "")


class Evaluations:
    """Each stage's evaluation, stored as soon as it is known."""

    def __init__(self, path: Path) -> None:
        self.path = path
        stored = with_nan(read_json(path) or {})
        try:
            self.done = {stage: Evaluation.from_dict(values) for stage, values in stored.items()}
        except TypeError:
            raise DamagedFileError(path) from None

    def lacks(self, *stages: str) -> bool:
        """Whether any of these is still to be measured."""
        return not self.done.keys() >= set(stages)

    def add(self, stage: str, evaluation: Evaluation) -> None:
        """Store one, in the place of any that the stage had."""
        self.done[stage] = evaluation
        if is_main_process():
            write_json(self.path, {name: x.to_dict() for name, x in self.done.items()})
