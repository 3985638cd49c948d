"""From each stage's score to a run's figures, and how much of the cast's loss was won back."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from qat_recipes.run.module import Score

# With fewer batches than this, a bootstrap's interval is far too narrow.
FEWEST_BATCHES = 8
_RESAMPLES = 2000


def summarise(scores: dict[str, Score], is_own_control: bool) -> dict[str, Any]:
    """Each figure by stage, and the share of the direct cast's loss that training won back."""
    names = list(scores["float"].metrics)
    figures: dict[str, Any] = {
        name: {stage: s.metrics[name] for stage, s in scores.items()} for name in names
    }
    figures["loss"] = {stage: score.loss for stage, score in scores.items()}
    if compared := _compared(scores, is_own_control):
        figures |= recovery(*compared)
    return {"metric": names[0] if names else "loss", **figures}


def recovery(in_float: Score, direct_cast: Score, trained: Score) -> dict[str, Any]:
    """The share with its 95% interval over the held-out batches; or None, and why."""
    sums = _sums(in_float, direct_cast, trained)
    count = sums.shape[1]
    if not np.isfinite(sums).all():
        return _withheld("a loss is not finite")
    if count < FEWEST_BATCHES:
        return _withheld(f"it needs {FEWEST_BATCHES} held-out batches, and this run has {count}")

    lost, won = _lost_and_won(sums, 0)
    if np.percentile(lost, 2.5) <= 0:
        return _withheld("the held-out sample does not show that the cast lost anything")
    low, high = map(float, np.percentile(won[lost > 0] / lost[lost > 0], [2.5, 97.5]))
    if high - low > 1:
        return _withheld("its 95% interval is over 100 points wide; use more held-out data")
    if low > 1:
        return _withheld("QAT beat the float model, which undoing a cast cannot explain")
    share = (direct_cast.loss - trained.loss) / (direct_cast.loss - in_float.loss)
    return {"recovery": share, "recovery_interval": [low, high]}


def mean_recovery(sets: list[dict[str, Score]], is_own_control: bool) -> dict[str, Any]:
    """The mean over sets that each have a recovery, with its interval. Each is resampled apart."""
    shares, resampled = [], []
    for seed, scores in enumerate(sets):
        compared = _compared(scores, is_own_control)
        shares.append(recovery(*compared)["recovery"])
        lost, won = _lost_and_won(_sums(*compared), seed)
        resampled.append(won / np.where(lost > 0, lost, np.nan))
    interval = np.nanpercentile(np.mean(resampled, 0), [2.5, 97.5])
    return {"value": float(np.mean(shares)), "interval": interval.tolist()}


def resamples(count: int, seed: int = 0) -> Iterator[np.ndarray]:
    """The picks of a bootstrap over `count` items."""
    random = np.random.default_rng(seed)
    return (random.integers(count, size=count) for _ in range(_RESAMPLES))


def paired_interval(differences: np.ndarray, weights: np.ndarray) -> tuple[float, float]:
    """The 95% percentile bootstrap of the weighted mean of per-batch differences."""
    picks = resamples(len(differences))
    means = [differences[pick] @ weights[pick] / weights[pick].sum() for pick in picks]
    low, high = np.percentile(means, [2.5, 97.5])
    return float(low), float(high)


def _compared(scores: dict[str, Score], is_own_control: bool) -> list[Score]:
    if "control_cast" in scores:
        return [scores["control"], scores["control_cast"], scores["qat"]]
    if "qat" in scores and is_own_control:
        return [scores["float"], scores["direct_cast"], scores["qat"]]
    return []


def _sums(*scores: Score) -> np.ndarray:
    weights = np.array(scores[0].batch_weights, dtype=float)
    return (np.array([s.batch_losses for s in scores], dtype=float) * weights)[:, weights > 0]


def _lost_and_won(sums: np.ndarray, seed: int) -> tuple[np.ndarray, np.ndarray]:
    exact, cast, after = np.array([sums[:, x].sum(1) for x in resamples(sums.shape[1], seed)]).T
    return cast - exact, cast - after


def _withheld(reason: str) -> dict[str, Any]:
    return {"recovery": None, "recovery_withheld": reason}
