"""Comparing variants with a baseline over the same held-out batches."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from qat_recipes.ablation.grid import Variant
from qat_recipes.run.module import Score
from qat_recipes.run.recovery import paired_interval

DIVERGED = "diverged"


class Outcome(NamedTuple):
    """One cell: a score and a training curve, or why there is none."""

    score: Score | None
    curve: list[float]
    problem: str | None


@dataclass
class Row:
    """One variant, averaged over its seeds.

    Attributes:
        status: "ok", or why the figures are missing.
        difference: The value less the baseline's.
        low: With `high`, the 95% interval of that difference over the choice of held-out batches.
        seed_spread: The standard deviation of the value over the seeds, which the interval omits.
        figure: What the value is.
    """

    variant: Variant
    bits: float
    status: str = "ok"
    is_baseline: bool = False
    value: float | None = None
    difference: float | None = None
    low: float | None = None
    high: float | None = None
    seed_spread: float | None = None
    metrics: dict[str, float] = field(default_factory=dict)
    curve: list[float] = field(default_factory=list)
    figure: str = "loss"


def compare(
    variants: list[Variant],
    bits: list[float],
    outcomes: list[list[Outcome]],
    baselines: list[int],
    higher_is_better: bool,
) -> list[Row]:
    """A row for each variant, the best first."""
    rows = [_summarise(*parts) for parts in zip(variants, bits, outcomes, strict=True)]
    for row, cells, baseline in zip(rows, outcomes, baselines, strict=True):
        rows[baseline].is_baseline = True
        if row.value is None or rows[baseline].value is None:
            continue
        (own, weights), (other, other_weights) = _batches(cells), _batches(outcomes[baseline])
        if not np.array_equal(weights, other_weights):
            row.status = "failed: its held-out batches are not the baseline's"
            continue
        row.difference = float(np.average(own - other, weights=weights))
        if len(own) > 1:
            row.low, row.high = paired_interval(own - other, weights)
    sign = -1 if higher_is_better else 1
    return sorted(rows, key=lambda row: math.inf if row.value is None else sign * row.value)


def _summarise(variant: Variant, bits: float, cells: list[Outcome]) -> Row:
    problems = [cell.problem for cell in cells if cell.problem]
    if problem := next((problem for problem in problems if problem != DIVERGED), None):
        return Row(variant, bits, problem)
    scores = [cell.score for cell in cells if cell.score is not None]
    values = np.array([score.loss for score in scores])
    length = min(len(cell.curve) for cell in cells)
    curve = np.mean([cell.curve[:length] for cell in cells], 0).tolist()
    if problems:
        return Row(variant, bits, f"diverged in {len(problems)} of {len(cells)} seeds", curve=curve)
    if diverged := int((~np.isfinite(values)).sum()):
        return Row(variant, bits, f"not finite in {diverged} of {len(values)} seeds", curve=curve)
    metrics = {
        name: float(np.mean([score.metrics[name] for score in scores]))
        for name in scores[0].metrics
        if all(name in score.metrics for score in scores)
    }
    spread = float(values.std(ddof=1)) if len(values) > 1 else None
    return Row(
        variant, bits, value=float(values.mean()), seed_spread=spread, metrics=metrics, curve=curve
    )


def _batches(cells: list[Outcome]) -> tuple[np.ndarray, np.ndarray]:
    """Each batch's value, averaged over the seeds, and its weight. Empty batches are dropped."""
    scores = [cell.score for cell in cells if cell.score is not None]
    weights = np.array(scores[0].batch_weights)
    return np.mean([score.batch_losses for score in scores], 0)[weights > 0], weights[weights > 0]
