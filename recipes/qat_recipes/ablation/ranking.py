"""The figure that a study ranks by, taken from what each cell has stored."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from qat.utils import one_of
from qat_recipes.ablation.grid import Study
from qat_recipes.run.data import held_out_batches
from qat_recipes.run.evaluation import Evaluation
from qat_recipes.run.module import Score, weighted_mean
from qat_recipes.run.recovery import FEWEST_BATCHES, recovery
from qat_recipes.tasks import Task
from qat_recipes.tasks.language.harness import Harness

# A cell's evaluations: its own under "score", and any that came before its training.
Results = dict[str, Evaluation]
STAGES = ("score", "float", "direct_cast")

# Whether more is better, for the figures that are not the task's own.
_FIGURES = {
    **dict.fromkeys(("loss", "kl", "worst_window", "worse_windows"), False),
    **dict.fromkeys(("agreement", "recovery"), True),
}


@dataclass(frozen=True)
class Ranking:
    """One figure, on one held-out set or as the mean over all of them.

    Attributes:
        sets: The names of the study's sets.
        on: The one that counts, or None for the mean.
        harness: The digest of the study's tasks of lm-evaluation-harness, if it has any.
        by_harness: Whether the figure is one of theirs, and so of no set.
    """

    figure: str = "loss"
    higher_is_better: bool = False
    sets: tuple[str, ...] = ("",)
    on: str | None = None
    harness: str | None = None
    by_harness: bool = False

    @classmethod
    def of(cls, study: Study, task: Task, harness: Harness | None) -> Self:
        """The one that the study asks for; ValueError if the task cannot give it."""
        low, high = task.derived_metrics(1.0), task.derived_metrics(2.0)
        known: dict[str, bool | None] = {name: low[name] > high[name] for name in low}
        known |= {name: metric.higher_is_better for name, metric in task.metrics().items()}
        if shadowed := [name for name in known if name == study.rank_by and name in _FIGURES]:
            raise ValueError(f"rank_by {shadowed[0]} is also a metric of the task; rename that")
        of_harness = harness.higher_is_better if harness else {}
        known |= _FIGURES | of_harness
        figure = (
            study.rank_by if study.rank_by in known else one_of("rank_by", study.rank_by, known)
        )
        if (higher_is_better := known[figure]) is None:
            raise ValueError(f"rank_by needs the metric {figure} to set higher_is_better")
        if figure in ("recovery", "worse_windows") and not study.train:
            raise ValueError(f"rank_by {figure} needs train: true")
        if figure == "recovery" and not task.is_own_control:
            raise ValueError(
                "rank_by recovery needs a model that is distilled from itself, as other training "
                "also adapts it to the data; rank by loss, whose baseline has the same training"
            )
        sets = task.settings.eval_sets
        named = {source: name for name, source in sets.items()} | {name: name for name in sets}
        if study.rank_on is not None and study.rank_on not in named:
            raise ValueError(f"rank_on must be one of {', '.join(sets)}; got {study.rank_on!r}")
        if study.rank_on is not None and figure in of_harness:
            raise ValueError(f"rank_on has no effect with rank_by {figure}, which has its own data")
        on = named.get(study.rank_on or "")
        for name, one in zip(sets, task.for_each_set(), strict=True):
            if (
                figure == "recovery"
                and on in (None, name)
                and (count := held_out_batches(one)) < FEWEST_BATCHES
            ):
                raise ValueError(
                    f"rank_by recovery needs {FEWEST_BATCHES} held-out batches, and {name} has "
                    f"{count}"
                )
        digest = harness.digest if harness else None
        return cls(figure, higher_is_better, tuple(sets), on, digest, figure in of_harness)

    @property
    def title(self) -> str:
        """The figure, with its set if there are several."""
        if len(self.sets) == 1 or self.by_harness:
            return self.figure
        return f"{self.figure} on {self.on}" if self.on else f"mean {self.figure}"

    @property
    def needs_float_logits(self) -> bool:
        return self.figure in ("kl", "agreement")

    @property
    def needs_direct_cast(self) -> bool:
        return self.figure in ("recovery", "worse_windows")

    def has_harness(self, results: Results) -> bool:
        """Whether a cell has been scored on the study's tasks of the harness, as they are now."""
        return self.harness in (None, results["score"].harness.get("digest"))

    def is_in(self, results: Results) -> bool:
        """Whether a cell has measured what the figure takes."""
        score = results["score"].sets[0]
        return not (
            (self.needs_float_logits and not score.batch_kl)
            or (self.by_harness and self.figure not in results["score"].harness["scores"])
            or (self.needs_direct_cast and "direct_cast" not in results)
            or (self.figure in ("worst_window", "worse_windows") and not score.window_losses)
        )

    def why_not_in(self, results: Results) -> str:
        """What to change, if a cell that has just run lacks the figure."""
        if self.by_harness:
            given = ", ".join(results["score"].harness["scores"])
            return f"rank_by {self.figure} is declared by its task, which gives only {given}"
        return (
            f"rank_by {self.figure} needs a task whose predictions come with_logits, and those of "
            "sequences for a figure of windows"
        )

    def withheld(self, results: Results, in_float: Results) -> str | None:
        """Why the cell has no figure to rank, where `qat train` would report none."""
        for number, name in enumerate(self.sets):
            if self.on in (None, name) and (reason := self._withheld(results, in_float, number)):
                return f"no recovery{f' on {name}' if self.sets[1:] else ''}: {reason}"
        return None

    def _withheld(self, results: Results, in_float: Results, number: int) -> str | None:
        if self.figure != "recovery" or results is in_float:
            return None
        scores = (results[stage].sets[number] for stage in ("float", "direct_cast", "score"))
        return recovery(*scores).get("recovery_withheld")

    def score(self, results: Results, in_float: Results) -> Score:
        """A score whose "loss" is the figure, and whose metrics are the study's other columns.

        Args:
            results: The cell's.
            in_float: Those of the float model with the same training and seed.
        """
        values, weights, columns = list[float](), list[float](), dict[str, float]()
        for number, name in enumerate(self.sets):
            own = results["score"].sets[number]
            figures = {"loss": own.loss} | own.metrics
            if not (self.by_harness or self._withheld(results, in_float, number)):
                terms, counts = self._terms(results, in_float, number)
                figures = {self.figure: weighted_mean(terms, counts)} | figures
                if self.on in (None, name):
                    # Each set counts alike, whatever its size.
                    total = sum(counts) if self.sets[1:] else 1
                    values, weights = values + terms, weights + [count / total for count in counts]
            for figure, means in (("kl", own.batch_kl), ("agreement", own.batch_agreement)):
                if means:
                    figures.setdefault(figure, weighted_mean(means, own.batch_weights))
            suffix = f" on {name}" if self.sets[1:] else ""
            columns |= {figure + suffix: value for figure, value in figures.items()}
        for name, found in (results["score"].harness["scores"] if self.harness else {}).items():
            columns[name] = found["value"]
            if "stderr" in found:
                columns[f"{name} stderr"] = found["stderr"]
        if self.by_harness:
            values, weights = [columns[self.figure]], [1.0]
        columns.pop(self.title, None)
        if len(weights) == len(self.sets) > 1:  # one value for each set is no sample to resample
            values, weights = [weighted_mean(values, weights)], [1.0]
        return Score(values, weights, columns)

    def _terms(
        self, results: Results, in_float: Results, number: int
    ) -> tuple[list[float], list[float]]:
        """Values, with weights under which their mean is the figure on one set."""
        own = results["score"].sets[number]
        by_batch = {"loss": own.batch_losses, "kl": own.batch_kl, "agreement": own.batch_agreement}
        if self.figure in by_batch:
            return by_batch[self.figure], own.batch_weights
        if self.figure == "worst_window":
            exact = in_float["score"].sets[number]
            return [float(np.subtract(own.window_losses, exact.window_losses).max())], [1.0]
        if not self.needs_direct_cast:
            return [own.metrics[self.figure]], [1.0]
        exact, cast = (results[stage].sets[number] for stage in ("float", "direct_cast"))
        is_float = results is in_float  # it has lost nothing, in any window
        if self.figure == "worse_windows":
            worse = ~np.less_equal(own.window_losses, cast.window_losses) & (not is_float)
            return worse.astype(float).tolist(), [1.0] * len(worse)
        if is_float:
            return [1.0] * len(own.batch_losses), own.batch_weights
        won = np.subtract(cast.batch_losses, own.batch_losses)
        return (won / (cast.loss - exact.loss)).tolist(), own.batch_weights
