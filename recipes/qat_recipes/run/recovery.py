"""From each stage's score to a run's figures, and how much of the cast's loss was won back."""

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
    if "control" in scores:
        figures |= recovery(scores["control"], scores["control_cast"], scores["qat"])
    elif "qat" in scores and is_own_control:
        figures |= recovery(scores["float"], scores["direct_cast"], scores["qat"])
    return {"metric": names[0] if names else "loss", **figures}


def recovery(in_float: Score, direct_cast: Score, trained: Score) -> dict[str, Any]:
    """The share with its 95% interval over the held-out batches; or None, and why."""
    weights = np.array(in_float.batch_weights, dtype=float)
    losses = np.array([s.batch_losses for s in (in_float, direct_cast, trained)], dtype=float)
    sums = (losses * weights)[:, weights > 0]
    count = sums.shape[1]
    if not np.isfinite(sums).all():
        return _withheld("a loss is not finite")
    if count < FEWEST_BATCHES:
        return _withheld(f"it needs {FEWEST_BATCHES} held-out batches, and this run has {count}")

    random = np.random.default_rng(0)
    picks = (random.integers(count, size=count) for _ in range(_RESAMPLES))
    exact, cast, after = np.array([sums[:, pick].sum(1) for pick in picks]).T
    lost, won = cast - exact, cast - after
    if np.percentile(lost, 2.5) <= 0:
        return _withheld("the held-out sample does not show that the cast lost anything")
    low, high = map(float, np.percentile(won[lost > 0] / lost[lost > 0], [2.5, 97.5]))
    if high - low > 1:
        return _withheld("its 95% interval is over 100 points wide; use more held-out data")
    if low > 1:
        return _withheld("QAT beat the float model, which undoing a cast cannot explain")
    share = (direct_cast.loss - trained.loss) / (direct_cast.loss - in_float.loss)
    return {"recovery": share, "recovery_interval": [low, high]}


def _withheld(reason: str) -> dict[str, Any]:
    return {"recovery": None, "recovery_withheld": reason}
